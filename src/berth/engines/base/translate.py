"""Translates Berth's requests into those of an engine's HTTP API.

No field is silently dropped: one that the engine would ignore is emulated or refused.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from berth.audio.recording import Recording
from berth.engines.base.tool_fallback import TOOL_FIELDS, ResponseRewriter, apply_tool_fallback
from berth.protocol.chat_template import ChatTemplateInfo
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, EmbeddingRequest, GenerationRequest
from berth.utils.validation import Json

PostJson = Callable[[str, Json], Awaitable[Json]]  # Posts a body to a route of the same replica.
_DEFAULT_COMPLETION_TOKENS = 16


@dataclass(frozen=True)
class TranslatedRequest:
    """A request in the engine's terms, and what to do with its response."""

    body: Json
    rewrite: ResponseRewriter | None = None  # Without one, the response's bytes pass through.
    emulate_stream: bool = (
        False  # The client asked for a stream, but the engine will answer at once.
    )
    audio: Recording | None = None  # Sent after the body and a newline.

    def with_rewrite(self, rewrite: ResponseRewriter) -> Self:
        """Return a copy that also applies `rewrite`, after any rewrite that it already has."""
        if first := self.rewrite:
            return replace(self, rewrite=lambda response: rewrite(first(response)))
        return replace(self, rewrite=rewrite)


@dataclass(frozen=True)
class RequestTranslator:
    """Writes requests for one engine's HTTP API.

    A subclass overrides `validate` and `build_engine_request`, which `translate` calls in turn.
    `template` and `splits_reasoning` are set only by `EngineAdapter.model_translator`.

    Attributes:
        progress_route: The route that the watchdog polls while requests are running.
        template: The model's chat template. It is None if the model has none, or if the user's
            flags replace it.
        splits_reasoning: The model's reasoning is returned apart from its answer.
    """

    progress_route: ClassVar[str] = "/health"
    template: ChatTemplateInfo | None = None
    splits_reasoning: bool = False

    def translate(self, request: GenerationRequest) -> TranslatedRequest:
        """Translate a completion or chat request. Raise ApiError if the engine cannot honor it."""
        self.validate(request)
        if not isinstance(request, ChatRequest):
            return self.build_engine_request(request)
        request, parse_tool_calls = apply_tool_fallback(request, self.template)
        translated = self.build_engine_request(request)
        return translated.with_rewrite(parse_tool_calls) if parse_tool_calls else translated

    def validate(self, request: GenerationRequest) -> None:
        """Raise ApiError for a field that the engine would ignore or get wrong."""

    def build_engine_request(self, request: GenerationRequest) -> TranslatedRequest:
        """Write a valid request in the engine's fields."""
        return TranslatedRequest(request.model_dump(exclude_unset=True))

    def translate_embedding(self, request: EmbeddingRequest) -> TranslatedRequest:
        return TranslatedRequest(request.model_dump(exclude_unset=True))

    async def retry_with_fewer_tokens(
        self, body: Json, error: bytes, post: PostJson
    ) -> Json | None:
        """Return a body to send again, if the engine refused `max_tokens` for being too large."""
        return None

    def client_error(self, content: bytes) -> ApiError | None:
        """Recognize a 500 response that is the request's fault, and so must not be retried."""
        return None

    def progress(self, report: bytes) -> object:
        """Reduce the response of `progress_route` to a value that changes when work is done."""
        return report

    def unsupported_reason(self, sampling: Mapping[str, Any]) -> str | None:
        """Return why a model's sampling defaults would fail every request, or None."""
        try:
            self.validate(ChatRequest.model_construct(messages=[], **sampling))
        except ApiError as error:
            return str(error)
        return None


def reject_fields(request: object, fields: Iterable[str], problem: str) -> None:
    """Raise ApiError for the first of the fields that the request sets."""
    for field in fields:
        if getattr(request, field, None):
            fix = "Leave it out, or serve the model with --engine builtin."
            raise FieldError(field, f"{problem}. {fix}")


def max_tokens_for(request: GenerationRequest) -> int | None:
    """Return the limit to send: OpenAI's default for a completion, and never an overflowing one."""
    if isinstance(request, ChatRequest) and not request.token_limit:
        return None
    return min(request.token_limit or _DEFAULT_COMPLETION_TOKENS, 2**30)


def build_openai_body(request: GenerationRequest) -> Json:
    """Write a request in the fields that OpenAI-compatible servers share, without beam search."""
    omitted = {"num_beams", "beam_width", "beam_size", "use_beam_search", "best_of", "suffix"}
    omitted |= {"length_penalty", "early_stopping", "max_completion_tokens"}
    if not request.stream:
        omitted.add("stream_options")
    if isinstance(request, ChatRequest) and not request.tools:
        omitted |= TOOL_FIELDS  # An engine may refuse `tool_choice` without `tools`.
    body = request.model_dump(exclude_unset=True, exclude=omitted)
    if max_tokens := max_tokens_for(request):
        body["max_tokens"] = max_tokens
    if request.requested_beam_width == 1:  # A search with one beam is greedy decoding.
        body.setdefault("temperature", 0)
    return body
