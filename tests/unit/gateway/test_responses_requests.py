"""What reaches an engine for a request to `/v1/responses`, and what is refused or reported."""

import json

import pytest

from berth.config.settings import ServerConfig
from tests.support.responses import (
    PATCH_TOOL,
    ROUTE,
    WEATHER_TOOL,
    chat_reply,
    connect,
    read_response,
)
from tests.support.scripted_gateway import json_reply
from tests.support.tools import WEATHER

IMAGE = "data:image/png;base64,AAAA"
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customers.",
    "tools": [{"type": "function", "name": name, "description": name} for name in ("get", "put")],
}


def send(**body):
    """Return the chat request that the engine gets, and the names in `Berth-Ignored`."""
    client, requests = connect(chat_reply())
    reply = client.post(ROUTE, json={"input": "Hi", **body})
    assert reply.status_code == 200, reply.text
    return requests[0], set(filter(None, reply.headers.get("Berth-Ignored", "").split(", ")))


def convert(*items, **body):
    return [message.model_dump() for message in send(input=items, **body)[0].messages]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def list_names(chat):
    return [tool["function"]["name"] for tool in chat.tools]


def test_instructions_and_every_form_of_message_become_chat_messages():
    texts = [{"type": "input_text", "text": text} for text in "ab"]
    refusal = {"type": "refusal", "refusal": "No."}
    image = {"type": "input_image", "image_url": IMAGE, "file_id": None}
    assert convert(
        {"type": "message", "role": "developer", "content": texts, "id": "msg_1"},
        {"role": "user", "content": "Hi", "type": None},
        {"role": "assistant", "content": [refusal], "phase": "final_answer"},
        user(image),
        instructions="Be brief.",
    ) == [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": "a\nb"},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
    ]


def test_a_turns_reasoning_text_and_calls_share_one_message():
    thought, parts = (
        [{"type": "reasoning_text", "text": "Hm."}],
        [{"type": "input_text", "text": "2"}],
    )
    _, answer, first, second = convert(
        {"role": "user", "content": "Go"},
        {"type": "reasoning", "summary": [], "content": thought},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "a", "name": "get", "namespace": "crm"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "é\n"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": parts},
    )
    assert (answer["reasoning_content"], answer["content"]) == ("Hm.", "On it.")
    assert [call["function"] for call in answer["tool_calls"]] == [
        {"name": "crm__get", "arguments": "{}"},
        {"name": "apply_patch", "arguments": '{"input": "é\\n"}'},
    ]
    assert first == {"role": "tool", "tool_call_id": "a", "name": "crm__get", "content": "1"}
    assert (second["tool_call_id"], second["content"]) == ("b", "2")


@pytest.mark.parametrize(
    ("arguments", "sent"), [("", {}), ('{"a": "b', {"invalid_arguments": '{"a": "b'})]
)
def test_an_earlier_calls_arguments_are_always_an_object(arguments, sent):
    (message,) = convert(
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": arguments}
    )
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == sent


def test_reasoning_comes_back_from_its_encrypted_content_alone():
    client, requests = connect(chat_reply(reasoning_content="Hm, é."), chat_reply())
    body = {"input": "Hi", "store": False, "include": ["reasoning.encrypted_content"]}
    reasoning, message = read_response(client.post(ROUTE, json=body))["output"]
    reply = client.post(ROUTE, json={"input": [reasoning | {"content": None}, message, user()]})
    assert requests[1].messages[0].reasoning_content == "Hm, é."
    assert "Berth-Ignored" not in reply.headers


@pytest.mark.parametrize(("status", "continues"), [("completed", False), ("incomplete", True)])
def test_only_an_unfinished_answer_is_continued(status, continues):
    chat, _ = send(input=[{"role": "assistant", "content": "Once", "status": status}])
    assert chat.continue_final_message is continues


def test_settings_and_a_chat_requests_sampling_fields_reach_the_engine():
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    chat, ignored = send(
        max_output_tokens=7,
        num_beams=3,
        top_k=5,
        repeat_penalty=1.5,
        stop="END",
        reasoning={"effort": "low", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "a", "schema": schema, "strict": True}},
        client_metadata={"turn": "1"},
        background=False,
    )
    assert (chat.token_limit, chat.num_beams, chat.top_k, chat.stop) == (7, 3, 5, ["END"])
    assert (chat.repetition_penalty, chat.reasoning_effort) == (1.5, "low")
    assert chat.response_format["json_schema"]["schema"] == schema
    assert not ignored


def test_every_tool_that_the_client_runs_becomes_a_function():
    added = {"type": "additional_tools", "role": "developer", "tools": [CRM]}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    chat, _ = send(
        input=[added, user()], tools=[WEATHER_TOOL | {"strict": False}, PATCH_TOOL, search]
    )
    assert list_names(chat) == ["weather", "apply_patch", "tool_search", "crm__get", "crm__put"]
    weather, patch, _, get, put = chat.tools
    assert [tool["function"]["description"] for tool in (get, put)] == ["Customers.\n\nget", "put"]
    assert weather == WEATHER
    argument = patch["function"]["parameters"]["properties"]["input"]
    assert argument["description"].endswith(PATCH_TOOL["format"]["definition"])


