"""The HTTP client for one running engine."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from typing import NamedTuple

import aiohttp
from pydantic_core import from_json, to_json

from berth.audio.framing import decode_recording, encode_recording
from berth.controller.handle import ReplicaClient
from berth.controller.rewriting import parse_json_object, rewrite_reply
from berth.engines.base import Endpoint, RequestTranslator, TranslatedRequest
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError, ContextLengthError, report_full_disk
from berth.protocol.events import read_body
from berth.protocol.reply import AnyRequest, Reply
from berth.protocol.requests import ChatRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import DONE_EVENT, SSE_MEDIA_TYPE, SSEParser, parse_events
from berth.utils.validation import Json

# This is below every engine's own timeout, so an engine never closes a connection as it is reused.
_KEEP_ALIVE_SECONDS = 3
_CONNECT_SECONDS = 10
_MAX_ERROR_EVENT_BYTES = 1024
_MAX_REPAIRS = 2  # An engine reports one fault at a time: `max_tokens`, say, and then a schema.
_PROMPT_FIELDS = {ChatRequest.route: "messages", EmbeddingRequest.route: "input"}

_ReplyContext = contextlib.AbstractAsyncContextManager[Reply]
Payload = bytes | AsyncIterable[bytes]  # JSON, or a recording after a line of JSON
_PostPayload = Callable[[str, Payload], _ReplyContext]


class EngineUnavailable(ApiError):
    """The engine failed, and not the request, so another replica may succeed."""

    def __init__(self) -> None:
        super().__init__("The engine stopped before it had finished its response.", status=502)


class ProbeResponse(NamedTuple):
    """An engine's answer to a health or progress check."""

    status: int
    body: bytes


