"""Requests for each release of vLLM. tests/vllm checks the same behavior against a real one."""

import asyncio
import json
from dataclasses import replace

import pytest

from berth.engines.registry import ADAPTERS
from berth.engines.vllm.tokenizer import decode_pieces
from berth.engines.vllm.translate import VllmTranslator
from berth.protocol.embedding_request import EmbeddingRequest
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.requests import ChatRequest, CompletionRequest
from berth.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from tests.support.adapters import make_install, make_plan, make_served
from tests.support.tools import tool

QUESTION = [{"role": "user", "content": "Why?"}]
CURRENT = VllmTranslator(context=100, vocab_size=1000)
OLD = replace(CURRENT, version=(0, 8, 5))
WITH_PARSER = replace(CURRENT, has_reasoning_parser=True)


def complete(translator=CURRENT, **fields):
    return translator.translate(CompletionRequest.model_validate({"prompt": "a", **fields}))


def chat(translator=CURRENT, **fields):
    return translator.translate(ChatRequest.model_validate({"messages": QUESTION, **fields}))


def embed(translator=CURRENT, **fields):
    return translator.translate_embedding(EmbeddingRequest.model_validate({"input": "a", **fields}))


def refused_param(translate, *arguments, **fields):
    with pytest.raises(ApiError) as error:
        translate(*arguments, **fields)
    assert error.value.status == 400
    return error.value.param


class FakeTokenizer:
    """Answers /tokenize with a token for each word, and /detokenize with a fixed prompt."""

    def __init__(self, lacks="", prompt=""):
        self.lacks, self.prompt, self.questions = lacks, prompt, []

    async def __call__(self, route, body):
        self.questions.append(body)
        if route == "/detokenize":
            return {"prompt": self.prompt}
        text = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        words = [word for word in text.split() if not set(word) & set(self.lacks)]
        ids = [sum(map(ord, word)) for word in words]
        return {"tokens": ids, "token_strs": words, "count": len(words), "max_model_len": 100}


@pytest.mark.parametrize("translate", [complete, chat, embed])
@pytest.mark.parametrize(
    "field",
    [
        *("chat_template", "kv_transfer_params", "ec_transfer_params", "vllm_xargs", "priority"),
        *("mm_processor_kwargs", "media_io_kwargs", "logits_processors", "request_id"),
    ],
)
def test_an_unsafe_field_never_reaches_vllm(translate, field):
    translated = translate(**{field: {"path": "/etc"}})
    assert field not in translated.body and translated.ignored_fields == (field,)


def test_a_safe_field_goes_only_to_a_route_and_release_that_reads_it():
    fields = {"spaces_between_special_tokens": False, "documents": [], "truncation_side": "left"}
    assert chat(**fields).body == {"messages": QUESTION, **fields}
    assert complete(**fields).ignored_fields == ("documents",)
    assert chat(OLD, return_token_ids=True, **fields).ignored_fields == (
        "return_token_ids",
        "truncation_side",
    )
    assert embed(**fields).body == {"input": ["a"], "truncation_side": "left"}


def test_a_restriction_that_vllm_would_ignore_is_refused():
    assert complete(bad_words=["x"]).body["bad_words"] == ["x"]
    assert refused_param(complete, OLD, bad_words=["x"]) == "bad_words"
    assert refused_param(complete, prompt_embeds="AAAA") == "prompt_embeds"
    assert "allowed_token_ids" not in complete(OLD, bad_words=[], allowed_token_ids=[]).body


@pytest.mark.parametrize(
    "fields",
    [{"guided_regex": "a"}, {"prompt_logprobs": 0}, {"suffix": "b"}, {"allowed_token_ids": [1]}],
)
def test_a_beam_search_refuses_what_it_would_get_wrong(fields):
    assert refused_param(complete, num_beams=2, **fields) == next(iter(fields))


def test_a_beam_search_reports_what_it_ignores():
    translated = complete(num_beams=2, add_special_tokens=False, repetition_detection={})
    assert translated.ignored_fields == ("repetition_detection",)
    assert translated.body["add_special_tokens"] is False


