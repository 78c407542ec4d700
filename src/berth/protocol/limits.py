"""Limits on the size of one request."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.utils.units import GIB, MIB, format_exact_size

# A sequence takes one block of the KV cache, however short it is.
_MIN_TOKENS_PER_SEQUENCE = 16
# A chat request with no token limit seldom fills the context, so it is counted as this long.
_ASSUMED_CHAT_TOKENS = 8192
_LIST_LIMITS = {
    "messages": "max_messages",
    "prompt": "max_prompts",
    "input": "max_prompts",
    "stop": "max_stop_strings",
}


@dataclass(frozen=True)
class RequestLimits:
    """The limits on what a request may ask for. Each is an option, with its docstring as help."""

    max_body_bytes: int = 32 * MIB
    """Maximum size of a JSON request body."""
    max_upload_bytes: int = 4 * GIB
    """Maximum size of an audio upload, with its form fields."""
    max_tensor_bytes: int = 512 * MIB
    """Maximum size of a KServe (Triton) inference request, over HTTP or gRPC."""
    max_held_bytes: int = GIB
    """Maximum total size of the large HTTP request bodies that are in memory at once."""
    max_json_depth: int = field(default=100, metadata={"minimum": 4, "maximum": 200})
    """Maximum nesting depth of a JSON request body."""
    max_json_values: int = 2**22
    """Maximum number of values and keys in a JSON request body."""
    max_messages: int = 10_000
    """Maximum number of messages in a chat request."""
    max_prompts: int = 2048
    """Maximum number of prompts, or of texts to embed, in one request."""
    max_stop_strings: int = 64
    """Maximum number of stop strings in one request."""
    max_request_tokens: int = 2**21
    """Maximum output tokens of one request: prompts x choices or beams x max_tokens."""
    max_audio_seconds: float = 4 * 3600
    """Maximum duration of the audio in one request."""

    def check_body_size(self, size_bytes: int, limit_name: str) -> None:
        """Raise a 413 if a body is larger than the limit in the field called `limit_name`."""
        if size_bytes > (max_bytes := getattr(self, limit_name)):
            limit = f"{format_exact_size(max_bytes)} ({_format_flag(limit_name)})"
            raise ApiError(f"The body is larger than {limit}.", status=413, code="limit_exceeded")

    def check_list_lengths(self, content: Mapping[str, object]) -> None:
        """Refuse overlong lists in a parsed body, before time is spent validating their items."""
        for param, limit_name in _LIST_LIMITS.items():
            items, max_items = content.get(param), getattr(self, limit_name)
            if not isinstance(items, list) or len(items) <= max_items:
                continue
            if limit_name == "max_prompts" and type(items[0]) is int:  # one prompt, as token ids
                continue
            limit = f"{max_items:,} ({_format_flag(limit_name)})"
            problem = f"has {len(items):,} items, and the limit is {limit}."
            raise FieldError(param, problem, code="limit_exceeded")

    def check_token_budget(self, request: GenerationRequest, context: int) -> None:
        """Refuse a request whose sequences together could generate too many tokens."""
        assumed = _ASSUMED_CHAT_TOKENS if isinstance(request, ChatRequest) else request.min_tokens
        limit_tokens = assumed if request.token_limit is None else request.token_limit
        tokens = max(min(limit_tokens, context), _MIN_TOKENS_PER_SEQUENCE)
        if request.num_sequences * tokens > self.max_request_tokens:
            is_batch = isinstance(request, CompletionRequest) and len(request.prompt) > 1
            raise FieldError(
                "prompt" if is_batch else request.token_limit_field,
                f"{request.num_sequences:,} sequences of {tokens:,} tokens exceed the limit of "
                f"{self.max_request_tokens:,} tokens for one request (--max-request-tokens). "
                "Send fewer prompts, or lower n, num_beams or max_tokens.",
                code="limit_exceeded",
            )


def _format_flag(limit_name: str) -> str:
    return f"--{limit_name.replace('_', '-')}"


# For servers behind the gateway, which has already applied the operator's limits.
NO_LIMITS = RequestLimits(*(2**62 for _ in fields(RequestLimits)))
