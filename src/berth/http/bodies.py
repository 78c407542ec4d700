"""Reads request bodies, within the limits on each body's size and on their total."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.requests import Request

from berth.http.endpoint import call_on_request_end
from berth.protocol.errors import ApiError
from berth.protocol.limits import RequestLimits
from berth.protocol.parsing import RequestT, parse_json_object, parse_request
from berth.utils.validation import Json

# A body up to this size is parsed on the event loop, and does not count toward `max_held_bytes`.
_SMALL_BODY_BYTES = 2**18


async def read_small_json(request: Request) -> Json:
    """Read the JSON object of a route that takes only a few settings. The body may be empty."""
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _SMALL_BODY_BYTES:
            message = f"The body is larger than this route's limit of {_SMALL_BODY_BYTES} bytes."
            raise ApiError(message, status=413, code="limit_exceeded")
    return parse_json_object(body.strip() or b"{}")


class BodyReader:
    """Reads the bodies of one server. A large body counts as held until its request ends.

    Where a method takes `limit_name`, that is the name of a field of `RequestLimits`.
    """

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self._held_bytes: dict[Request, int] = {}

    async def parse(self, request_type: type[RequestT], request: Request) -> RequestT:
        """Read a JSON body and validate it as `request_type`."""
        body = await self.read(request)
        if len(body) <= _SMALL_BODY_BYTES:
            return parse_request(request_type, body, self.limits)
        return await asyncio.to_thread(parse_request, request_type, body, self.limits)

    async def read(self, request: Request, limit_name: str = "max_body_bytes") -> bytes:
        """Read a whole body into memory."""
        chunks, size_bytes = [], 0
        async for chunk in self.stream(request, limit_name):
            chunks.append(chunk)
            size_bytes += len(chunk)
            self.reserve(request, size_bytes)
        return b"".join(chunks)

    async def stream(self, request: Request, limit_name: str) -> AsyncGenerator[bytes, None]:
        """Yield a body's chunks, and raise a 413 as soon as it is known to be too large."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            self.limits.check_body_size(int(declared), limit_name)
        size_bytes = 0
        async for chunk in request.stream():
            size_bytes += len(chunk)
            self.limits.check_body_size(size_bytes, limit_name)
            yield chunk

    def reserve(self, request: Request, size_bytes: int) -> None:
        """Count a request as holding `size_bytes`, or raise a 429 if the total would be too large.

        A request is never refused while no other large body is in memory.
        """
        if size_bytes <= _SMALL_BODY_BYTES:
            return
        others_bytes = sum(self._held_bytes.values()) - self._held_bytes.get(request, 0)
        if others_bytes and others_bytes + size_bytes > self.limits.max_held_bytes:
            message = "The server holds too many large requests (--max-held-bytes). Try again."
            raise ApiError(message, status=429, code="overloaded", retry_after_seconds=1)
        if request not in self._held_bytes:
            call_on_request_end(request.scope, lambda: self._held_bytes.pop(request))
        self._held_bytes[request] = size_bytes
