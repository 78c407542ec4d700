"""Requests to one running engine."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Callable, Iterator

import aiohttp
from pydantic_core import from_json, to_json

from berth.audio.framing import encode_recording
from berth.audio.recording import Recording
from berth.engines.base.adapter import Endpoint
from berth.engines.base.translate import Json, RequestTranslator, TranslatedRequest
from berth.protocol.errors import ApiError
from berth.protocol.reply import AnyRequest, Reply
from berth.protocol.requests import GenerationRequest
from berth.protocol.sse import DONE_EVENT, EVENT_END, SSE_MEDIA_TYPE, encode_event

_KEEP_ALIVE_SECONDS = 3  # below every engine's own, so it never closes a connection being reused
_TAIL_BYTES = 1024
_CONNECT_SECONDS = 10


class EngineUnavailable(ApiError):
    """The engine, and not the request, is at fault, so another replica may do better."""

    def __init__(self) -> None:
        super().__init__("The engine stopped before it had answered.", status=502)


class EngineClient:
    def __init__(self, dialect: RequestTranslator, binding: Endpoint) -> None:
        self._dialect = dialect
        self._key = {"Authorization": f"Bearer {binding.key}"}
        host = f"[{binding.host}]" if ":" in binding.host else binding.host
        self._session = aiohttp.ClientSession(
            f"http://{host}:{binding.port}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        # For the watchdog. A request whose client is slow to read is not waiting on the engine.
        self.waiting = 0
        self.received = 0
        self.has_work = asyncio.Event()
        self._closed = asyncio.Event()
        self._open: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()

    async def close(self) -> None:
        self._closed.set()
        for response in self._open:  # closing the session does not wake their readers
            if not response.content.is_eof():
                response.content.set_exception(aiohttp.ClientConnectionError())
        await self._session.close()

    async def wait_closed(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), seconds)

    async def probe(
        self, route: str, seconds: float, *, keyed: bool = True, body: bytes | None = None
    ) -> tuple[int, bytes] | None:
        """The status and the content, or None if there is no answer in time."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.request(
                "GET" if body is None else "POST",
                route,
                data=body,
                headers=self._key if keyed else None,
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                return response.status, await response.read()
        return None

    @contextlib.asynccontextmanager
    async def generate(self, request: AnyRequest, asked: TranslatedRequest) -> AsyncIterator[Reply]:
        """Raises EngineLost only while the client has been sent nothing."""
        response = await self._post(request.route, asked.body, asked.audio)
        if response.status == 400 and (
            shorter := await self._dialect.retry_with_fewer_tokens(
                asked.body, await self._read(response), self._ask
            )
        ):
            response = await self._post(request.route, shorter)
        # Leaving early closes the connection, which is how an engine learns to stop.
        async with response:
            if response.content_type == SSE_MEDIA_TYPE and response.ok:
                events = self._events(response, asked.rewrite)
                yield Reply(_chained(await anext(events), events))
            else:
                content = await self._read(response)
                if response.status == 500 and (problem := self._dialect.client_error(content)):
                    raise problem
                yield _whole(request, asked, response.status, content)

    @contextlib.contextmanager
    def _awaiting(self) -> Iterator[None]:
        self.waiting += 1
        self.has_work.set()
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            raise EngineUnavailable from error
        finally:
            self.waiting -= 1

    async def _post(
        self, route: str, body: Json, audio: Recording | None = None
    ) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise EngineUnavailable
        with self._awaiting():
            head = to_json(body)
            data = aiohttp.BytesPayload(head) if audio is None else encode_recording(head, audio)
            response = await self._session.post(
                route, data=data, headers=self._key, allow_redirects=False
            )
        self._open.add(response)
        return response

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            with self._awaiting():
                content = await response.read()
        except BaseException:
            response.close()
            raise
        self.received += response.ok
        return content

    async def _ask(self, route: str, body: Json) -> Json:
        return _parsed(await self._read(await self._post(route, body))) or {}

    async def _events(
        self, response: aiohttp.ClientResponse, rewrite: Callable[[Json], Json] | None
    ) -> AsyncIterator[bytes]:
        """Passes events on unparsed, but never half of one, so that an error event can follow."""
        held = last = b""
        while True:
            with self._awaiting():
                data = await response.content.readany()
            if not data:
                break
            events, end, held = (held + data).replace(b"\r\n", b"\n").rpartition(EVENT_END)
            if b"data:" in events:  # else it is only a comment, to keep the connection open
                self.received += 1
                last = _rewritten(events, rewrite) if rewrite else events + end
                yield last
        if held.strip() == DONE_EVENT.strip():
            yield DONE_EVENT
        elif not last.endswith(DONE_EVENT) and b'data: {"error"' not in last[-_TAIL_BYTES:]:
            raise EngineUnavailable


async def _chained(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for events in rest:
        yield events


def _parsed(content: bytes) -> Json | None:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := from_json(content), dict):
            return parsed
    return None


def _rewritten(events: bytes, rewrite: Callable[[Json], Json]) -> bytes:
    pairs = [(each, _parsed(each.removeprefix(b"data:"))) for each in events.split(EVENT_END)]
    return b"".join(
        encode_event(to_json(rewrite(json))) if json else raw + EVENT_END for raw, json in pairs
    )


def _whole(request: AnyRequest, asked: TranslatedRequest, status: int, content: bytes) -> Reply:
    if status >= 300:
        return _error(status, content)
    if not asked.rewrite or not (answer := _parsed(content)):
        return Reply(content)
    answer = asked.rewrite(answer)
    if asked.restream and isinstance(request, GenerationRequest):
        return Reply(_as_stream(request, answer))
    return Reply(to_json(answer))


def _error(status: int, content: bytes) -> Reply:
    """In OpenAI's shape, which older engines do not keep to."""
    parsed = _parsed(content) or {}
    if 400 <= status != 401 and isinstance(parsed.get("error"), dict):
        return Reply(content, status)
    message = (
        parsed.get("message") or parsed.get("detail") or content[:500].decode(errors="replace")
    )
    status = status if 400 <= status != 401 else 502  # the engine's key is not the client's affair
    return Reply(ApiError(f"The engine says: {message}", status=status).to_json(), status)


async def _as_stream(request: GenerationRequest, answer: Json) -> AsyncIterator[bytes]:
    usage, choices = answer.pop("usage", None), answer.pop("choices")
    if answer.get("object") == "chat.completion":
        answer["object"] += ".chunk"
    for choice in choices:
        if "message" in choice:
            choice["delta"] = choice.pop("message")
        yield encode_event(to_json(answer | {"choices": [choice]}))
    if request.stream_options.include_usage:
        yield encode_event(to_json(answer | {"choices": [], "usage": usage}))
    yield DONE_EVENT