def test_the_tools_that_a_search_found_can_be_called():
    call = {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "crm"}}
    chat, _ = send(input=[call, {"type": "tool_search_output", "call_id": "a", "tools": [CRM]}])
    assert list_names(chat) == ["crm__get", "crm__put"]
    assert "crm__get, crm__put" in chat.messages[1].content


@pytest.mark.parametrize(
    ("choice", "callable_names", "is_required"),
    [
        ("none", [], False),
        ("required", ["weather", "apply_patch", "crm__get", "crm__put"], True),
        ({"type": "function", "name": "weather"}, ["weather"], True),
        ({"type": "function", "name": "put"}, ["crm__put"], True),
        ({"type": "custom", "name": "apply_patch"}, ["apply_patch"], True),
        ({"type": "allowed_tools", "tools": [{"type": "web_search"}]}, [], False),
        (
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "namespace", "name": "crm"}],
            },
            ["crm__get", "crm__put"],
            True,
        ),
    ],
)
def test_tool_choice_limits_the_calls(choice, callable_names, is_required):
    chat, _ = send(tools=[WEATHER_TOOL, PATCH_TOOL, CRM], tool_choice=choice)
    assert [tool["function"]["name"] for tool in chat.callable_tools] == callable_names
    assert chat.requires_tool_call is is_required


def test_whatever_has_no_effect_is_reported():
    chat, ignored = send(
        input=[
            {"type": "web_search_call", "action": {"query": "a"}},
            {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"},
            user({"type": "input_text", "text": "Hi", "new": 1}),
        ],
        tools=[{"type": "web_search", "filters": {}}, WEATHER_TOOL | {"new": 1}],
        text={"verbosity": "low"},
        reasoning={"summary": "detailed"},
        truncation="auto",
        n=2,
        novelty=1,
    )
    assert ignored == {
        *("input[].web_search_call", "input[].encrypted_content", "input[].content[].new"),
        *("tools[].web_search", "tools[].new", "text.verbosity", "reasoning.summary"),
        *("truncation", "n", "novelty"),
    }
    assert (len(chat.messages), list_names(chat), chat.n) == (1, ["weather"], 1)


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"input": []}, "input: is required"),
        ({"input": 3}, "input: "),
        ({"input": ["Hi"]}, "input[0]: "),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role: "),
        ({"input": [{"type": "mesage", "content": "Hi"}]}, "input[0]: has a type"),
        ({"input": [{"type": ["message"]}]}, "input[0].type: "),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id: "),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}, "input[0]: was"),
        ({"input": [user({"type": "input_file", "file_id": "f"})]}, "input[0].content[0]: input_"),
        ({"input": [user({"type": "input_image", "file_id": "f"})]}, "input[0].content[0]: should"),
        ({"input": [user({"type": "input_image", "image_url": "a.png"})]}, "input[0].content[0]: "),
        ({"background": True}, "background: "),
        ({"conversation": "conv_1"}, "conversation: "),
        ({"prompt": {"id": "pmpt_1"}}, "prompt: "),
        ({"tools": [WEATHER]}, "tools[0].name: "),
        ({"tools": [CRM, {"type": "function", "name": "crm__get"}]}, "tools: has two"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format: "),
        ({"text": {"format": {"type": "json_schema", "schema": {"$ref": "a"}}}}, "text.format: "),
        ({"reasoning": {"effort": "Very high"}}, "reasoning.effort: "),
        ({"max_output_tokens": -5}, "max_output_tokens: "),
        ({"top_k": "many"}, "top_k: "),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_field(body, start):
    reply = connect()[0].post(ROUTE, json={"input": "Hi", **body})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith(start)


def test_input_is_limited_as_messages_and_not_as_prompts():
    client, _ = connect(chat_reply(), config=ServerConfig(max_prompts=1, max_messages=2))
    assert client.post("/responses", json={"input": [user()] * 2}).status_code == 200
    error = client.post(ROUTE, json={"input": [user()] * 3}).json()["error"]
    assert (error["param"], error["code"]) == ("input", "limit_exceeded")


def test_input_tokens_counts_the_rendered_conversation():
    client, requests = connect(json_reply({"tokens": [1, 2], "count": 2}))
    reply = client.post(f"{ROUTE}/input_tokens", json={"input": "Hi", "tools": [WEATHER_TOOL]})
    assert reply.json() == {"object": "response.input_tokens", "input_tokens": 2}
    assert requests[0].chat.tools == [WEATHER]


def test_a_compacted_conversation_has_the_users_messages_and_the_summary():
    client, requests = connect(chat_reply("We chose Oslo."), chat_reply(), chat_reply(" "))
    items = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "Oslo."}]
    body = {"model": "m", "input": items}
    output = client.post(f"{ROUTE}/compact", json=body).json()["output"]
    assert [item["type"] for item in output] == ["message", "compaction"]
    client.post(ROUTE, json={"input": output})
    question, summary = (message.content for message in requests[1].messages)
    assert question == "Where?"
    assert summary.endswith("We chose Oslo.")
    assert client.post(f"{ROUTE}/compact", json=body).json()["error"]["code"] == "empty_summary"
