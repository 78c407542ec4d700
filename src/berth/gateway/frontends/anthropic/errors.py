"""Anthropic's error shape, and the wording by which its clients recognize an error."""

import contextlib
from collections.abc import AsyncIterator
from typing import Literal

from pydantic import BaseModel
from pydantic_core import to_json

from berth.http.frontend import ReplyContext
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.reply import Reply

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class AnthropicErrorDetail(BaseModel):
    """The cause of an error. Its `type` follows from the HTTP status."""

    type: str
    message: str


class AnthropicError(BaseModel):
    """An error in Anthropic's shape, as a response or as the last event of a stream."""

    type: Literal["error"]
    error: AnthropicErrorDetail


def format_error(error: ApiError) -> bytes:
    """Serialize an error as an `AnthropicError`."""
    message = str(error)
    if isinstance(error, ContextLengthError):
        # A prompt that exactly fills the context is refused too, since it leaves no room to answer.
        max_tokens = min(error.context_tokens, error.prompt_tokens - 1)
        message = f"prompt is too long: {error.prompt_tokens} tokens > {max_tokens} maximum"
    default_type = "invalid_request_error" if error.status < 500 else "api_error"
    detail = AnthropicErrorDetail(
        type=_ERROR_TYPES.get(error.status, default_type), message=message
    )
    return to_json(AnthropicError(type="error", error=detail))


@contextlib.asynccontextmanager
async def reword_image_error(context: ReplyContext, model: str) -> AsyncIterator[Reply]:
    """Refuse an image in Anthropic's sentence, on which Claude Code retries without its images."""
    try:
        async with context as reply:
            yield reply
    except ApiError as error:
        if error.code != "image_not_supported":
            raise
        raise ApiError(f"'{model}' does not support image input.", code=error.code) from error
