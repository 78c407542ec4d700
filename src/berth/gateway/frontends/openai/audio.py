"""OpenAI's audio routes. An upload is decoded here, so a bad one never reaches an engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.routing import Route

from berth.audio.decoding import AudioTooLongError, InvalidAudioError, decode_audio
from berth.audio.recording import Recording
from berth.gateway.router import Router
from berth.http.bodies import bounded
from berth.http.endpoint import CancellableEndpoint, ReplyContext
from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.limits import RequestLimits
from berth.protocol.parsing import validate_request
from berth.protocol.reply import Reply
from berth.protocol.speech import SpeechRequest
from berth.protocol.transcripts import Transcript

_MOST_FIELDS = 64
_TASKS = {"transcriptions": "transcribe", "translations": "translate"}


def audio_routes(router: Router, limits: RequestLimits) -> list[Route]:
    return [
        Route(
            f"{prefix}/audio/{name}",
            CancellableEndpoint(partial(_accept, router, limits, task)),
            methods=["POST"],
        )
        for prefix in ("/v1", "")
        for name, task in _TASKS.items()
    ]


async def _accept(router: Router, limits: RequestLimits, task: str, http: Request) -> ReplyContext:
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise FieldError(
            "file", "should be sent as multipart/form-data, as by `curl -F file=@a.wav`."
        )
    parser = MultiPartParser(
        http.headers,
        bounded(http, limits, "max_upload_bytes"),
        max_files=1,
        max_fields=_MOST_FIELDS,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise ApiError(f"The form cannot be read: {error}") from error
    try:
        if not isinstance(upload := form.get("file"), UploadFile):
            raise FieldError("file", "is required, as an upload. No path or URL is opened.")
        request = validate_request(SpeechRequest, _fields(form) | {"task": task})
        router.find(request.model, "speech")
        try:
            recording = await asyncio.to_thread(decode_audio, upload.file, limits.max_audio_seconds)
        except InvalidAudioError as error:
            raise ApiError(
                f"file: {error}",
                param="file",
                status=413 if isinstance(error, AudioTooLongError) else 400,
            ) from error
    finally:
        await form.close()
    return _answer(router, request, recording)


def _fields(form: FormData) -> dict[str, Any]:
    """An empty field is one that was left out."""
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name == "file" or value == "":
            continue
        if name == "timestamp_granularities":
            fields.setdefault(name, []).extend(word.strip() for word in str(value).split(","))
        elif name == "task":
            raise FieldError(name, "is set by the route; use /v1/audio/translations to translate.")
        elif fields.setdefault(name, value) != value:
            raise FieldError(shorten(name), "is given twice.")
    return fields


@contextlib.asynccontextmanager
async def _answer(
    router: Router, request: SpeechRequest, recording: Recording
) -> AsyncIterator[Reply]:
    async with router.transcribe(request, recording) as reply:
        if isinstance(reply.body, bytes) and reply.status == 200:
            transcript = Transcript.model_validate_json(reply.body)
            body, media_type = transcript.render(
                request.response_format, request.wants_word_timestamps
            )
            reply = Reply(body, media_type=media_type)
        yield reply
