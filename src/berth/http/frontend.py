"""The interface of an API front end: its routes, key header, error shape and stream framing."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import BaseModel, create_model
from pydantic.alias_generators import to_pascal
from starlette.requests import Request
from starlette.responses import Response

from berth.protocol.errors import ApiError
from berth.protocol.reply import Reply
from berth.protocol.sse import SSE_MEDIA_TYPE, encode_event
from berth.utils.validation import Json

# A request that has not started. Entering it runs the request, and exiting cancels what remains.
ReplyContext = AbstractAsyncContextManager[Reply]
RouteHandler = Callable[[Any, Request], Awaitable[Response | ReplyContext]]


@dataclass
class ApiRoute:
    """Decorates a method of a `Frontend` to make it a route. Routes match in declaration order.

    The route replaces the method in its class, and keeps it as `handler`. `create_app` binds the
    handler to the front end, and has a `CancellableEndpoint` call it for each request.

    The method reads the whole body, and returns either a Response or a ReplyContext. Work in a
    ReplyContext is cancelled if the client disconnects. The first line of the method's docstring
    is its summary in the OpenAPI document.
    """

    method: str
    path: str
    public: bool = False  # it needs no API key

    # These only describe the route in the OpenAPI document.
    documented: bool = True
    request: Any = None  # the body's type, which can be anything that pydantic has a schema for
    request_media_type: str = "application/json"
    response: Any = Json  # a type, a dict of each field's type, or None if it is never JSON
    streams: bool = False
    other_media_types: Sequence[str] = ()

    handler: RouteHandler = field(init=False)

    def __call__(self, handler: RouteHandler) -> "ApiRoute":
        self.handler = handler
        if isinstance(self.response, dict):
            fields: Json = {name: (type_, ...) for name, type_ in self.response.items()}
            self.response = create_model(f"{to_pascal(handler.__name__)}Response", **fields)
        return self


class ErrorDetail(BaseModel):
    """The cause of an error. `param` names the field at fault, and `code` is stable."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    """An error in OpenAI's shape."""

    error: ErrorDetail


class Frontend:
    """One HTTP API. A subclass declares routes with `@ApiRoute`.

    The defaults are OpenAI's conventions: a bearer key, `{"error": {...}}` and server-sent events.
    An API with other conventions overrides them.
    """

    # A request that matches no route gets this API's error shape if its path has this prefix.
    path_prefix: ClassVar[str | None] = None
    # Path prefixes to replace before routing, which gives routes other paths that work too.
    path_rewrites: ClassVar[Mapping[str, str]] = {}
    # The header that holds the API key. In `Authorization`, the key follows `Bearer`.
    key_header: ClassVar[str] = "Authorization"
    error_type: ClassVar[type[BaseModel]] = ErrorResponse  # describes `format_error`'s output
    stream_media_type: ClassVar[str] = SSE_MEDIA_TYPE

    @classmethod
    def list_routes(cls) -> list[ApiRoute]:
        """Return the routes that this class and its bases declare."""
        members = (member for base in cls.__mro__ for member in vars(base).values())
        return [member for member in members if isinstance(member, ApiRoute)]

    def read_api_key(self, headers: Mapping[str, str]) -> str | None:
        """Return the key that a request carries. The names in `headers` are in lower case."""
        value = headers.get(self.key_header.lower())
        if value is None or self.key_header != "Authorization":
            return value
        scheme, _, key = value.partition(" ")
        return key if scheme.lower() == "bearer" else None

    def describe_key_header(self) -> str:
        """Show how to send a key, for error messages."""
        scheme = "Bearer " if self.key_header == "Authorization" else ""
        return f"`{self.key_header}: {scheme}KEY`"

    def format_error(self, error: ApiError) -> bytes:
        """Serialize an error as JSON."""
        return error.to_json()

    def frame_event(self, data: bytes) -> bytes:
        """Frame one JSON document for a stream. An error that ends a stream is framed by this."""
        return encode_event(data)

    def build_error_response(self, error: ApiError, path: str) -> Response:
        """Build the response to a request for `path` that was refused or failed."""
        return Response(self.format_error(error), error.status, error.headers, "application/json")
