"""The messages and the stream events of Anthropic's Messages API."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from berth.gateway.frontends.anthropic.signatures import read_omitted_thinking
from berth.gateway.frontends.anthropic.tool_input import ToolInput
from berth.gateway.frontends.anthropic.writer import MessageWriter
from berth.protocol.errors import ApiError
from berth.protocol.events import Finish, ReasoningDelta, TextDelta, ToolCallDelta, Usage
from tests.support.scripted_gateway import (
    chat_chunk,
    make_gateway,
    make_model,
    make_replica,
    stream_reply,
)


def parse_events(stream):
    events = []
    for frame in stream.decode().removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def accumulate(events):
    """Build the message as a strict client would, checking the order of the events."""
    start, *middle, delta, stop = (event for event in events if event["type"] != "ping")
    assert (delta["type"], stop["type"]) == ("message_delta", "message_stop")
    message, block = start["message"], None
    assert (message["content"], message["stop_reason"]) == ([], None)
    for event in middle:
        assert event["index"] == len(message["content"])
        assert (block is None) == (event["type"] == "content_block_start")
        if block is None:
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            ((field, piece),) = (item for item in event["delta"].items() if item[0] != "type")
            block[field] = block.get(field, "") + piece
        else:
            if block["type"] == "tool_use":
                block["input"] = json.loads(block.pop("partial_json"))
            message["content"].append(block)
            block = None
    return message | delta["delta"] | {"usage": delta["usage"]}


def write(*events, omits_thinking=False):
    writer = MessageWriter("m", 9, omits_thinking=omits_thinking)
    stream = writer.start() + b"".join(map(writer.add, events)) + writer.finish()
    assert accumulate(parse_events(stream)) == writer.build_body()
    return writer.build_body()


def call(index, arguments, name=None):
    return ToolCallDelta(0, index, arguments, name and f"id{index}", name)


def tool_use(index, name, arguments):
    return {"type": "tool_use", "id": f"id{index}", "name": name, "input": arguments}


def test_reasoning_text_and_calls_become_blocks_in_order():
    message = write(
        *(ReasoningDelta(0, "Let me"), ReasoningDelta(0, " see.")),
        *(TextDelta(0, " "), TextDelta(0, "Sure.")),
        *(call(0, '{"a"', "f"), call(0, ": 1}"), TextDelta(0, "\n"), call(1, "", "g")),
        *(TextDelta(0, "\n"), Finish(0, "tool_calls"), Usage(100, 8, 64)),
    )
    thinking, *rest = message["content"]
    assert thinking["thinking"] == "Let me see." and thinking["signature"]
    text = {"type": "text", "text": " Sure."}
    assert rest == [text, tool_use(0, "f", {"a": 1}), tool_use(1, "g", {})]
    assert message["stop_reason"] == "tool_use"
    assert message["usage"] == {
        **{"input_tokens": 36, "cache_read_input_tokens": 64},
        **{"cache_creation_input_tokens": 0, "output_tokens": 8},
    }


def test_interleaved_calls_are_written_one_after_the_other():
    events = [call(0, '{"a":', "f"), call(1, '{"b":', "g"), call(0, "1}"), call(1, "2}")]
    assert write(*events)["content"] == [tool_use(0, "f", {"a": 1}), tool_use(1, "g", {"b": 2})]


def test_a_call_gets_a_new_id_if_anthropic_would_refuse_the_engines():
    (block,) = write(ToolCallDelta(0, 0, "{}", "functions.f:0", "f"))["content"]
    assert block["id"].startswith("toolu_")


def test_an_answer_of_only_whitespace_is_kept():
    assert write(TextDelta(0, "\n"))["content"] == [{"type": "text", "text": "\n"}]


def test_omitted_thinking_travels_in_the_signature():
    (block,) = write(ReasoningDelta(0, "Café?"), omits_thinking=True)["content"]
    assert (block["thinking"], read_omitted_thinking(block["signature"])) == ("", "Café?")
    assert read_omitted_thinking(block["signature"][:-3]) == ""


@pytest.mark.parametrize(
    ("events", "reason", "sequence"),
    [
        ([Finish(0, "stop")], "end_turn", None),
        ([Finish(0, "stop", "END")], "stop_sequence", "END"),
        ([Finish(0, "length"), Usage(5, 9)], "max_tokens", None),
        ([Finish(0, "length"), Usage(510, 2)], "model_context_window_exceeded", None),
        ([call(0, "{}", "f"), Finish(0, "stop")], "tool_use", None),
        ([call(0, "{", "f"), Finish(0, "length"), Usage(5, 9)], "max_tokens", None),
    ],
)
def test_the_stop_reason_says_what_ended_the_message(events, reason, sequence):
    message = write(*events)
    assert (message["stop_reason"], message["stop_sequence"]) == (reason, sequence)


@pytest.mark.parametrize(
    ("arguments", "reason", "expected"),
    [
        ('{"force": true, "command": "rm -r /tmp/', "length", {"force": True}),
        ('{"count": 12', "length", {}),
        ('{"a": 1,} and more', "stop", {"a": 1, "INVALID_JSON": "and more"}),
        ('{"a": 1, "b": oops, "c": 3}', "stop", {"a": 1, "INVALID_JSON": '"b": oops, "c": 3}'}),
        *(
            (text, "stop", {"INVALID_JSON": text})
            for text in ("[1, 2]", "[]", '"text"', '{"a": NaN}', '{"a": 1e999}', '{"a": 1]', "}")
        ),
    ],
)
def test_a_calls_input_is_an_object_with_no_partial_value(arguments, reason, expected):
    events = [call(0, "", "f"), *(call(0, char) for char in arguments), Finish(0, reason)]
    assert write(*events)["content"] == [tool_use(0, "f", expected)]


AWKWARD_TEXT = st.text('{}[]",:\\ é1', max_size=8)
VALUES = st.recursive(st.integers() | AWKWARD_TEXT, st.lists, max_leaves=4)


@given(st.dictionaries(AWKWARD_TEXT, VALUES, max_size=3), st.integers(1, 9), st.integers(0, 99))
def test_arguments_cut_anywhere_give_a_prefix_of_their_members(arguments, size, limit):
    whole, tool_input = json.dumps(arguments), ToolInput()
    text = whole[:limit]
    sent = "".join(tool_input.add(text[i : i + size]) for i in range(0, len(text), size))
    value = json.loads(sent + tool_input.close(is_cut_off=text != whole))
    assert list(value.items()) == list(arguments.items())[: len(value)]
    assert value == tool_input.value and (value == arguments or text != whole)


def test_a_silent_stream_starts_its_message_and_then_pings():
    writer = MessageWriter("m", 9, omits_thinking=False)
    events = parse_events(writer.keep_alive() + writer.keep_alive())
    assert [event["type"] for event in events] == ["message_start", "ping", "ping"]


def test_a_stream_starts_with_the_prompts_length_and_reports_a_failure_as_an_event():
    opening = chat_chunk(role="assistant") | {"usage": {"prompt_tokens": 5}}
    chunks = [opening, chat_chunk(content="Hi"), ApiError("The engine exited.", status=502)]
    client = TestClient(make_gateway(make_model(make_replica(stream_reply(*chunks)))).app)
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    start, *_, delta, error = parse_events(client.post("/v1/messages", json=body).content)
    assert (start["message"]["model"], start["message"]["usage"]["input_tokens"]) == ("m", 5)
    assert delta["delta"] == {"type": "text_delta", "text": "Hi"}
    assert error["error"] == {"type": "api_error", "message": "The engine exited."}
    assert 'berth_requests_total{model="m",status="502"} 1.0' in client.get("/metrics").text
