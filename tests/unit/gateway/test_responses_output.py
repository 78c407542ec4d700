"""The response and the stream that `/v1/responses` writes from an engine's reply."""

import asyncio
import json

import pytest

from berth.gateway.frontends import writer
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.reply import Reply
from tests.support.responses import (
    PATCH_TOOL,
    ROUTE,
    USAGE,
    WEATHER_TOOL,
    chat_reply,
    connect,
    read_events,
    read_response,
)
from tests.support.scripted_gateway import chat_chunk, stream_reply


def stream(*chunks, finish_reason="stop", **body):
    reply = stream_reply(*chunks, chat_chunk(finish_reason), {"choices": [], "usage": USAGE})
    return stream_from(reply, **body)


def stream_from(reply, **body):
    response = connect(reply)[0].post(ROUTE, json={"input": "Hi", "stream": True, **body})
    return read_events(response.text)


def call(arguments, name=None, index=0):
    start = {"id": f"call_{index}"} if name else {}
    return {"index": index, **start, "function": {"name": name, "arguments": arguments}}


def call_chunks(name, *pieces, index=0):
    calls = [call("", name, index), *(call(piece, index=index) for piece in pieces)]
    return [chat_chunk(tool_calls=[each]) for each in calls]


def list_types(events):
    return [event["type"].removeprefix("response.") for event in events]


def get_output(events):
    return events[-1]["response"]["output"]


def test_a_stream_has_each_items_events_in_order_and_ends_as_the_whole_body():
    pieces = [
        chat_chunk(reasoning_content="Hm."),
        chat_chunk(content="On"),
        chat_chunk(content="."),
    ]
    events = stream(*pieces, *call_chunks("weather", '{"city"', ': "Oslo"}'), tools=[WEATHER_TOOL])
    assert list_types(events) == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", *["output_text.delta"] * 2),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", *["function_call_arguments.delta"] * 2),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == get_output(events)
    assert all(e["item_id"] == done[e["output_index"]]["id"] for e in events if "item_id" in e)

    calls = [call('{"city": "Oslo"}', "weather")]
    client, _ = connect(chat_reply("On.", reasoning_content="Hm.", tool_calls=calls))
    whole = read_response(client.post(ROUTE, json={"input": "Hi", "tools": [WEATHER_TOOL]}))
    assert [item | {"id": ""} for item in whole["output"]] == [item | {"id": ""} for item in done]
    assert whole["usage"] == events[-1]["response"]["usage"]
    assert whole["usage"]["total_tokens"] == 7
    assert whole["usage"]["input_tokens_details"]["cached_tokens"] == 3


def test_a_response_repeats_the_settings_that_applied():
    client, _ = connect(chat_reply(), sampling={"temperature": 0.6, "top_p": 0.9})
    tools = [{"type": "function", "name": "now"}, {"type": "mcp", "authorization": "secret"}]
    response = read_response(client.post(ROUTE, json={"input": "Hi", "top_p": 0.5, "tools": tools}))
    assert (response["model"], response["temperature"], response["top_p"]) == ("m", 0.6, 0.5)
    assert response["tools"] == [tools[0] | dict.fromkeys(("description", "parameters", "strict"))]


def test_white_space_around_calls_is_no_message_and_text_does_not_split_a_call():
    blank, (start, first, second) = chat_chunk(content="\n"), call_chunks("a", "{", "}")
    output = get_output(stream(blank, start, first, blank, second, *call_chunks("b", index=1)))
    assert [(item["name"], item["arguments"]) for item in output] == [("a", "{}"), ("b", "{}")]
    output = get_output(stream(start, first, chat_chunk(content="Done."), second))
    assert (output[0]["arguments"], output[1]["content"][0]["text"]) == ("{}", "Done.")