def test_none_of_berths_own_fields_reach_vllm():
    accounting = {"metadata": {}, "store": True, "service_tier": "auto", "prompt_cache_key": "k"}
    request = ChatRequest.model_validate(
        {"messages": QUESTION, "seed": -1, "cache_salt": "", "split_reasoning": False, **accounting}
    )
    body = CURRENT.translate(request.with_defaults("m", {})).body
    assert body == {"model": "m", "messages": QUESTION}


def test_a_salt_that_vllm_would_refuse_is_hashed():
    salts = [chat(cache_salt=salt).body["cache_salt"] for salt in ("a/b", "a/c", "x" * 200, "ok")]
    assert [len(salt) for salt in salts] == [64, 64, 64, 2] and len(set(salts)) == 4


@pytest.mark.parametrize(
    ("kind", "value"), [("regex", "a+"), ("choice", ["a"]), ("grammar", 'root ::= "a"')]
)
def test_a_constraint_has_the_spelling_of_the_release(kind, value):
    old, new = {f"guided_{kind}": value}, {"structured_outputs": {kind: value}}
    assert chat(**old).body == {"messages": QUESTION, **new}
    assert chat(OLD, **new).body == {"messages": QUESTION, **old}


def test_a_structural_tag_has_the_spelling_of_the_release():
    old, new = {"structural_tag": "{}"}, {"structured_outputs": {"structural_tag": "{}"}}
    assert chat(**old).body == {"messages": QUESTION, **new}
    assert chat(OLD, **new).body == {"messages": QUESTION, **old}


def test_only_an_effort_that_every_release_accepts_is_also_a_field():
    assert chat(reasoning_effort="low").body["reasoning_effort"] == "low"
    body = chat(reasoning_effort="ultra", enable_thinking=True).body
    assert body.keys() == {"messages", "chat_template_kwargs"}


def test_a_thinking_budget_needs_a_reasoning_parser():
    assert chat(WITH_PARSER, thinking_budget_tokens=9).body["thinking_token_budget"] == 9
    assert chat(thinking_token_budget=9).ignored_fields == ("thinking_token_budget",)


def test_a_continued_message_gets_no_generation_prompt():
    messages = [*QUESTION, {"role": "assistant", "content": "Because"}]
    body = chat(messages=messages, continue_final_message=True).body
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
    assert chat(messages=messages).body.keys() == {"messages"}


def test_history_and_tools_are_complete_without_changing_the_request():
    messages = [*QUESTION, {"role": "assistant", "content": "So.", "reasoning_content": "Hm"}]
    request = ChatRequest.model_validate({"messages": messages + QUESTION, "tools": [tool("now")]})
    generation = CURRENT.translate(request).body
    assert generation["messages"][1]["reasoning"] == "Hm"
    assert generation["tools"][0]["function"]["parameters"]["properties"] == {}
    tokenization = CURRENT.translate_tokenize(TokenizeRequest(model="m", chat=request)).body
    assert tokenization == generation | {"model": "m"}
    assert request.tools == [tool("now")]


def test_a_limit_beyond_the_context_is_cut_before_it_is_sent():
    assert chat(max_tokens=32000).body["max_tokens"] is None
    assert complete(max_tokens=-1).body["max_tokens"] == 99
    assert chat(max_tokens=50).body["max_tokens"] == 50


@pytest.mark.parametrize(("echo", "limit", "text"), [(True, 0, "a"), (False, 1, "")])
def test_max_tokens_zero_returns_no_new_token(echo, limit, text):
    translated = complete(max_tokens=0, echo=echo, num_beams=2, stream=True)
    assert translated.body == {"prompt": ["a"], "echo": echo, "max_tokens": limit}
    assert translated.emulate_stream
    choices, usage = [{"text": "a", "finish_reason": "stop"}], {"prompt_tokens": 3}
    response = translated.rewrite({"choices": choices, "usage": usage})
    assert (choices[0]["text"], choices[0]["finish_reason"]) == (text, "length")
    assert response["usage"] == {"prompt_tokens": 3, "completion_tokens": 0, "total_tokens": 3}


