"""Translating requests for each engine, and rewriting its responses."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from berth.engines.registry import ADAPTERS
from berth.protocol.errors import ApiError
from berth.protocol.requests import ChatRequest, CompletionRequest
from tests.support.adapters import make_install, make_plan, make_served
from tests.support.tools import TEMPLATES, WEATHER

QUESTION = [{"role": "user", "content": "Is it raining?"}]
CALL_TEXT = '{"name": "weather", "arguments": {"city": "Oslo"}}'
EXTERNAL_ENGINES = ["vllm", "llamacpp"]


def translate(engine, **fields):
    return ADAPTERS[engine].translator().translate(CompletionRequest(prompt=["a", "b"], **fields))


@pytest.fixture
def translate_chat(llama):
    def translate(engine, template, engine_args="", splits_reasoning=False, **fields):
        served = make_served(llama, TEMPLATES[template], splits_reasoning=splits_reasoning)
        if "--chat-template" in engine_args:  # Berth cannot read a template that a flag only names.
            served = replace(served, template=None)
        plan = make_plan(make_install(engine), engine_args=engine_args)
        request = ChatRequest.model_validate({"messages": QUESTION, **fields})
        return ADAPTERS[engine].model_translator(served, plan).translate(request)

    return translate


def test_the_builtin_engine_gets_the_request_unchanged():
    translated = translate("builtin", num_beams=3, stop=["x"])
    assert translated.body == {"prompt": ["a", "b"], "num_beams": 3, "stop": ["x"]}
    assert translated.rewrite is None


def test_vllm_gets_the_beam_width_as_n_and_only_the_best_beams_return():
    translated = translate(
        "vllm", beam_size=3, n=2, temperature=0.7, length_penalty=0.5, stream=True
    )
    search = {"use_beam_search": True, "n": 3, "temperature": 0, "length_penalty": 0.5}
    assert translated.body == {"prompt": ["a", "b"], "max_tokens": 16, **search}
    assert translated.emulate_stream
    response = translated.rewrite(
        {"choices": [{"index": i, "text": "abcdef"[i]} for i in range(6)]}
    )
    assert [(c["index"], c["text"]) for c in response["choices"]] == list(enumerate("abde"))


@pytest.mark.parametrize(
    ("engine", "fields"),
    [
        ("vllm", {"stop": "x", "num_beams": 2}),
        ("vllm", {"logprobs": 0, "num_beams": 2}),
        ("vllm", {"repetition_penalty": 1.2, "num_beams": 2}),
        ("vllm", {"early_stopping": True, "num_beams": 2}),
        ("vllm", {"response_format": {"type": "json_object"}, "num_beams": 2}),
        ("llamacpp", {"beam_width": 2}),
        ("llamacpp", {"echo": True, "logprobs": 1}),
        ("llamacpp", {"prompt_logprobs": 0}),
        ("llamacpp", {"cache_salt": "s"}),
        ("llamacpp", {"min_tokens": 2}),
    ],
)
def test_a_field_that_the_engine_would_ignore_is_refused(engine, fields):
    with pytest.raises(ApiError) as error:
        translate(engine, **fields)
    assert (error.value.status, error.value.param) == (400, next(iter(fields)))


def test_llamacpp_gets_its_own_names_for_fields():
    fields = {"repetition_penalty": 1.1, "logit_bias": {"7": 2}, "top_k": -1, "min_tokens": 16}
    assert translate("llamacpp", **fields).body == {
        "prompt": ["a", "b"],
        "max_tokens": 16,
        "repeat_penalty": 1.1,
        "logit_bias": [[7, 2]],
        "top_k": 0,
        "ignore_eos": True,
    }


def test_llamacpp_keeps_api_keys_apart_by_turning_off_its_prompt_cache():
    request = CompletionRequest(prompt="a").with_api_key_salt(1)
    body = ADAPTERS["llamacpp"].translator().translate(request).body
    assert body["cache_prompt"] is False and "cache_salt" not in body


def test_llamacpp_logprobs_get_the_shape_of_a_completion_across_events():
    rewrite = translate("llamacpp", logprobs=0).rewrite
    token = {"token": "abc", "logprob": -1, "top_logprobs": [{"token": "abc", "logprob": -1}]}
    for offset in (0, 3):
        event = rewrite({"choices": [{"logprobs": {"content": [dict(token)]}}]})
        assert event["choices"][0]["logprobs"] == {
            "tokens": ["abc"],
            "token_logprobs": [-1],
            "top_logprobs": [{}],
            "text_offset": [offset],
        }


def test_llamacpps_500_for_a_bad_request_becomes_a_400():
    translator = ADAPTERS["llamacpp"].translator()
    assert translator.client_error(b'{"message": "Failed to parse tools: x"}').status == 400
    assert translator.client_error(b'{"message": "compute error"}') is None


def test_default_beams_are_unsupported_only_on_llamacpp():
    defaults = {"num_beams": 4}
    refusing = [n for n, a in ADAPTERS.items() if a.translator().unsupported_reason(defaults)]
    assert refusing == ["llamacpp"]


@pytest.mark.parametrize("engine", EXTERNAL_ENGINES)
def test_tools_go_into_the_prompt_if_the_template_ignores_them(translate_chat, engine):
    translated = translate_chat(engine, "none", tools=[WEATHER])
    assert "tools" not in translated.body and "weather" in json.dumps(translated.body["messages"])
    text = f"<tool_call>\n{CALL_TEXT}\n</tool_call>"
    response = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
    (choice,) = translated.rewrite(response)["choices"]
    assert choice["finish_reason"] == "tool_calls"
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) == {
        "city": "Oslo"
    }


@pytest.mark.parametrize("engine", EXTERNAL_ENGINES)
@pytest.mark.parametrize(("template", "flags"), [("hermes", ""), ("none", "--chat-template x")])
def test_tools_pass_through_if_a_template_reads_them(translate_chat, engine, template, flags):
    translated = translate_chat(engine, template, flags, tools=[WEATHER])
    assert translated.body["tools"] == [WEATHER] and translated.rewrite is None


def test_one_required_call_is_enforced_by_a_schema(translate_chat):
    choice = {"type": "function", "function": {"name": "weather"}}
    body = translate_chat("vllm", "hermes", tools=[WEATHER], tool_choice=choice).body
    (call,) = body["response_format"]["json_schema"]["schema"]["anyOf"]
    assert body["tool_choice"] == "none" and call["properties"]["name"] == {"const": "weather"}


def test_the_fallback_does_not_hide_tools_from_validation(translate_chat):
    with pytest.raises(ApiError) as error:
        translate_chat("vllm", "none", tools=[WEATHER], num_beams=2)
    assert error.value.param == "tools"


@pytest.mark.parametrize("engine", EXTERNAL_ENGINES)
def test_a_request_with_the_fallback_is_converted_once(translate_chat, engine):
    translator_class = ADAPTERS[engine].translator_class
    with mock.patch.object(
        translator_class,
        "build_engine_request",
        autospec=True,
        side_effect=translator_class.build_engine_request,
    ) as convert:
        translate_chat(engine, "none", tools=[WEATHER])
    assert convert.call_count == 1


def test_vllms_reasoning_field_is_renamed(translate_chat):
    rewrite = translate_chat("vllm", "hermes", splits_reasoning=True).rewrite
    event = rewrite({"choices": [{"delta": {"reasoning": "hm"}}]})
    assert event["choices"][0]["delta"] == {"reasoning_content": "hm"}


def test_the_builtin_engine_applies_the_tool_fallback_itself(translate_chat):
    translated = translate_chat("builtin", "none", tools=[WEATHER], tool_choice="required")
    assert translated.body["tools"] == [WEATHER] and translated.rewrite is None
