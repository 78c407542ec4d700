"""Requests for the Responses API, and a reader that checks the events of its streams."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from starlette.testclient import TestClient

from tests.support.scripted_gateway import json_reply, make_gateway, make_model, make_replica
from tests.support.tools import WEATHER

ROUTE = "/v1/responses"
WEATHER_TOOL = {"type": "function", **WEATHER["function"]}
PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.+/'},
}
USAGE = {"prompt_tokens": 5, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 3}}
_EVENT = TypeAdapter(ResponseStreamEvent)


def connect(*replies, config=None, **options):
    """Return a client of a scripted gateway, and the list of requests that reach the engine."""
    replica = make_replica(*replies)
    gateway = make_gateway(make_model(replica, **options), config=config)
    return TestClient(gateway.app), replica.client.requests


def chat_reply(content="Hello", finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return json_reply({"choices": [choice], "usage": USAGE})


def read_events(text):
    """Parse a stream, and check its framing, its numbering and each event's type."""
    *frames, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    events = []
    for number, frame in enumerate(frames):
        name, data = frame.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", number)
        if event["type"] != "response.failed":  # The package lists only some of the error codes.
            _EVENT.validate_python(event)
    return events


def read_response(reply):
    assert reply.status_code == 200, reply.text
    Response.model_validate(reply.json())
    return reply.json()
