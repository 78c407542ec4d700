"""Other servers' spellings of a request's fields mean what Berth's own do."""

import pytest

from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError
from berth.protocol.parsing import validate_request
from berth.protocol.requests import ChatRequest, CompletionRequest, OpenEndedCompletionRequest
from berth.protocol.sampling_fields import UNLIMITED_TOKENS

USER = {"role": "user", "content": "Hello"}
ASSISTANT = {"role": "assistant", "content": "Well,"}
SCHEMA = {"type": "object"}
AS_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
FUNCTION = {"name": "f", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}


def chat(**fields):
    return validate_request(ChatRequest, {"messages": [USER]} | fields)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"rep_pen": 1.1, "repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"rep_pen": 1.1}),
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"num_predict": -2}, {"max_tokens": UNLIMITED_TOKENS}),
        ({"max_tokens": -1}, {"max_tokens": UNLIMITED_TOKENS}),
        ({"max_tokens": None, "max_new_tokens": 5}, {"max_tokens": 5}),
        ({"stop": ["", "a"]}, {"stop_sequences": "a"}),
        ({"continue_final_message": "content"}, {"continue_final_message": True}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, AS_SCHEMA),
        ({"messages": [USER | {"content": None}]}, {"messages": [USER | {"content": ""}]}),
        ({"think": False}, {"enable_thinking": False}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False}),
        ({"reasoning": {"effort": "low", "summary": None}}, {"reasoning_effort": "low"}),
        ({"json_schema": SCHEMA}, AS_SCHEMA),
        ({"guided_json": '{"type": "object"}'}, AS_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, AS_SCHEMA),
        ({"response_format": {"type": "text"}, "guided_json": SCHEMA}, AS_SCHEMA),
        (
            {"structured_outputs": {"json_object": True}},
            {"response_format": {"type": "json_object"}},
        ),
        ({"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        ({"grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"grammar": "", "guided_choice": [], "response_format": {}, "functions": []}, {}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"logprobs": 3}, {"logprobs": True, "top_logprobs": 3}),
        ({"tools": [TOOL], "tool_choice": "any"}, {"tools": [TOOL], "tool_choice": "required"}),
        (
            {"functions": [FUNCTION], "function_call": {"name": "f"}},
            {"tools": [TOOL], "tool_choice": TOOL, "parallel_tool_calls": False},
        ),
    ],
)
def test_a_spelling_equals_berths_own(theirs, ours):
    request = chat(**theirs)
    assert request.model_dump() == chat(**ours).model_dump()
    assert request.list_ignored_fields() == []


@pytest.mark.parametrize(
    ("fields", "ignored"),
    [
        ({"repeat_penalty": 1.3, "repetition_penalty": 1.1}, ["repeat_penalty"]),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, ["thinking.budget_tokens"]),
        ({"structured_outputs": {"regex": "a", "other": 1}}, ["structured_outputs.other"]),
    ],
)
def test_what_a_spelling_cannot_carry_counts_as_ignored(fields, ignored):
    assert chat(**fields).list_ignored_fields() == ignored


@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_penalty": -1},
        {"n_predict": "many"},
        {"think": 1},
        {"functions": [{}]},
        {"guided_choice": [1]},
        {"guided_json": "{"},
        {"logit_bias": [1]},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        {"grammar": 'root ::= "a"', "tools": [TOOL]},
    ],
)
def test_an_error_names_the_clients_spelling(fields):
    with pytest.raises(ApiError) as raised:
        chat(**fields)
    name = next(iter(fields))
    assert raised.value.param == name and str(raised.value).startswith(name)


def test_legacy_calls_and_results_become_tool_calls():
    call = {"name": "f", "arguments": "{}"}
    history = [
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "function", "name": "f", "content": None},
    ]
    request = chat(messages=[USER, *history], functions=[FUNCTION])
    _, asked, answered = request.messages
    assert request.uses_legacy_functions and not chat(tools=[TOOL]).uses_legacy_functions
    assert asked.tool_calls == [{"id": answered.tool_call_id, "type": "function", "function": call}]
    assert (answered.role, answered.content) == ("tool", "")


@pytest.mark.parametrize(("fields", "defaults"), [({"seed": -1}, {"seed": 7}), ({}, {"seed": -1})])
def test_a_seed_of_minus_one_is_random(fields, defaults):
    assert chat(**fields).with_defaults("m", defaults).seed is None


@pytest.mark.parametrize(
    ("last", "fields", "default", "expected"),
    [
        (ASSISTANT, {}, None, None),
        (ASSISTANT, {}, True, True),
        (ASSISTANT, {}, False, False),
        (ASSISTANT | {"prefix": True}, {}, False, True),
        (ASSISTANT, {"add_generation_prompt": True}, True, False),
        (ASSISTANT, {"continue_final_message": False}, True, False),
        (ASSISTANT | {"tool_calls": [{"function": {"name": "f"}}]}, {}, True, None),
        (USER, {}, True, None),
    ],
)
def test_a_recipe_sets_only_the_default_for_continuing(last, fields, default, expected):
    defaults = {} if default is None else {"continue_final_message": default}
    request = chat(messages=[USER, last], **fields).with_defaults("m", defaults)
    assert request.continue_final_message is expected


@pytest.mark.parametrize("field", [{"enable_thinking": True}, {"reasoning_effort": "high"}])
def test_a_requests_thinking_field_overrides_a_recipes_template_variable(field):
    defaults = {"chat_template_kwargs": {"enable_thinking": False, "other": 1}}
    assert chat(**field).with_defaults("m", defaults).chat_template_kwargs == {"other": 1}


@pytest.mark.parametrize(("defaults", "limit"), [({}, UNLIMITED_TOKENS), ({"max_tokens": 9}, 9)])
def test_an_open_ended_completion_keeps_a_recipes_limit(defaults, limit):
    request = validate_request(OpenEndedCompletionRequest, {"prompt": "a"})
    assert request.with_defaults("m", defaults).token_limit == limit


def test_a_limit_of_zero_overrides_a_recipes():
    request = validate_request(CompletionRequest, {"prompt": "a", "max_tokens": 0})
    assert request.with_defaults("m", {"max_tokens": 9}).token_limit == 0


@pytest.mark.parametrize(("name", "text"), [(None, "q: a"), ("passage", "p: a"), ("", "a")])
def test_an_embedding_gets_the_default_prompt_unless_it_names_another(name, text):
    request = validate_request(EmbeddingRequest, {"input": ["a", [5]], "prompt_name": name})
    prompted = request.with_prompt({"query": "q: ", "passage": "p: "}, "query")
    assert prompted.model_dump(exclude_unset=True) == {"input": [text, [5]]}
    with pytest.raises(ApiError, match="Use one of query"):
        request.model_copy(update={"prompt_name": "x"}).with_prompt({"query": "q: "}, None)