class EngineClient(ReplicaClient):
    """Talks to an engine directly, and counts its activity, for the watchdog.

    `translator` is not the model's translator, which wrote the request. It knows only the engine,
    and is used for errors and progress probes.
    """

    def __init__(self, translator: RequestTranslator, endpoint: Endpoint) -> None:
        super().__init__()
        self.translator = translator
        self.endpoint = endpoint
        # A request whose HTTP caller is slow to read does not count as waiting for the engine.
        self.num_waiting = 0
        self.num_progress_events = 0  # whole responses and stream chunks
        self.has_work = asyncio.Event()
        self._authorization = {"Authorization": f"Bearer {endpoint.key}"}
        host = f"[{endpoint.host}]" if ":" in endpoint.host else endpoint.host
        self._session = aiohttp.ClientSession(
            f"http://{host}:{endpoint.port}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            headers={"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        )
        self._responses: weakref.WeakSet[aiohttp.ClientResponse] = weakref.WeakSet()

    async def close(self) -> None:
        """Make every request in flight, and every later one, raise `EngineUnavailable`."""
        self.closed.set()
        for response in self._responses:  # Closing the session does not wake their readers.
            if not response.content.is_eof():
                response.content.set_exception(aiohttp.ClientConnectionError())
        await self._session.close()

    async def probe(
        self, route: str, seconds: float, *, with_key: bool = True, body: bytes | None = None
    ) -> ProbeResponse | None:
        """Send a request that does not count as work. Return None if it gets no answer in time."""
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.request(
                "GET" if body is None else "POST",
                route,
                data=body,
                headers=self._authorization if with_key else None,
                timeout=aiohttp.ClientTimeout(total=seconds),
                allow_redirects=False,
            ) as response:
                return ProbeResponse(response.status, await response.read())
        return None

    def send(self, request: AnyRequest, translated: TranslatedRequest) -> _ReplyContext:
        return send_translated(self.post_payload, request, translated)

    @contextlib.asynccontextmanager
    async def post_payload(self, route: str, payload: Payload) -> AsyncIterator[Reply]:
        """Send a payload in the engine's own format, and yield the unparsed response.

        A stream is yielded only once its first event has arrived. So if entering the context
        raises `EngineUnavailable`, the caller has been sent nothing, and a retry is safe.
        """
        for repairs_left in range(_MAX_REPAIRS, -1, -1):
            # Leaving early closes the connection, which tells the engine to abort the request.
            async with await self._post(route, payload) as response:
                if response.content_type == SSE_MEDIA_TYPE and response.ok:
                    events = self._read_events(response)
                    first = await anext(events)
                    if not (refusal := _read_refusal(first)):
                        yield Reply(_prepend(first, events))
                        return
                    status, content = refusal
                else:
                    status, content = response.status, await self._read(response)
            if not (repairs_left and status in (400, 500) and isinstance(payload, bytes)):
                break
            body = from_json(payload)
            if not (
                repaired := await self.translator.repair_request(body, content, self._post_json)
            ):
                break
            payload = to_json(repaired)
        if status in (400, 500, 501) and (error := self.translator.client_error(content)):
            raise _name_prompt_field(error, route)
        yield _to_reply(status, content)

    @contextlib.contextmanager
    def _waiting_for_engine(self) -> Iterator[None]:
        self.num_waiting += 1
        self.has_work.set()
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            raise EngineUnavailable from error
        finally:
            self.num_waiting -= 1

    async def _post(self, route: str, payload: Payload) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise EngineUnavailable

        async def post() -> aiohttp.ClientResponse:
            data = aiohttp.BytesPayload(payload) if isinstance(payload, bytes) else payload
            return await self._session.post(
                route, data=data, headers=self._authorization, allow_redirects=False
            )

        with self._waiting_for_engine():
            try:
                response = await post()
            except (aiohttp.ServerDisconnectedError, OSError):
                may_be_stale = self.translator.closes_after_stream and not self._session.closed
                if not (may_be_stale and isinstance(payload, bytes)):
                    raise
                response = await post()
        self._responses.add(response)
        return response

    async def _post_json(self, route: str, body: Json) -> Json:
        return parse_json_object(await self._read(await self._post(route, to_json(body)))) or {}

    async def _read(self, response: aiohttp.ClientResponse) -> bytes:
        try:
            with self._waiting_for_engine():
                content = await response.read()
        except BaseException:
            response.close()
            raise
        if response.ok:
            self.num_progress_events += 1
        return content

    async def _read_events(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Yield events unparsed, but never half of one, so that an error event can follow."""
        parser, last = SSEParser(), b""
        while True:
            with self._waiting_for_engine():
                chunk = await response.content.readany()
            if not chunk:
                break
            # A comment only keeps the connection open, and is no sign of progress.
            if b"data:" in (events := parser.take_complete_events(chunk)):
                self.num_progress_events += 1
                last = events
                yield events
        if parser.pending.strip() == DONE_EVENT.strip() or self.translator.ends_stream(last):
            yield DONE_EVENT
        elif not (last.endswith(DONE_EVENT) or b'data: {"error"' in last[-_MAX_ERROR_EVENT_BYTES:]):
            raise EngineUnavailable


def send_translated(
    post_payload: _PostPayload, request: AnyRequest, translated: TranslatedRequest
) -> _ReplyContext:
    """Send a translated request to one replica, and give the reply that `request` expects."""
    route, body = translated.route or request.route, to_json(translated.body)
    payload = body if translated.audio is None else encode_recording(body, translated.audio)
    if translated.read_stream or translated.rewrite or translated.emulate_stream:
        return _send_and_rewrite(partial(post_payload, route), payload, request, translated)
    return post_payload(route, payload)


@contextlib.asynccontextmanager
async def _send_and_rewrite(
    post: Callable[[Payload], _ReplyContext],
    payload: Payload,
    request: AnyRequest,
    translated: TranslatedRequest,
) -> AsyncIterator[Reply]:
    async with contextlib.AsyncExitStack() as connection:

        async def resend(other_body: Json, delay_seconds: float) -> AsyncIterator[bytes]:
            await connection.aclose()
            await asyncio.sleep(delay_seconds)
            other = await connection.enter_async_context(post(to_json(other_body)))
            if isinstance(other.body, bytes):
                read_body(other)  # This raises the engine's error.
                raise ApiError("The engine did not stream its response.", status=502)
            return other.body

        reply = await connection.enter_async_context(post(payload))
        if translated.read_stream and not isinstance(reply.body, bytes):
            reply = Reply(await translated.read_stream(reply.body, resend))
        yield rewrite_reply(reply, request, translated)


async def receive_payload(route: str, chunks: AsyncIterable[bytes]) -> Payload:
    """Read the whole of what another `EngineClient` has sent. Audio is kept on disk."""
    if route == SpeechRequest.route:
        with report_full_disk():
            return encode_recording(*await decode_recording(chunks))
    return b"".join([chunk async for chunk in chunks])


async def _prepend(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for events in rest:
        yield events


def _read_refusal(events: bytes) -> tuple[int, bytes] | None:
    """Return the status and body of an error that an engine sent as its stream's first event."""
    if not events.startswith(b'data: {"error"'):
        return None
    content = parse_events(events)[0]
    error = (parse_json_object(content) or {}).get("error")
    code = error.get("code") if isinstance(error, dict) else None
    # An error from Berth's own processes has no status here, and goes on in the stream.
    return (code, content) if type(code) is int and 400 <= code < 600 else None


def _name_prompt_field(error: ApiError, route: str) -> ApiError:
    """An engine's words for a prompt that is too long may be the same on every route."""
    if isinstance(error, ContextLengthError) and route in _PROMPT_FIELDS:
        return ContextLengthError(_PROMPT_FIELDS[route], error.prompt_tokens, error.context_tokens)
    return error


def _to_reply(status: int, content: bytes) -> Reply:
    """Wrap a whole response. An error is put in OpenAI's format, which older engines do not use."""
    if status < 300:
        return Reply(content)
    error = parse_json_object(content) or {}
    if status < 400 or status == 401:  # A redirect or the engine's key is not the caller's concern.
        status = 502
    elif isinstance(error.get("error"), dict):
        return Reply(content, status)
    message = error.get("message") or error.get("detail") or content[:500].decode(errors="replace")
    return Reply(ApiError(f"The engine says: {message}", status=status).to_json(), status)