def test_prompt_logprobs_are_streamed_at_the_end():
    translated = complete(prompt_logprobs=1, stream=True)
    assert translated.emulate_stream and "stream" not in translated.body


def retry(body, error=b"This model's maximum context length is 100 tokens."):
    return asyncio.run(CURRENT.repair_request(body, error, FakeTokenizer()))


def test_a_limit_is_lowered_to_the_room_that_the_longest_prompt_leaves():
    assert retry({"prompt": ["a " * 30, "a"], "max_tokens": 90})["max_tokens"] == 70
    assert retry({"prompt": [[1] * 40], "max_tokens": 90})["max_tokens"] == 60
    assert retry({"messages": QUESTION, "max_tokens": 99})["max_tokens"] is None
    truncated = {"prompt": ["a " * 300], "max_tokens": 90, "truncate_prompt_tokens": 80}
    assert retry(truncated)["max_tokens"] == 20
    assert retry(truncated, b"another problem") is None


@pytest.mark.parametrize(
    ("body", "num_tokens"),
    [
        ({"prompt": ["a", "a " * 100]}, 100),
        ({"messages": [{"role": "user", "content": "a " * 250}]}, 250),
        ({"input": [[1] * 101]}, 101),
    ],
)
def test_a_prompt_that_cannot_fit_is_counted_exactly(body, num_tokens):
    with pytest.raises(ContextLengthError) as caught:
        retry(body)
    error = caught.value
    assert (error.param, error.prompt_tokens, error.context_tokens) == (*body, num_tokens, 100)


LIMIT = "This model's maximum context length is 100 tokens."


@pytest.mark.parametrize(
    ("message", "num_tokens"),
    [
        (f"{LIMIT} However, you requested 120 tokens in the messages, Please reduce", 120),
        (f"{LIMIT} However, you requested 136 tokens (120 in the messages, 16 in the", 120),
        (f"{LIMIT} However, you requested 120 tokens in the input for embedding generation", 120),
        (f"{LIMIT} However, your request has 120 input tokens.", 120),
        (f"{LIMIT} However, your prompt contains at least 101 input tokens, which exceeds", 101),
        (f"{LIMIT} However, your prompt contains 9000 characters (more than 800 characters, "
         "which is the upper bound for 100 input tokens).", 101),
        ("You passed 120 input tokens and requested 0 output tokens. However, the model's context "
         "length is only 100 tokens", 120),
        ("The decoder prompt (length 120) is longer than the maximum model length of 100.", 120),
        ("Input length (120) exceeds model's maximum context length (100).", 120),
    ],
)  # fmt: skip
def test_each_releases_wording_of_an_overflow_is_recognized(message, num_tokens):
    content = json.dumps({"error": {"message": message, "code": 400}}).encode()
    error = CURRENT.client_error(content)
    assert (error.prompt_tokens, error.context_tokens) == (num_tokens, 100)
    with pytest.raises(ContextLengthError):
        retry({"prompt": [[1] * 120]}, content)


def test_other_errors_are_left_as_they_are():
    assert CURRENT.client_error(b'{"message": "Invalid grammar specification."}') is None


def test_fim_tokens_are_asked_for_once():
    translator, post = VllmTranslator(), FakeTokenizer(lacks="|")
    for _ in range(2):
        translated = complete(translator, suffix="c", stop_token_ids=[7], max_tokens=0, stream=True)
        resolved = asyncio.run(translated.resolve(post))
    assert resolved.body["prompt"] == ["<fim_prefix>a<fim_suffix>c<fim_middle>"]
    assert resolved.body["stop_token_ids"][:2] == [7, sum(map(ord, "<fim_prefix>"))]
    assert "suffix" not in resolved.body and resolved.emulate_stream and resolved.rewrite
    assert len(post.questions) == 1


