"""OpenAI's API: models, completions, chat, embeddings and audio.

The response models only describe, for the OpenAPI document, the fields that every response has. An
engine may add others.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import ClassVar

from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from berth.audio.decoding import AudioTooLongError, InvalidAudioError, decode_audio
from berth.audio.recording import Recording
from berth.gateway.frontends.base import GatewayFrontend
from berth.gateway.router import Router, model_not_found_error
from berth.http.bodies import BodyReader
from berth.http.frontend import ApiRoute, ReplyContext
from berth.protocol.errors import ApiError, FieldError, report_full_disk, shorten
from berth.protocol.parsing import validate_request
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest, CompletionRequest, EmbeddingRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.transcripts import Transcript
from berth.utils.validation import Json

_MAX_FORM_FIELDS = 64
_START_TIME = int(time.time())  # reported as each model's creation time
# A client's base URL works with or without `/v1`.
_PREFIXES_WITHOUT_V1 = ("/chat/", "/completions", "/embeddings", "/audio/", "/models")


class SpeechForm(SpeechRequest):
    """An audio file, with the options for transcribing it."""

    file: bytes


class ModelCard(BaseModel):
    """A served model. `max_model_len` is its context length in tokens."""

    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int


class TokenUsage(BaseModel):
    """The number of tokens that a request used."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionChoice(BaseModel):
    """One continuation of a prompt."""

    index: int
    text: str
    finish_reason: str | None


class AssistantMessage(BaseModel):
    """A generated message, with any of `content`, `tool_calls` and `reasoning_content`."""

    role: str


class ChatChoice(BaseModel):
    """One reply to a conversation."""

    index: int
    message: AssistantMessage
    finish_reason: str | None


class Embedding(BaseModel):
    """The embedding of one input, as numbers or as base64 of float32 values."""

    index: int
    embedding: list[float] | str


_GENERATION = {"id": str, "object": str, "model": str, "usage": TokenUsage}
_COMPLETION = _GENERATION | {"choices": list[CompletionChoice]}
_CHAT_COMPLETION = _GENERATION | {"choices": list[ChatChoice]}
_EMBEDDINGS = {"data": list[Embedding]}

_stream_route = partial(ApiRoute, "POST", streams=True)
_audio_route = partial(
    _stream_route,
    request=SpeechForm,
    request_media_type="multipart/form-data",
    response={"text": str},
    other_media_types=["text/plain", "text/vtt"],
)


class OpenAIFrontend(GatewayFrontend):
    """The front end for OpenAI's API.

    Engines already reply in this API's format, so their bytes are passed through unparsed.
    """

    path_rewrites: ClassVar = {prefix: f"/v1{prefix}" for prefix in _PREFIXES_WITHOUT_V1}

    @_stream_route("/v1/chat/completions", request=ChatRequest, response=_CHAT_COMPLETION)
    async def create_chat_completion(self, request: Request) -> ReplyContext:
        """Generate the next message of a conversation."""
        return self.router.generate(await self.bodies.parse(ChatRequest, request))

    @_stream_route("/v1/completions", request=CompletionRequest, response=_COMPLETION)
    async def create_completion(self, request: Request) -> ReplyContext:
        """Continue one or more prompts."""
        return self.router.generate(await self.bodies.parse(CompletionRequest, request))

    @ApiRoute("POST", "/v1/embeddings", request=EmbeddingRequest, response=_EMBEDDINGS)
    async def create_embeddings(self, request: Request) -> ReplyContext:
        """Compute an embedding for each input."""
        return self.router.embed(await self.bodies.parse(EmbeddingRequest, request))

    @_audio_route("/v1/audio/transcriptions")
    async def create_transcription(self, request: Request) -> ReplyContext:
        """Transcribe an audio file."""
        return await self._accept_upload(request, "transcribe")

    @_audio_route("/v1/audio/translations")
    async def create_translation(self, request: Request) -> ReplyContext:
        """Translate the speech in an audio file into English text."""
        return await self._accept_upload(request, "translate")

    @ApiRoute("GET", "/v1/models", response={"object": str, "data": list[ModelCard]})
    async def list_models(self, request: Request) -> Response:
        """List the served models, once for each of their names."""
        return JSONResponse({"object": "list", "data": list(self._build_model_cards().values())})

    @ApiRoute("GET", "/v1/models/{name:path}", response=ModelCard)
    async def get_model(self, request: Request) -> Response:
        """Describe one model."""
        cards, name = self._build_model_cards(), request.path_params["name"]
        if name not in cards:
            raise model_not_found_error(name, list(cards))
        return JSONResponse(cards[name])

    def _build_model_cards(self) -> dict[str, Json]:
        """Return each name's card, or raise a 503 until the server is ready, as pollers expect."""
        self.router.check_ready()
        models = [model for model in self.router.manager.list() if not model.has_failed]
        contexts = {name: model.plan.context for model in models for name in model.names}
        common = {"object": "model", "created": _START_TIME, "owned_by": "berth"}
        return {name: {"id": name, **common, "max_model_len": n} for name, n in contexts.items()}

    async def _accept_upload(self, request: Request, task: str) -> ReplyContext:
        """Decode an upload and route it to a speech model. A bad file never reaches an engine."""
        with report_full_disk():
            form = await _parse_form(self.bodies, request)
        try:
            if not isinstance(upload := form.get("file"), UploadFile):
                raise FieldError("file", "is required, as an upload. No path or URL is opened.")
            speech = validate_request(SpeechRequest, _read_fields(form) | {"task": task})
            self.router.find_model(speech.model, "speech")  # refuse a wrong model before decoding
            max_seconds = self.config.max_audio_seconds
            with report_full_disk():
                recording = await asyncio.to_thread(decode_audio, upload.file, max_seconds)
        except AudioTooLongError as error:
            raise FieldError("file", str(error), status=413, code="limit_exceeded") from error
        except InvalidAudioError as error:
            raise FieldError("file", str(error)) from error
        finally:
            await form.close()
        return _transcribe(self.router, speech, recording)


async def _parse_form(bodies: BodyReader, request: Request) -> FormData:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise FieldError("file", "should be sent as multipart/form-data: `curl -F file=@a.wav`.")
    chunks = bodies.stream(request, "max_upload_bytes")
    parser = MultiPartParser(request.headers, chunks, max_files=1, max_fields=_MAX_FORM_FIELDS)
    try:
        return await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise ApiError(f"The multipart form is invalid: {error}") from error


def _read_fields(form: FormData) -> Json:
    """Return the form's text fields. An empty field counts as absent."""
    fields: Json = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name == "file" or value == "":
            continue
        if name == "timestamp_granularities":
            fields.setdefault(name, []).extend(word.strip() for word in str(value).split(","))
        elif name == "task":
            raise FieldError(name, "is set by the route. Use /v1/audio/translations to translate.")
        elif fields.setdefault(name, value) != value:
            raise FieldError(shorten(name), "is given twice, with different values.")
    return fields


@contextlib.asynccontextmanager
async def _transcribe(
    router: Router, request: SpeechRequest, recording: Recording
) -> AsyncIterator[Reply]:
    """Render a whole transcript in the requested format. Streams and errors pass through."""
    async with router.transcribe(request, recording) as reply:
        if isinstance(reply.body, bytes) and reply.status == 200:
            transcript = Transcript.model_validate_json(reply.body)
            with_words = request.wants_word_timestamps
            body, media_type = transcript.render(request.response_format, with_words)
            reply = Reply(body, media_type=media_type)
        yield reply