@pytest.mark.parametrize("pieces", [[], [" "], ["\n", "a"]])
def test_an_answer_keeps_its_white_space_and_may_be_empty(pieces):
    (message,) = get_output(stream(*(chat_chunk(content=piece) for piece in pieces)))
    assert message["content"][0]["text"] == "".join(pieces)


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_custom_tools_input_is_decoded_as_it_arrives(ensure_ascii):
    patch = '*** Begin\n+print("é\\n😀")\t\\u12'
    arguments = json.dumps({"input": patch}, ensure_ascii=ensure_ascii)
    events = stream(*call_chunks("apply_patch", *arguments), tools=[PATCH_TOOL])
    assert [event["delta"] for event in events if "delta" in event] == list(patch)
    (item,) = get_output(events)
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", patch)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"why": "b", "input": "a"}', "a"),
        ("*** Begin", "*** Begin"),
        ('{"input": "a\\d+"}', "a\\d+"),
    ],
)
def test_a_custom_tools_input_is_found_in_arguments_of_another_form(arguments, text):
    (item,) = get_output(stream(*call_chunks("apply_patch", arguments), tools=[PATCH_TOOL]))
    assert item["input"] == text


def test_a_call_gets_back_its_namespace_and_its_type():
    namespace = {"type": "namespace", "name": "mcp__a", "description": "", "tools": [WEATHER_TOOL]}
    search = {"type": "tool_search", "execution": "client"}
    chunks = [*call_chunks("mcp__a__weather"), *call_chunks("tool_search", '{"q": 1}', index=1)]
    weather, found = get_output(stream(*chunks, tools=[namespace, search]))
    assert (weather["name"], weather["namespace"]) == ("weather", "mcp__a")
    assert (found["type"], found["arguments"]) == ("tool_search_call", {"q": 1})


def test_running_out_of_tokens_leaves_the_last_item_and_the_response_incomplete():
    events = stream(chat_chunk(content="So"), *call_chunks("a", '{"b'), finish_reason="length")
    response = events[-1]["response"]
    assert (events[-1]["type"], response["completed_at"]) == ("response.incomplete", None)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == ["completed", "incomplete"]


def test_logprobs_come_with_the_deltas_and_the_whole_text():
    top = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
    chunk = chat_chunk(content="é")
    chunk["choices"][0]["logprobs"] = {"content": [top | {"id": 7, "top_logprobs": [top]}]}
    events = stream(chunk, chunk, top_logprobs=1)
    entry = top | {"top_logprobs": [top]}
    assert [event["logprobs"] for event in events if "delta" in event] == [[entry]] * 2
    assert get_output(events)[0]["content"][0]["logprobs"] == [entry] * 2


def test_a_failed_stream_does_not_close_a_half_written_call():
    events = stream(*call_chunks("a", "{"), ApiError("The engine exited.", status=502))
    assert list_types(events)[-3:] == ["function_call_arguments.delta", "error", "failed"]
    error = {"code": "server_error", "message": "The engine exited."}
    assert events[-1]["response"]["error"] == error


def test_context_overflow_is_a_400_or_a_failed_stream_in_openais_words():
    overflow = Reply(ContextLengthError("messages", 600, 512).to_json(), 400)
    reply = connect(overflow)[0].post(ROUTE, json={"input": "Hi"})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "input")
    assert error["message"].startswith("Your input exceeds the context window of this model.")

    events = stream_from(overflow)
    assert list_types(events) == ["created", "in_progress", "error", "failed"]
    assert events[2]["error"] == error
    assert events[3]["response"]["error"]["code"] == error["code"] == "context_length_exceeded"


def test_another_refusal_of_a_stream_keeps_its_status():
    client, _ = connect(Reply(ApiError("No.", param="messages").to_json(), 400))
    reply = client.post(ROUTE, json={"input": "Hi", "stream": True})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "input")


def test_a_silent_stream_repeats_in_progress(monkeypatch):
    async def answer_late():
        for _ in range(20):
            await asyncio.sleep(0)
        async for data in stream_reply(chat_chunk("stop", content="Hi")).body:
            yield data

    monkeypatch.setattr(writer, "KEEP_ALIVE_SECONDS", 0)
    assert list_types(stream_from(Reply(answer_late())))[:3] == ["created", *["in_progress"] * 2]
