"""Recognizes llama-server's errors that are the request's fault, whatever their status."""

import re

from berth.protocol.errors import ApiError, ContextLengthError, FieldError
from berth.protocol.fill_in_middle import no_fim_tokens_error
from berth.protocol.schema_tools import unusable_schema_error

# llama-server fails in these ways, among others, if it cannot turn a schema into a grammar.
_GRAMMAR_ERROR = re.compile(
    rb"JSON schema conversion failed|[Ff]ailed to parse grammar|min_value or max_value must be set"
)

# An input to embed must also fit in one micro-batch, which Berth makes as long as the context.
_OVERFLOW = re.compile(
    rb"\((\d+) tokens\) (?:exceeds the available context size \(|is larger than the max context "
    rb"size \(|is too large to process[^\"]*batch size: )(\d+)"
)
_OVERFLOW_FIELDS = re.compile(rb'"n_prompt_tokens": ?(\d+), ?"n_ctx": ?(\d+)')
_CLIENT_ERRORS = re.compile(
    rb"(Failed to (parse (tools|messages)|load image)|Jinja Exception"
    rb"|input[^\"]* is too large to process)(\\[n\"]|[^\"\\]){0,300}"
)
_OTHER_CAUSES = re.compile("[Cc]ontext size|image input is not supported|Failed to load image")
_PARSE_FAILURE = re.compile("Failed to parse input at pos|output that does not match the expected")
# /detokenize lets C++'s own exception through, whose words depend on the standard library.
_UNKNOWN_TOKEN = re.compile(rb'"message": ?"(vector"|vector::_M_range_check|invalid vector)')


def read_client_error(content: bytes) -> ApiError | None:
    """Return the error that the client should get, or None to pass llama-server's own on."""
    if match := _OVERFLOW_FIELDS.search(content) or _OVERFLOW.search(content):
        return ContextLengthError("prompt", int(match[1]), int(match[2]))
    if b"image input is not supported" in content:
        problem = "This model reads only text, because it was loaded without a projector."
        return FieldError("messages", problem, code="image_not_supported")
    if b"Infill is not supported by this model" in content:
        return no_fim_tokens_error()
    if _UNKNOWN_TOKEN.search(content):
        return unknown_token_error()
    if _GRAMMAR_ERROR.search(content):
        return unusable_schema_error("llama.cpp")
    if match := _CLIENT_ERRORS.search(content):
        reason = match[0].replace(b"\\n", b" ").replace(b'\\"', b'"').decode(errors="replace")
        return ApiError(f"llama.cpp refused the request: {reason}")
    return None


def may_be_schema_error(content: bytes) -> bool:
    """Return whether simpler schemas of the tools might remove the cause of an error.

    Each family's handler and each template has its own words for a schema that it fails on, so
    only the errors that are known to have another cause are ruled out.
    """
    text = content.decode(errors="replace")
    return not (_OTHER_CAUSES.search(text) or _PARSE_FAILURE.search(text))


def is_parse_failure(error: ApiError) -> bool:
    """Return whether llama-server could not parse what the model wrote."""
    return bool(_PARSE_FAILURE.search(str(error)))


def unknown_token_error() -> FieldError:
    return FieldError("tokens", "has an id that is not in this model's vocabulary.")
