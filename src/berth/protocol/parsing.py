"""Parses a request body into a typed request, or raises an error that names the bad field."""

import codecs
import difflib
import re
from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json

from berth.protocol.errors import ApiError, FieldError, shorten
from berth.protocol.fields import TolerantModel
from berth.protocol.limits import NO_LIMITS, RequestLimits
from berth.utils.validation import Json, describe_error

RequestT = TypeVar("RequestT", bound=BaseModel)

# No client sends this many fields, and each unknown one is examined and reported.
_MAX_FIELDS = 512
_SCAN_BYTES = 2**18
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{},:'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
# As in OpenAI's errors, `param` points inside these fields. Elsewhere it is the top-level field.
_NESTED_PARAM = re.compile(r"messages\[\d+\](\.\w+)?|stream_options\..+")


def parse_request(
    request_type: type[RequestT], body: bytes, limits: RequestLimits = NO_LIMITS
) -> RequestT:
    """Parse and validate a JSON body."""
    content = parse_json_object(body, limits)
    limits.check_list_lengths(content)
    return validate_request(request_type, content)


def parse_json_object(body: bytes, limits: RequestLimits = NO_LIMITS) -> Json:
    """Parse a body that must be a JSON object, within the limits on depth and number of values."""
    _check_structure(body, limits)
    try:
        # NaN is allowed here so that validation can say which field holds it.
        content = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=True)
    except ValueError as error:
        message = f"The body is not valid UTF-8 JSON: {error}."
        raise ApiError(message, code="invalid_json") from error
    if not isinstance(content, dict) or len(content) > _MAX_FIELDS:
        message = "The body should be a JSON object of the request's fields."
        raise ApiError(message, code="invalid_json")
    return content


def _check_structure(body: bytes, limits: RequestLimits) -> None:
    """Measure the JSON without parsing it. Once parsed, `[],` takes twenty times its bytes."""
    num_containers = body.count(b"[") + body.count(b"{")
    if len(body) <= limits.max_json_values and num_containers <= limits.max_json_depth:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    brackets, num_values, in_string = b"", 0, 0
    for start in range(0, len(unescaped), _SCAN_BYTES):
        piece = unescaped[start : start + _SCAN_BYTES]
        parts = piece.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES).split(b'"')
        outside_strings = b"".join(parts[in_string::2])
        in_string ^= (len(parts) - 1) % 2
        # Each value or key follows an opening bracket, a comma or a colon.
        num_values += len(outside_strings) - outside_strings.count(b"]")
        brackets += outside_strings.translate(None, b",:")
        if num_values > limits.max_json_values:
            limit = f"{limits.max_json_values:,} values and keys (--max-json-values)"
            message = f"The body's JSON has more than {limit}."
            raise ApiError(message, status=413, code="limit_exceeded")
    for _ in range(limits.max_json_depth):
        brackets = brackets.replace(b"[]", b"")  # removes the innermost level
    if b"[]" in brackets:
        limit = f"{limits.max_json_depth} deep (--max-json-depth)"
        raise ApiError(f"The body's JSON is nested more than {limit}.", code="limit_exceeded")


def validate_request(request_type: type[RequestT], content: Json) -> RequestT:
    """Build a request from its fields, or raise a FieldError for the first invalid one."""
    try:
        return request_type.model_validate(content)
    except ValidationError as error:
        client_names: dict[str, str] = {}
        if issubclass(request_type, TolerantModel):
            content, client_names = request_type.respell(content)
        field_error = _to_field_error(request_type, content, error)
        field_error.rename_field(client_names)
        raise field_error from error


def refuse_unknown_fields(request: TolerantModel) -> None:
    """Raise FieldError for an unknown field, where ignoring it could not be reported."""
    for field in map(shorten, request.unknown_fields):
        suggestion = suggest_field(field, type(request).model_fields)
        problem = f"is not a known field. Leave it out{suggestion}."
        raise FieldError(field, problem, code="unknown_parameter")


def suggest_field(field: str, known_fields: Iterable[str]) -> str:
    """Return the end of a sentence that offers a similar field, or nothing."""
    similar = difflib.get_close_matches(field, set(known_fields) - {field}, n=1, cutoff=0.8)
    return f", or use {similar[0]}" if similar else ""


def _to_field_error(
    request_type: type[BaseModel], content: Json, error: ValidationError
) -> FieldError:
    first = error.errors(include_url=False)[0]
    field, code = shorten(str(first["loc"][0])), None
    path, problem = describe_error(error, content)
    if first["type"] == "extra_forbidden":
        problem, code = "is not a known field. Leave it out", "unknown_parameter"
        if len(first["loc"]) == 1:
            problem += suggest_field(field, request_type.model_fields)
    field_error = FieldError(shorten(path), f"{shorten(problem, 180)}.", code=code)
    nested = _NESTED_PARAM.match(shorten(path))
    field_error.param = nested[0] if nested else field
    return field_error
