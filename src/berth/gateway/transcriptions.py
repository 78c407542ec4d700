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

from berth.api.answering import Answering, Work
from berth.api.backend import Reply
from berth.api.bodies import bounded
from berth.api.errors import ApiError, excerpt, invalid
from berth.api.limits import Limits
from berth.api.parsing import validated
from berth.api.speech import SpeechRequest
from berth.api.transcripts import Transcript
from berth.audio.decoding import BadAudio, TooLong, from_file
from berth.audio.recording import Recording
from berth.gateway.router import Router

_MOST_FIELDS = 64
_TASKS = {"transcriptions": "transcribe", "translations": "translate"}


def audio_routes(router: Router, limits: Limits) -> list[Route]:
    return [
        Route(
            f"{prefix}/audio/{name}",
            Answering(partial(_accept, router, limits, task)),
            methods=["POST"],
        )
        for prefix in ("/v1", "")
        for name, task in _TASKS.items()
    ]


async def _accept(router: Router, limits: Limits, task: str, http: Request) -> Work:
    if not http.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise invalid("file", "should be sent as multipart/form-data, as by `curl -F file=@a.wav`.")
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
            raise invalid("file", "is required, as an upload. No path or URL is opened.")
        request = validated(SpeechRequest, _fields(form) | {"task": task})
        router.find(request.model, "speech")
        try:
            recording = await asyncio.to_thread(from_file, upload.file, limits.max_audio_seconds)
        except BadAudio as error:
            raise ApiError(
                f"file: {error}", param="file", status=413 if isinstance(error, TooLong) else 400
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
            raise invalid(name, "is set by the route; use /v1/audio/translations to translate.")
        elif fields.setdefault(name, value) != value:
            raise invalid(excerpt(name), "is given twice.")
    return fields


@contextlib.asynccontextmanager
async def _answer(
    router: Router, request: SpeechRequest, recording: Recording
) -> AsyncIterator[Reply]:
    async with router.transcribe(request, recording) as reply:
        if isinstance(reply.body, bytes) and reply.status == 200:
            transcript = Transcript.model_validate_json(reply.body)
            body, media_type = transcript.formatted(request.response_format, request.wants_words)
            reply = Reply(body, media_type=media_type)
        yield reply