def test_a_suffix_is_refused_without_fim_tokens():
    resolving = complete(VllmTranslator(), suffix="c").resolve(FakeTokenizer(lacks="<["))
    assert refused_param(asyncio.run, resolving) == "suffix"


def stream_through(rewrite, texts):
    deltas = [{"content": text} for text in texts]
    for delta in deltas:
        reason = "stop" if delta is deltas[-1] else None
        rewrite({"choices": [{"delta": delta, "finish_reason": reason}]})
    return ["".join(d.get(key, "") for d in deltas) for key in ("reasoning_content", "content")]


@pytest.mark.parametrize(
    ("prompt", "texts"),
    [
        ("assistant\n", ["<thi", "nk>Hm</think>", "So <"]),
        ("assistant\n<think>\n", ["Hm</", "think>\n", "So <"]),
    ],
)
def test_reasoning_is_split_without_vllms_parser(prompt, texts):
    translator, post = VllmTranslator(), FakeTokenizer(prompt=prompt)
    for _ in range(2):
        resolved = asyncio.run(chat(translator, split_reasoning=True).resolve(post))
        assert stream_through(resolved.rewrite, texts) == ["Hm", "So <"]
    assert len(post.questions) == 2
    assert chat(translator).rewrite is None and chat(translator).prepare is None


@pytest.mark.parametrize(
    ("prefill", "key"), [("So", "content"), ("<think>So", "reasoning_content")]
)
def test_the_rest_of_a_prefilled_answer_is_not_reasoning(prefill, key):
    messages = [*QUESTION, {"role": "assistant", "content": prefill}]
    fields = {"messages": messages, "continue_final_message": True, "split_reasoning": True}
    response = chat(WITH_PARSER, **fields).rewrite({"choices": [{"delta": {"reasoning": " it"}}]})
    assert response["choices"][0]["delta"] == {key: " it"}


def test_embeddings_are_truncated_and_normalized_in_the_releases_terms():
    assert embed(truncate_prompt_tokens=500).body["truncate_prompt_tokens"] == -1
    assert embed(OLD, truncate_prompt_tokens=-1).body["truncate_prompt_tokens"] == 100
    assert embed(normalize=False).body["use_activation"] is False
    assert embed(replace(OLD, version=(0, 12)), use_activation=False).body["normalize"] is False


def test_pieces_are_text_or_bytes():
    assert decode_pieces(["\u0120a", "\u00c3", "<a b>"], True) == [" a", [0xC3], "<a b>"]
    assert decode_pieces(["\u2581\u00e9", "<0x0A>", "<0xC3>"], False) == [" \u00e9", "\n", [0xC3]]


def test_tokenization_refuses_what_vllm_would_get_wrong():
    unparsed, unknown = TokenizeRequest(parse_special=False), DetokenizeRequest(tokens=[1, 1000])
    assert refused_param(CURRENT.translate_tokenize, unparsed) == "parse_special"
    assert refused_param(OLD.translate_tokenize, TokenizeRequest(with_pieces=True)) == "with_pieces"
    assert refused_param(CURRENT.translate_detokenize, unknown) == "tokens"


def test_the_translator_and_command_follow_the_plan(llama):
    plan = make_plan(make_install("vllm", version=(0, 30)), engine_args="--reasoning-parser qwen3")
    vllm, served = ADAPTERS["vllm"], make_served(llama)
    translator = vllm.model_translator(served, plan)
    assert (translator.version, translator.has_reasoning_parser) == ((0, 30), True)
    assert int(vllm.build_command(served, plan, {}).env["VLLM_MAX_STOP_STRINGS"]) > 64
    limited = vllm.build_command(served, plan, {"VLLM_MAX_STOP_STRINGS": "2"})
    assert "VLLM_MAX_STOP_STRINGS" not in limited.env


def test_a_structural_tag_is_passed_on_as_a_response_format():
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
    body = CURRENT.translate(CompletionRequest(prompt="a", response_format=tag)).body
    assert json.loads(body["structured_outputs"]["structural_tag"]) == tag
