"""The private route of a speech model. The gateway has decoded the audio and parsed the form."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import fields

from pydantic_core import to_json
from starlette.requests import Request

from berth.audio.framing import decode_recording
from berth.audio.recording import Recording
from berth.http.frontend import ApiRoute, ReplyContext
from berth.inference.async_engine import AsyncEngine
from berth.inference.config import EngineConfig
from berth.inference.core.engine import EngineCore
from berth.inference.entrypoints.frontend import EngineFrontend
from berth.inference.speech.decoding import TranscriptionParams
from berth.inference.speech.transcriber import Transcriber
from berth.inference.speech.vocabulary import WhisperVocabulary
from berth.models.whisper import WhisperConfig
from berth.protocol.engine_limits import count_blocks
from berth.protocol.reply import Reply
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import DONE_EVENT, encode_event
from berth.protocol.transcripts import Transcript


class TranscriptionFrontend(EngineFrontend):
    """Serves transcriptions and translations from a `Transcriber`."""

    def __init__(self, config: EngineConfig) -> None:
        vocab = WhisperVocabulary(config.checkpoint, config.checkpoint.parse_config(WhisperConfig))
        self.engine = AsyncEngine(EngineCore.from_config(config))
        max_beams = config.num_blocks // count_blocks(config.max_model_len)
        self._transcriber = Transcriber(vocab, self.engine, max_beams)

    @ApiRoute("POST", SpeechRequest.route)
    async def transcribe(self, request: Request) -> ReplyContext:
        header, recording = await decode_recording(request.stream())
        return self._transcribe(SpeechRequest.model_validate_json(header), recording)

    @contextlib.asynccontextmanager
    async def _transcribe(
        self, request: SpeechRequest, recording: Recording
    ) -> AsyncIterator[Reply]:
        params = _make_params(request)
        self._transcriber.check_params(params)
        updates = self._transcriber.transcribe(params, recording)
        if request.stream:
            yield Reply(_write_events(request, updates))
        else:
            transcripts = [transcript async for transcript, _ in updates]
            yield Reply(transcripts[-1].model_dump_json().encode())


def _make_params(request: SpeechRequest) -> TranscriptionParams:
    """Translate an HTTP request. Most parameters are the request's field of the same name."""
    values = request.model_dump(include={field.name for field in fields(TranscriptionParams)})
    values |= {"num_beams": request.beam_width, "temperature": request.initial_temperature}
    return TranscriptionParams(**values, word_timestamps=request.wants_word_timestamps)


async def _write_events(
    request: SpeechRequest, updates: AsyncIterator[tuple[Transcript, float]]
) -> AsyncIterator[bytes]:
    sent_text = ""
    async for transcript, seconds in updates:
        text = transcript.text
        delta = {
            "delta": text[len(sent_text) :],
            "seconds": seconds,
            "duration": transcript.duration,
        }
        yield encode_event(to_json({"type": "transcript.text.delta", **delta}))
        sent_text = text
    is_verbose = request.response_format == "verbose_json"
    body = transcript.as_json(is_verbose, request.wants_word_timestamps)
    yield encode_event(to_json({"type": "transcript.text.done", **body})) + DONE_EVENT
