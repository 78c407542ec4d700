"""What Berth adds to the real llama-server's answers, or refuses on its behalf."""

import json
import re

import openai
import pytest

from tests.support.scripted_model import CODE
from tests.support.servers import bearer, fetch
from tests.support.tools import WEATHER

HI = {"role": "user", "content": "Hi"}
HELLO = {"role": "assistant", "content": "Hello"}
OPENING = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def post(agent_server):
    def post(route, **body):
        body = {"model": "llamacpp", **body}
        return fetch(agent_server.url + route, body, bearer(agent_server.key))[1]

    return post


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def generate(agent_server, request):
    """Return the first choice's fields, with the deltas of a stream joined, and the usage."""
    client = agent_server.client

    def generate(prompt, **fields):
        fields |= {"stream_options": {"include_usage": True}} if request.param else {}
        options = {"model": "llamacpp", "stream": request.param, "extra_body": fields}
        if isinstance(prompt[0], dict):
            response = client.chat.completions.create(messages=prompt, **options)
        else:
            response = client.completions.create(prompt=prompt, **options)
        result = {"content": "", "reasoning_content": "", "text": "", "token_ids": []}
        for chunk in map(openai.BaseModel.to_dict, response if request.param else [response]):
            result |= chunk.get("usage") or {}
            for choice in chunk["choices"]:
                for key, value in (choice | choice.get("delta", choice.get("message", {}))).items():
                    is_joined = key in ("content", "reasoning_content", "text", "token_ids")
                    result |= {key: result[key] + value if is_joined else value} if value else {}
        return result

    return generate


@pytest.mark.parametrize(
    ("last", "fields", "ending"),
    [
        (HELLO, {}, "<think></think>Hello"),
        (HELLO, {"add_generation_prompt": True}, "Hello<|im_end|>\n<|im_start|>assistant\n"),
        (HELLO, {"continue_final_message": False}, "Hello<|im_end|>\n<|im_start|>assistant\n"),
        (
            HELLO,
            {"continue_final_message": False, "add_generation_prompt": False},
            "Hello<|im_end|>\n",
        ),
        (HELLO | {"content": "", "prefix": True}, {}, ""),
        (HELLO | {"content": "<think>", "prefix": True}, {}, "<think>"),
        (HELLO | {"content": "<think>Hm</think>So", "prefix": True}, {}, "<think>Hm</think>So"),
    ],
)
def test_a_prompt_ends_as_the_request_asks(post, last, fields, ending):
    assert post("/apply-template", messages=[HI, last], **fields)["prompt"] == OPENING + ending
    usage = post("/v1/chat/completions", messages=[HI, last], **fields)["usage"]
    assert usage["prompt_tokens"] == post("/tokenize", messages=[HI, last], **fields)["count"]


@pytest.mark.parametrize("reasoning_format", ["deepseek", "none"])
def test_a_reply_holds_only_the_continuation(generate, reasoning_format):
    result = generate([HI, HELLO], continue_final_message=True, reasoning_format=reasoning_format)
    assert (result["content"], result["finish_reason"]) == (" there, friend.", "stop")
    assert result["completion_tokens"] == 3


def test_reasoning_is_continued_as_reasoning(generate):
    thought = {"role": "assistant", "content": "<think>The user", "prefix": True}
    result = generate([HI | {"content": "Think first."}, thought])
    assert (result["reasoning_content"], result["content"]) == (
        " asks about the sky.",
        "Blue, mostly.",
    )


def test_every_choice_of_a_continuation_is_counted(post):
    response = post("/v1/chat/completions", messages=[HI, HELLO | {"prefix": True}], n=2)
    assert [choice["message"]["content"] for choice in response["choices"]] == [
        " there, friend."
    ] * 2
    assert (response["object"], response["usage"]["completion_tokens"]) == ("chat.completion", 6)


@pytest.mark.parametrize(("prompt", "field"), [([HI], "content"), ("Hi", "text")])
def test_a_stop_string_is_named_and_can_be_kept(generate, prompt, field):
    result = generate(prompt, stop=["lo tz", "re, f"], include_stop_str_in_output=True)
    assert (result[field], result["stop_reason"]) == ("Hello there, f", "re, f")
    assert (result["finish_reason"], result["completion_tokens"]) == ("stop", 3)
    result = generate(prompt, stop="end.!", include_stop_str_in_output=True)
    assert result[field] == "Hello there, friend." and "stop_reason" not in result


