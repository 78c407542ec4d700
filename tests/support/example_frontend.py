"""A small API that shares no convention with OpenAI's. It is the docs' example of adding an API.

`POST /example/ask` takes `{"question": ...}` and a key in `X-Api-Key`. It streams one JSON object
on each line, and reports an error as `{"problem": ..., "status": ...}`.
"""

import contextlib
from collections.abc import AsyncIterator

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import Request

from berth.gateway.frontends.base import GatewayFrontend
from berth.http.frontend import ApiRoute, ReplyContext
from berth.protocol.errors import ApiError
from berth.protocol.events import Finish, GenerationEvent, TextDelta, Usage, decode_reply
from berth.protocol.parsing import validate_request
from berth.protocol.reply import Reply
from berth.protocol.requests import ChatRequest


class Question(BaseModel):
    """A question for a model."""

    question: str
    model: str | None = None


class Problem(BaseModel):
    """An error in this API's shape."""

    problem: str
    status: int


class ExampleFrontend(GatewayFrontend):
    """Answers a question as newline-delimited JSON."""

    path_prefix = "/example/"
    key_header = "X-Api-Key"
    error_type = Problem
    stream_media_type = "application/x-ndjson"

    def format_error(self, error: ApiError) -> bytes:
        return to_json(Problem(problem=str(error), status=error.status))

    def frame_event(self, data: bytes) -> bytes:
        return data + b"\n"

    @ApiRoute("POST", "/example/ask", request=Question, response=None, streams=True)
    async def ask(self, request: Request) -> ReplyContext:
        """Answer a question."""
        body = await self.bodies.parse(Question, request)
        fields = {
            "model": body.model,
            "messages": [{"role": "user", "content": body.question}],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return self._answer(validate_request(ChatRequest, fields))

    @contextlib.asynccontextmanager
    async def _answer(self, request: ChatRequest) -> AsyncIterator[Reply]:
        async with self.router.generate(request) as reply:
            yield Reply(self._write_lines(decode_reply(reply)))

    async def _write_lines(
        self, chunks: AsyncIterator[list[GenerationEvent]]
    ) -> AsyncIterator[bytes]:
        async for events in chunks:
            for event in events:
                match event:
                    case TextDelta():
                        yield self.frame_event(to_json({"text": event.text}))
                    case Finish():
                        yield self.frame_event(to_json({"done": event.reason}))
                    case Usage():
                        yield self.frame_event(to_json({"tokens": event.completion_tokens}))
