"""The requests that llama-server is sent, and the parts of its replies that need no real engine."""

import asyncio
import json
from dataclasses import replace

import pytest

from berth.engines.llamacpp.errors import read_client_error
from berth.engines.llamacpp.install import _build_env
from berth.engines.llamacpp.prefill import PREFILL_VARIABLE, PrefillDefault, read_prefill_default
from berth.engines.llamacpp.streams import ChatStreamReader
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError
from berth.protocol.requests import ChatRequest, CompletionRequest
from berth.protocol.sse import encode_event
from tests.support.adapters import make_install, make_plan
from tests.support.tools import WEATHER

TRANSLATOR = LlamaCppTranslator(context=100, max_embedding_tokens=16)
HI = {"role": "user", "content": "Hi"}
PREFILL = [HI, {"role": "assistant", "content": "So"}]


def chat(translator=TRANSLATOR, **fields):
    request = ChatRequest.model_validate({"messages": [HI]} | fields)
    return translator.translate(request.with_defaults("m", {}))


def refusal(**fields):
    with pytest.raises(ApiError) as error:
        chat(**fields)
    assert error.value.status == 400
    return error.value


def test_only_llama_servers_own_fields_are_sent():
    accounting = {"user": "u", "metadata": {}, "store": True, "modalities": ["text"]}
    defaults = {"logprobs": False, "top_logprobs": 0, "cache_salt": "", "skip_special_tokens": True}
    translated = chat(**accounting, **defaults, guided_choice=["a"], dry_base=2, seed=-1)
    assert translated.body == {
        **{"model": "m", "messages": [HI], "grammar": 'root ::= "a"'},
        **{"dry_base": 2, "seed": 2**32 - 1},
    }
    assert not (translated.ignored_fields or translated.rewrite or translated.read_stream)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[
            ("id_slot", 0),
            ("n_discard", -1),
            ("grammar_triggers", [{"type": 2, "value": "(a+)+b"}]),
        ],
        *[("mirostat", 3), ("typical_p", "1"), ("dynatemp_exponent", -1), ("n_keep", 2**31)],
        *[("dry_sequence_breakers", []), ("samplers", ["dry"] * 99), ("embd_normalize", 2)],
        *[("lora", [{"id": 0, "path": "/a"}]), ("skip_special_tokens", False)],
    ],
)
def test_an_unsafe_or_unusable_option_is_reported_and_not_sent(field, value):
    translated = chat(**{field: value})
    assert field not in translated.body and translated.ignored_fields == (field,)


@pytest.mark.parametrize(("given", "sent"), [(-1, 100), (0, 0), (64, 64), (2**31 - 1, 100)])
def test_a_penalty_window_is_at_most_the_context(given, sent):
    assert chat(repeat_last_n=given).body["repeat_last_n"] == sent


def test_a_client_cannot_share_another_keys_prompt_cache():
    request = CompletionRequest.model_validate({"prompt": "a", "cache_prompt": True})
    translated = TRANSLATOR.translate(request.with_api_key_salt(1))
    assert (translated.body["cache_prompt"], translated.ignored_fields) == (
        False,
        ("cache_prompt",),
    )


def test_biases_for_texts_are_finite_and_checked():
    biases = chat(logit_bias={"a": False, "7": 1e9}).body["logit_bias"]
    assert biases == [("a", -100), (7, 100)]
    for pair in (["a", "b"], [{}, 1], ["a" * 999, 1]):
        assert refusal(logit_bias=[pair]).param == "logit_bias"


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "a"', "Lark"),
        ('a ::= "a"', "does not define the rule 'root'"),
        ("root ::= b", "does not define the rule 'b'"),
        ('root ::= ("a"', "never closed"),
        ('root ::= "a")', "unexpected ')'"),
        ('"a" root ::= "a"', "unexpected"),
        ('root ::= "a', "syntax error"),
        (r"root ::= [\d]", "syntax error"),
        ('root ::= ""*', "nothing to repeat"),
        ('root ::= "a"{3,2}', "impossible"),
        ('root ::= "a"{0,2500}', "repetitions"),
        ('root ::= ("a"{1,60}){1,60}', "repetitions"),
        ("root ::= " + "[a]{1999} " * 999, "repetitions"),
        ("root ::= " + "(" * 99 + '"a"' + ")" * 99, "nested"),
        ('root ::= "a"? b\nb ::= (root | "b")', "left-recursive"),
        ('root ::= w*\nw ::= | "a"', "empty alternative"),
        (r'root ::= "\x00"', "no text"),
        ("root ::= [z-a]", "no text"),
        (r"root ::= [^\x01-\U0010ffff]", "no text"),
    ],
    ids=lambda value: value[:30],
)
def test_a_grammar_that_llama_server_would_drop_or_die_of_is_refused(grammar, reason):
    error = refusal(grammar=grammar)
    assert error.param == "grammar" and reason in str(error)


