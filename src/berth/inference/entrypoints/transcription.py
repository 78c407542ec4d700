"""The speech engine's one route. The gateway has decoded the audio and checked the request."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request

from berth.audio.framing import decode_recording
from berth.audio.recording import Recording
from berth.inference.speech.transcriber import Transcriber
from berth.protocol.errors import ApiError
from berth.protocol.reply import Health, ModelCard, Reply
from berth.protocol.requests import GenerationRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import DONE_EVENT, encode_event
from berth.protocol.transcripts import Transcript


class SpeechService:
    def __init__(self, name: str, transcriber: Transcriber, health: Health) -> None:
        self._name = name
        self._transcriber = transcriber
        self._health = health

    def health(self) -> dict[str, Any]:
        return self._health()

    def models(self) -> list[ModelCard]:
        return [ModelCard(self._name, 0)]

    def generate(self, request: GenerationRequest) -> contextlib.AbstractAsyncContextManager[Reply]:
        raise ApiError("This model transcribes speech.")

    async def accept(self, http: Request) -> contextlib.AbstractAsyncContextManager[Reply]:
        head, recording = await decode_recording(http.stream())
        request = SpeechRequest.model_validate_json(head)
        self._transcriber.check(request)
        return self._answer(request, recording)

    @contextlib.asynccontextmanager
    async def _answer(self, request: SpeechRequest, recording: Recording) -> AsyncIterator[Reply]:
        windows = self._transcriber.run(request, recording)
        if request.stream:
            yield Reply(_events(request, windows))
        else:
            transcripts = [transcript async for transcript, _ in windows]
            yield Reply(transcripts[-1].model_dump_json().encode())


async def _events(
    request: SpeechRequest, windows: AsyncIterator[tuple[Transcript, float]]
) -> AsyncIterator[bytes]:
    sent = ""
    async for transcript, seconds in windows:
        text = transcript.text
        progress = {"seconds": seconds, "duration": transcript.duration}
        yield encode_event(
            to_json({"type": "transcript.text.delta", "delta": text[len(sent) :], **progress})
        )
        sent = text
    whole = transcript.as_json(
        request.response_format == "verbose_json", request.wants_word_timestamps
    )
    yield encode_event(to_json({"type": "transcript.text.done", **whole})) + DONE_EVENT
