"""From bytes to a request, or to an error that names the field."""

import difflib
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, from_json

from berth.api.errors import ApiError, excerpt, invalid

Request = TypeVar("Request", bound=BaseModel)

_MAX_FIELDS = 256  # more than exist; each unknown one would cost an error object


def parse_request(kind: type[Request], body: bytes) -> Request:
    return validated(kind, parse_object(body))


def parse_object(body: bytes) -> dict[str, Any]:
    try:
        # NaN gets through here so that validation can say which field holds it.
        content = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True)
    except ValueError as error:
        raise ApiError(f"The body is not valid UTF-8 JSON: {error}.") from error
    if not isinstance(content, dict) or len(content) > _MAX_FIELDS:
        raise ApiError("The body should be a JSON object of the request's fields.")
    return content


def validated(kind: type[Request], content: dict[str, Any]) -> Request:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise _explain(kind, error.errors(include_url=False)[0]) from error


def _explain(kind: type[BaseModel], error: ErrorDetails) -> ApiError:
    top, *inner = error["loc"]
    field = excerpt(str(top))
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "model_type":
        problem = "should be an object"
    elif error["type"] == "extra_forbidden":
        problem = "is not a known field; leave it out"
        if not inner and (near := difflib.get_close_matches(field, kind.model_fields, 1, 0.8)):
            problem += f", or use {near[0]}"

    path = field + "".join(
        f"[{part}]" if isinstance(part, int) else f".{excerpt(part)}"
        for part in inner
        if part != "[key]"
    )
    # `param` points into messages, as OpenAI's does; elsewhere it is the field as a whole.
    message = invalid(path, f"{problem[0].lower()}{problem[1:]}.")
    message.param = path if field in ("messages", "stream_options") else field
    return message