def test_a_tool_call_survives_when_berth_applies_the_stop_strings(post):
    question = HI | {"content": "What is the weather?"}
    response = post(
        "/v1/chat/completions", messages=[question], tools=[WEATHER], stop_sequences=["z"]
    )
    (call,) = response["choices"][0]["message"]["tool_calls"]
    assert call["id"] and call["function"]["name"] == "weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


@pytest.mark.parametrize(("prompt", "field"), [([HI], "content"), ("Hi", "text")])
def test_no_token_is_written_for_a_limit_of_zero(generate, prompt, field):
    result = generate(prompt, max_tokens=0)
    assert (result[field], result["completion_tokens"], result["finish_reason"]) == (
        "",
        0,
        "length",
    )


def test_a_prompt_is_echoed_and_token_ids_are_returned(generate, post):
    for prompt in ("Hi", post("/tokenize", content="Hi")["tokens"]):
        result = generate(prompt, echo=True, return_token_ids=True, max_tokens=2)
        assert result["text"] == "HiHello there"
        assert post("/detokenize", tokens=result["token_ids"])["prompt"] == "Hello there"


def test_the_middle_is_filled_in(generate):
    result = generate("def f():", suffix="\n", logprobs=1)
    assert (result["text"], result["finish_reason"]) == ("".join(CODE), "stop")
    assert result["prompt_tokens"] == len("def f():\n") + 3 and result["logprobs"]["tokens"]


def test_running_usage_starts_before_the_first_token(agent_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    first, *_, last = agent_server.client.chat.completions.create(
        model="llamacpp", messages=[HI], stream=True, stream_options=options
    )
    assert (first.choices, first.usage.completion_tokens) == ([], 0)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (
        first.usage.prompt_tokens,
        4,
    )


@pytest.mark.parametrize(
    ("prompt", "param"), [([HI | {"content": "a" * 5000}], "messages"), ("a" * 5000, "prompt")]
)
def test_a_prompt_beyond_the_context_gets_openais_error(generate, prompt, param):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096") as error:
        generate(prompt)
    assert (error.value.code, error.value.param) == ("context_length_exceeded", param)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\d{3}-[a-c\]^-]{2,4}\.$",
        r"(yes|no)(, \w{1,9}?)?!",
        r'"[^\W\d]\s\\\n\S"',
        "(?s)é.|",
        r"^a$|^b\Z",
    ],
)
def test_the_output_matches_a_regex(post, pattern):
    for seed in range(3):
        response = post(
            "/v1/completions", prompt="a", guided_regex=pattern, seed=seed, max_tokens=200
        )
        assert re.fullmatch(pattern, response["choices"][0]["text"], re.ASCII)


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"choice": ['a "b"\n\\']}, 'a "b"\n\\'),
        ({"grammar": 'root ::= a_b # why\n  [\\-] empty\nempty ::=\na_b ::= "x"{2}'}, "xx-"),
        ({"grammar": "root ::= <think> <[70]>"}, "<think>g"),
    ],
)
def test_the_output_follows_a_choice_or_a_grammar(post, constraint, text):
    response = post("/v1/completions", prompt="a", structured_outputs=constraint)
    assert response["choices"][0]["text"] == text


@pytest.mark.parametrize("token", ["<[99999]>", "<nothing>"])
def test_a_grammar_may_not_name_an_unknown_token(post, token):
    response = post("/v1/completions", prompt="a", grammar=f"root ::= {token}")
    assert response["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "O"}, {"type": "any"}, True, {"$ref": "#/x"}]
)
@pytest.mark.parametrize("fields", [{}, {"tool_choice": {"function": {"name": "weather"}}}])
def test_only_a_strict_tool_must_compile(post, schema, fields):
    def call(strict):
        function = {
            "name": "weather",
            "parameters": {"properties": {"city": schema}},
            "strict": strict,
        }
        tools = [{"type": "function", "function": function}]
        question = HI | {"content": "What is the weather?"}
        return post(
            "/v1/chat/completions", messages=[question], tools=tools, max_tokens=5, **fields
        )

    assert "choices" in call(strict=False)
    if fields and schema in ({"type": "string", "pattern": "O"}, True):
        assert "choices" in call(strict=True)  # Berth writes the schema that forces a call.
    elif "choices" in (response := call(strict=True)) and "pattern" in str(schema):
        pytest.skip("this llama-server passes over a pattern that it cannot compile")
    else:
        assert response["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("token", [-1, 99999, 2**32 + 1])
def test_an_unknown_token_cannot_be_detokenized(post, token):
    assert post("/detokenize", tokens=[token])["error"]["param"] == "tokens"
