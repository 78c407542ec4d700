"""Reads requests' bodies, within the limits."""

import asyncio
from collections.abc import AsyncGenerator

from starlette.requests import Request

from berth.http.endpoint import call_on_request_end
from berth.protocol.errors import ApiError
from berth.protocol.limits import RequestLimits
from berth.protocol.parsing import Parsed, parse_request

# One that is smaller is parsed in a moment, and gets in whatever the large ones hold.
_SMALL_BYTES = 2**18
_HELD = "berth.held_bytes"  # in a request's scope


async def bounded(
    request: Request, limits: RequestLimits, limit: str
) -> AsyncGenerator[bytes, None]:
    """`limit` names one of the limits."""
    most_bytes, size_bytes = getattr(limits, limit), 0
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most_bytes:
        raise limits.too_large(limit)
    async for chunk in request.stream():
        size_bytes += len(chunk)
        if size_bytes > most_bytes:
            raise limits.too_large(limit)
        yield chunk


async def read_small(request: Request) -> bytes:
    """For a route that takes only a few settings."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _SMALL_BYTES:
            raise ApiError("The body is far larger than this route's fields take.", status=413)
    return body


class BodyReader:
    """For routes that are `Answering`. A body counts as held until its request has ended."""

    def __init__(self, limits: RequestLimits) -> None:
        self.limits = limits
        self._held_bytes = 0

    async def parse(self, kind: type[Parsed], request: Request) -> Parsed:
        body = await self.read(request)
        if len(body) <= _SMALL_BYTES:
            return parse_request(kind, body, self.limits)
        return await asyncio.to_thread(parse_request, kind, body, self.limits)

    async def read(self, request: Request, limit: str = "max_body_bytes") -> bytes:
        chunks, size_bytes = [], 0
        async for chunk in bounded(request, self.limits, limit):
            chunks.append(chunk)
            size_bytes += len(chunk)
            self.hold(request, size_bytes)
        return b"".join(chunks)

    def hold(self, request: Request, size_bytes: int) -> None:
        """Raises what the request holds to `size_bytes`. Alone, it may hold any amount."""
        scope = request.scope
        if size_bytes <= _SMALL_BYTES:
            return
        if _HELD not in scope:
            scope[_HELD] = 0
            call_on_request_end(scope, lambda: self._release(scope[_HELD]))
        others_bytes = self._held_bytes - scope[_HELD]
        if others_bytes and others_bytes + size_bytes > self.limits.max_held_bytes:
            message = "The server holds too many large requests (--max-held-bytes). Try again."
            raise ApiError(message, status=429, code="overloaded", retry_after_seconds=1)
        scope[_HELD], self._held_bytes = size_bytes, others_bytes + size_bytes

    def _release(self, size_bytes: int) -> None:
        self._held_bytes -= size_bytes
