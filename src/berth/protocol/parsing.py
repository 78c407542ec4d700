"""From bytes to a request, or to an error that names the field."""

import difflib
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.limits import NO_LIMITS, RequestLimits

Parsed = TypeVar("Parsed", bound=BaseModel)

_MAX_FIELDS = 256  # more than exist; each unknown one would cost an error object
_SCAN_BYTES = 2**18
_ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")


def parse_request(kind: type[Parsed], body: bytes, limits: RequestLimits = NO_LIMITS) -> Parsed:
    content = parse_json_object(body, limits)
    limits.check_list_lengths(content)
    return validate_request(kind, content)


def parse_json_object(body: bytes, limits: RequestLimits = NO_LIMITS) -> dict[str, Any]:
    _check_structure(body, limits)
    try:
        # NaN gets through here so that validation can say which field holds it.
        content = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True)
    except ValueError as error:
        raise ApiError(f"The body is not valid UTF-8 JSON: {error}.") from error
    if not isinstance(content, dict) or len(content) > _MAX_FIELDS:
        raise ApiError("The body should be a JSON object of the request's fields.")
    return content


def _check_structure(body: bytes, limits: RequestLimits) -> None:
    """Without building anything: as objects, `[],` takes twenty times its bytes."""
    openings = body.count(b"[") + body.count(b"{")
    if len(body) <= limits.max_json_values and openings <= limits.max_json_depth:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    brackets, values, in_string = b"", 0, 0
    for start in range(0, len(unescaped), _SCAN_BYTES):
        piece = unescaped[start : start + _SCAN_BYTES]
        parts = piece.translate(_ONE_KIND_OF_BRACKET, _ALL_BUT_STRUCTURE).split(b'"')
        outside = b"".join(parts[in_string::2])
        in_string ^= (len(parts) - 1) % 2
        values += len(outside) - outside.count(b"]")  # each value or key follows one of the rest
        brackets += outside.translate(None, b",:")
        if values > limits.max_json_values:
            most = f"{limits.max_json_values:,} values and keys (--max-json-values)"
            raise ApiError(f"The body's JSON has more than {most}.", status=413)
    for _ in range(limits.max_json_depth):
        brackets = brackets.replace(b"[]", b"")  # the innermost level
    if b"[]" in brackets:
        most = f"{limits.max_json_depth} deep (--max-json-depth)"
        raise ApiError(f"The body's JSON is nested more than {most}.")


def validate_request(kind: type[Parsed], content: dict[str, Any]) -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise _explain(kind, error.errors(include_url=False)[0]) from error


def _explain(kind: type[BaseModel], error: ErrorDetails) -> ApiError:
    top, *inner = error["loc"]
    field = shorten(str(top))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        problem = "should be an object"
    elif error["type"] == "extra_forbidden":
        problem = "is not a known field; leave it out"
        if not inner and (near := difflib.get_close_matches(field, kind.model_fields, 1, 0.8)):
            problem += f", or use {near[0]}"

    path = field + "".join(
        f"[{part}]" if isinstance(part, int) else f".{shorten(part)}"
        for part in inner
        if part != "[key]"
    )
    # `param` points into messages, as OpenAI's does; elsewhere it is the field as a whole.
    message = FieldError(path, f"{problem[0].lower()}{problem[1:]}.")
    message.param = path if field in ("messages", "stream_options") else field
    return message
