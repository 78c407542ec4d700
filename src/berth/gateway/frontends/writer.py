"""Writes an engine's reply in the format of an API other than OpenAI's chat completions."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

from pydantic_core import to_json

from berth.http.frontend import ReplyContext
from berth.protocol.errors import ApiError
from berth.protocol.events import GenerationEvent, decode_reply
from berth.protocol.reply import Reply
from berth.utils.validation import Json

KEEP_ALIVE_SECONDS = 10


class ResponseWriter(ABC):
    """Builds one response from the events of one generation.

    Each method but `build_body` returns framed events for a stream, or no bytes. The same methods
    are called in the same order for a response that is not streamed, and their bytes are dropped,
    so a stream and a whole body cannot disagree.
    """

    def start(self) -> bytes:
        """Begin the response, once the engine has accepted the request."""
        return b""

    @abstractmethod
    def add(self, event: GenerationEvent) -> bytes:
        """Take the next event. The generation's `Usage` comes after its `Finish`."""

    @abstractmethod
    def finish(self) -> bytes:
        """End a response whose generation succeeded."""

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """End a stream whose generation failed."""

    @abstractmethod
    def build_body(self) -> Json | list[Json]:
        """Return the whole response, after `finish`."""

    def keep_alive(self) -> bytes:
        """Show that a silent stream is still alive. Agents time out during a long prefill."""
        return b""


@contextlib.asynccontextmanager
async def write_reply(
    context: ReplyContext, writer: ResponseWriter, client_names: Mapping[str, str]
) -> AsyncIterator[Reply]:
    """Run a generation, and pass its events to `writer`. Errors name fields by `client_names`."""
    try:
        async with context as reply:
            chunks = decode_reply(reply)
            if isinstance(reply.body, bytes):
                writer.start()
                async for events in chunks:
                    for event in events:
                        writer.add(event)
                writer.finish()
                yield reply._replace(body=to_json(writer.build_body()))
                return
            failures: list[ApiError] = []
            async with contextlib.aclosing(_write_stream(chunks, writer, failures)) as stream:
                yield reply._replace(body=stream)
            if failures:  # The client has been told. Leaving by the error has it counted as one.
                raise _ReportedError(str(failures[0]), status=failures[0].status)
    except _ReportedError:
        pass
    except ApiError as error:
        error.rename_field(client_names)
        raise


class _ReportedError(ApiError):
    """An error that a stream has already sent to the client."""


async def _write_stream(
    chunks: AsyncIterator[list[GenerationEvent]], writer: ResponseWriter, failures: list[ApiError]
) -> AsyncGenerator[bytes, None]:
    if data := writer.start():
        yield data
    try:
        while True:
            # The wait is a task of its own, because a timeout would cancel the engine's stream.
            waiting = asyncio.ensure_future(anext(chunks, None))
            try:
                while not (await asyncio.wait([waiting], timeout=KEEP_ALIVE_SECONDS))[0]:
                    if data := writer.keep_alive():
                        yield data
            finally:
                waiting.cancel()
            if (events := waiting.result()) is None:
                break
            if data := b"".join(map(writer.add, events)):
                yield data
        yield writer.finish()
    except ApiError as error:
        failures.append(error)
        yield writer.fail(error)
