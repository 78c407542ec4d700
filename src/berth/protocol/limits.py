"""How much one client may ask for. Each limit is named after the option that changes it."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from berth.protocol.errors import ApiError, FieldError
from berth.protocol.requests import ChatRequest, CompletionRequest, GenerationRequest
from berth.utils.units import GIB, MIB, format_exact_size

_LEAST_COUNTED_TOKENS = 16  # a sequence takes a block of the cache, however short it is
_MOST_ASSUMED_TOKENS = 8192  # for a chat that gives no limit, as it will seldom fill the context


@dataclass(frozen=True)
class RequestLimits:
    max_body_bytes: int = 32 * MIB
    max_upload_bytes: int = 4 * GIB
    max_tensor_bytes: int = 512 * MIB
    max_held_bytes: int = GIB
    max_json_depth: int = 100
    max_json_values: int = 2**22
    max_messages: int = 10_000
    max_prompts: int = 2048
    max_stop_strings: int = 64
    max_request_tokens: int = 2**21
    max_audio_seconds: float = 4 * 3600

    def too_large(self, limit: str) -> ApiError:
        size = format_exact_size(getattr(self, limit))
        return ApiError(f"The body is larger than {size} ({option(limit)}).", status=413)

    def check_list_lengths(self, content: Mapping[str, object]) -> None:
        """Before their items are looked at, which is what would take long."""
        for field, noun, limit in (
            ("messages", "messages", "max_messages"),
            ("prompt", "prompts", "max_prompts"),
            ("input", "texts", "max_prompts"),
            ("stop", "strings", "max_stop_strings"),
        ):
            items, most = content.get(field), getattr(self, limit)
            if isinstance(items, list) and len(items) > most:
                if limit == "max_prompts" and type(items[0]) is int:  # one prompt, as token ids
                    continue
                raise FieldError(
                    field, f"has {len(items):,} {noun}, and may have {most:,} ({option(limit)})."
                )

    def check_token_budget(self, request: GenerationRequest, context: int) -> None:
        unsaid = _MOST_ASSUMED_TOKENS if isinstance(request, ChatRequest) else request.min_tokens
        tokens = max(min(request.token_limit or unsaid, context), _LEAST_COUNTED_TOKENS)
        if request.num_sequences * tokens > self.max_request_tokens:
            is_list = isinstance(request, CompletionRequest) and len(request.prompt) > 1
            raise FieldError(
                "prompt" if is_list else request.token_limit_field,
                f"{request.num_sequences:,} sequences of {tokens:,} tokens are more than one request "
                f"may ask for, which is {self.max_request_tokens:,} tokens (--max-request-tokens). "
                "Send fewer prompts, or lower n, num_beams or max_tokens.",
            )


def option(limit: str) -> str:
    return f"--{limit.replace('_', '-')}"


# For what stands behind the gateway, which has applied the operator's.
NO_LIMITS = RequestLimits(*(2**62 for _ in fields(RequestLimits)))