@pytest.mark.parametrize(
    "pattern", ["(?=a)a", r"(a)\1", r"a\b", "a^b", "(?i)a", "a++", "(", "[[:alpha:]]"]
)
def test_a_regex_that_gbnf_cannot_express_is_refused(pattern):
    assert refusal(guided_regex=pattern).param == "guided_regex"


def test_tools_under_a_response_format_are_reported_if_no_call_is_possible():
    fields = {"tools": [WEATHER], "response_format": {"type": "json_object"}}
    assert not chat(**fields).ignored_fields
    assert chat(**fields, n=2).ignored_fields == ("tools",)
    required = chat(**fields, tool_choice="required")
    assert "response_format" not in required.body and not required.ignored_fields


@pytest.mark.parametrize(
    ("program", "environ", "expected"),
    [
        (b"/apply-template continue_final_message", {}, {PREFILL_VARIABLE: "0"}),
        (b"#!/bin/sh", {}, {PREFILL_VARIABLE: "0"}),
        (b"/apply-template", {}, {}),
        (b"#!/bin/sh", {PREFILL_VARIABLE: "1"}, {}),
    ],
)
def test_an_old_build_keeps_its_own_prefill(tmp_path, program, environ, expected):
    (tmp_path / "llama-server").write_bytes(program)
    assert _build_env(tmp_path / "llama-server", environ) == expected


def test_the_users_flag_decides_the_default_for_prefill():
    install = replace(make_install("llamacpp"), env={PREFILL_VARIABLE: "0"})

    def translator(flags):
        default = read_prefill_default(make_plan(install, engine_args=flags))
        return replace(TRANSLATOR, prefill_default=default)

    assert chat(translator(""), messages=PREFILL).body["continue_final_message"]
    for flags in ("--no-prefill-assistant", "--prefill-assistant"):
        assert "continue_final_message" not in chat(translator(flags), messages=PREFILL).body


def test_an_ending_that_llama_server_cannot_write_is_refused():
    old = replace(TRANSLATOR, prefill_default=PrefillDefault.ENGINE_CONTINUES)
    error = refusal(translator=old, messages=PREFILL, continue_final_message=False)
    assert "--no-prefill-assistant" in str(error)
    assert refusal(continue_final_message=True).status == 400


def test_only_an_input_that_could_overflow_is_tokenized():
    asked = []

    async def post(route, body):
        asked.append(body["content"])
        return {"tokens": [1, *body["content"].encode()]}  # This model has no closing token.

    request = EmbeddingRequest(input=["short", "a" * 20, [7] * 20], truncate_prompt_tokens=-1)
    translated = asyncio.run(TRANSLATOR.translate_embedding(request).resolve(post))
    assert translated.body["input"] == ["short", [1, *b"a" * 15], [7] * 16]
    assert "short" not in asked


@pytest.mark.parametrize(
    "message",
    [
        "request (9 tokens) exceeds the available context size (8 tokens), try increasing it",
        "input (9 tokens) is larger than the max context size (8 tokens). skipping",
        "input (9 tokens) is too large to process. increase it (current batch size: 8)",
    ],
)
def test_each_wording_of_an_overflow_gives_the_counts(message):
    error = read_client_error(json.dumps({"error": {"message": message}}).encode())
    assert (error.code, error.prompt_tokens, error.context_tokens) == (
        "context_length_exceeded",
        9,
        8,
    )


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        ([{"content": "a<"}, {"content": "<e"}, {"content": "nd>b"}], {"content": "a<"}),
        (
            [{"reasoning_content": "<e"}, {"content": "nd>"}],
            {"reasoning_content": "<e", "content": "nd>"},
        ),
    ],
)
def test_a_stop_string_is_found_across_chunks_of_one_field(deltas, message):
    async def stream():
        for delta in deltas:
            yield encode_event(json.dumps({"choices": [{"index": 0, "delta": delta}]}).encode())

    reader = ChatStreamReader(["<end>"], includes_stop=False, includes_usage=True, joins=True)
    (choice,) = json.loads(asyncio.run(reader(stream(), None)))["choices"]
    assert choice["message"] == {"role": "assistant"} | message
