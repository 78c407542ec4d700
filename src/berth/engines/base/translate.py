"""What a dialect does, and the built-in engine's, which is Berth's own."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from berth.audio.recording import Recording
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, GenerationRequest

Json = dict[str, Any]
Post = Callable[[str, Json], Awaitable[Json]]  # to a route of the same replica
DEFAULT_COMPLETION_TOKENS = 16
TOOL_FIELDS = {"tools", "tool_choice", "parallel_tool_calls"}


@dataclass(frozen=True)
class TranslatedRequest:
    body: Json
    rewrite: Callable[[Json], Json] | None = None  # of the answer, or of each event
    restream: bool = False  # the engine answers whole, and the client asked for a stream
    audio: Recording | None = None  # follows the body, after a newline


class RequestTranslator:
    progress_route = "/health"

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        """Raises ApiError for what the engine cannot do."""
        if isinstance(request, ChatRequest):
            request.check_text_only()
        return TranslatedRequest(request.model_dump(exclude_unset=True))

    def translate_embedding(self, request: EmbeddingRequest) -> TranslatedRequest:
        return TranslatedRequest(request.model_dump(exclude_unset=True))

    async def retry_with_fewer_tokens(self, body: Json, refusal: bytes, post: Post) -> Json | None:
        """The request again with fewer `max_tokens`, if the engine refused it for too many."""
        return None

    def client_error(self, content: bytes) -> ApiError | None:
        """For a 500 that is the request's fault, and so not worth another replica."""
        return None

    def progress(self, report: bytes) -> object:
        """From the answer on `progress_route`, a value that changes whenever work is done."""
        return report

    def unsupported_reason(self, sampling: Mapping[str, Any]) -> str | None:
        """Why a model's defaults would fail every request."""
        try:
            self.translate(ChatRequest.model_construct(messages=[], **sampling))
        except ApiError as error:
            return str(error)
        return None


def refuse(request: object, fields: Iterable[str], why: str) -> None:
    for field in fields:
        if getattr(request, field, None):
            raise FieldError(
                field, f"{why}. Leave it out, or serve the model with --engine builtin."
            )


def common_body(request: GenerationRequest) -> Json:
    """In the fields that OpenAI-style servers share. Of Berth's own, only the width's effect."""
    own = {"num_beams", "beam_width", "beam_size", "use_beam_search", "best_of", "suffix"}
    own |= {"length_penalty", "early_stopping", "max_completion_tokens"}
    body = request.model_dump(exclude_unset=True, exclude=own)
    if request.token_limit or not isinstance(request, ChatRequest):
        body["max_tokens"] = min(request.token_limit or DEFAULT_COMPLETION_TOKENS, 2**30)
    if request.requested_beam_width == 1:
        body.setdefault("temperature", 0)
    if not request.stream:
        body.pop("stream_options", None)
    if isinstance(request, ChatRequest) and not request.tools:  # vLLM refuses the rest alone
        body = {key: value for key, value in body.items() if key not in TOOL_FIELDS}
    return body
