"""Validation and normalization of requests, and how a model's defaults apply to them."""

import pytest

from berth.protocol.errors import ApiError
from berth.protocol.parsing import validate_request
from berth.protocol.requests import ChatRequest
from berth.protocol.speech import SpeechRequest

IMAGE_URL = "data:image/png;base64,AA=="


def chat(content="Hi", **fields):
    fields = {"messages": [{"role": "user", "content": content}], **fields}
    return validate_request(ChatRequest, fields)


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert chat(parts).messages[0].content == "a\nb"


@pytest.mark.parametrize("image", [IMAGE_URL, {"url": IMAGE_URL, "path": "a.png"}])
def test_an_image_part_keeps_only_its_data_url(image):
    parts = [{"type": "image_url", "image_url": image, "video_url": "a.mp4"}]
    expected = [{"type": "image_url", "image_url": {"url": IMAGE_URL}}]
    assert chat(parts).messages[0].content == expected


def test_a_tool_keeps_its_key_order_and_loses_its_nulls():
    function = {"strict": True, "parameters": {}, "description": None, "name": "f"}
    (kept,) = chat(tools=[{"function": function, "type": "function"}]).model_dump()["tools"]
    assert list(kept["function"]) == ["strict", "parameters", "name"]


def test_a_tools_name_may_have_any_unicode_letters_and_digits():
    assert chat(tools=[tool(name="área_m²")]).tools[0]["function"]["name"] == "área_m²"


def test_llamacpps_spelling_of_a_schema_becomes_openais():
    request = chat(response_format={"type": "json_object", "schema": {"const": 1}})
    expected = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"const": 1}}}
    assert request.response_format == expected


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("auto", ["f", "g"]), ("none", []), ({"function": {"name": "g"}}, ["g"])],
)
def test_tool_choice_selects_the_callable_tools(tool_choice, names):
    request = chat(tools=[tool(), tool(name="g")], tool_choice=tool_choice)
    assert [each["function"]["name"] for each in request.callable_tools] == names


@pytest.mark.parametrize(
    ("fields", "param", "path"),
    [
        ({"content": [{"type": "a" * 999}]}, "messages[0].content", "messages[0].content[0]"),
        ({"content": [{"type": "text", "text": 1}]}, "messages[0].content", "messages[0].content"),
        (
            {"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
            "messages[0].content",
            "messages[0].content[0].image_url",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0]", "messages[0]"),
        ({"tools": [tool(), tool(name='a"b')]}, "tools", "tools[1].function.name"),
        ({"tools": [tool(name="f\n")]}, "tools", "tools[0].function.name"),
        (
            {"tools": [tool(parameters={"type": "array"}, strict=True)]},
            "tools",
            "tools[0].function.parameters",
        ),
        (
            {"tools": [tool(parameters={"$ref": "a.json"}, strict=True)]},
            "tools",
            "tools[0].function.parameters",
        ),
        ({"tools": [tool(name=f"f{n}") for n in range(513)]}, "tools", "tools"),
        ({"guided_choice": ["a"] * (2**14 + 1)}, "guided_choice", "guided_choice"),
        ({"tool_choice": "always"}, "tool_choice", "tool_choice"),
        ({"tool_choice": {"function": {}}}, "tool_choice", "tool_choice.function.name"),
        ({"response_format": {"type": "yaml"}}, "response_format", "response_format"),
        ({"stream_options": {"include_usage": 1}}, *["stream_options.include_usage"] * 2),
    ],
)
def test_an_error_has_openais_param_and_a_short_message_with_the_path(fields, param, path):
    with pytest.raises(ApiError) as raised:
        chat(**fields)
    assert (raised.value.status, raised.value.param) == (400, param)
    assert str(raised.value).startswith(path) and len(str(raised.value)) < 300


def test_the_error_for_a_functions_name_lists_what_is_allowed():
    with pytest.raises(ApiError, match="1 to 128 letters, digits, inner spaces"):
        chat(tools=[tool(name="f(x)")])


def test_unknown_fields_are_set_aside_and_never_dumped():
    request = chat(lora_path="/etc/passwd", client_names=1, stream_options={"a": 1})
    assert request.list_ignored_fields() == ["lora_path", "client_names", "stream_options.a"]
    assert b"passwd" not in request.model_dump_json().encode()


@pytest.mark.parametrize(
    ("fields", "width"),
    [
        ({}, 4),
        ({"temperature": 0}, 4),
        ({"temperature": 0.5}, 1),
        ({"beam_size": 2}, 2),
        ({"beam_size": 2, "temperature": 0.5}, 2),
    ],
)
def test_a_temperature_overrides_only_a_default_beam_width(fields, width):
    defaults = {"num_beams": 4}
    assert (chat(**fields).with_defaults("m", defaults).requested_beam_width or 1) == width
    assert SpeechRequest(**fields).with_defaults("m", defaults).beam_width == width


def test_defaults_fill_only_what_the_request_leaves_unset():
    request = chat(top_p=0.5, max_completion_tokens=3, chat_template_kwargs={"a": 1})
    defaults = {"top_p": 1, "top_k": 7, "max_tokens": 9, "chat_template_kwargs": {"a": 0, "b": 0}}
    resolved = request.with_defaults("m", defaults)
    assert (resolved.top_p, resolved.top_k, resolved.max_tokens) == (0.5, 7, None)
    assert resolved.chat_template_kwargs == {"a": 1, "b": 0}
