"""Real models on real vLLM, compared with the built-in engine."""

import re
import shutil

import openai
import pytest

from tests.support.client_samples import NEEDS_SMOLLM, check_sample, read_samples
from tests.support.servers import fetch, run_berth, run_server
from tests.support.tools import CHATML_WITH_TOOLS, check_agent_requests

PROMPT = "The capital of France is"
LONG_PROMPT = "The harbour master logs each vessel and its cargo before a berth is given. " * 5
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def vllm(smollm, run_vllm):
    with run_vllm(smollm, "--context", 128, "--stall-seconds", 10) as server:
        yield server


@pytest.fixture(scope="module")
def builtin(smollm):
    with run_server(smollm, "--name", "m", "--precision", "float32") as server:
        yield server


def complete(server, prompt=PROMPT, stream=False, **fields):
    return server.client.completions.create(
        model="m", prompt=prompt, stream=stream, extra_body=fields
    )


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"num_beams": 1}, {"num_beams": 3, "n": 2}])
def test_vllm_answers_as_the_builtin_engine_does(vllm, builtin, fields):
    actual, expected = (complete(s, max_tokens=6, **fields).choices for s in (vllm, builtin))
    assert [choice.text for choice in actual] == [choice.text for choice in expected]


def test_a_chat_streams_with_and_without_beams(vllm):
    for fields in ({"temperature": 0}, {"num_beams": 2}):
        chunks = vllm.client.chat.completions.create(
            model="m", messages=QUESTION, max_tokens=8, stream=True, extra_body=fields
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_a_beam_width_may_exceed_vllms_default_logprobs_limit(vllm):
    assert len(complete(vllm, max_tokens=2, num_beams=12).choices) == 1


def test_max_tokens_is_lowered_to_fit_the_context(vllm):
    for prompt in ([504] * 120, [[504] * 120, [504] * 100]):
        answer = complete(vllm, prompt, max_tokens=10000, ignore_eos=True, return_token_ids=True)
        assert (answer.choices[0].finish_reason, len(answer.choices[0].token_ids)) == ("length", 8)
    with pytest.raises(openai.BadRequestError):
        complete(vllm, [504] * 200)


def test_stop_with_beams_is_refused(vllm):
    with pytest.raises(openai.BadRequestError, match="stop"):
        complete(vllm, num_beams=2, stop=".")


def post(server, path, **body):
    status, reply = fetch(server.url + path, body)
    assert status == 200, reply
    return reply


def test_a_limit_of_minus_one_fills_the_context(vllm):
    answer = complete(vllm, [504] * 100, max_tokens=-1, ignore_eos=True)
    assert answer.usage.completion_tokens == 28


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echoed_logprobs_equal_the_builtin_engines_with_a_warm_cache(vllm, builtin, max_tokens):
    for _ in range(2):
        warm = complete(vllm, LONG_PROMPT, max_tokens=1)
    assert warm.usage.prompt_tokens_details is not None
    fields = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    actual, expected = (complete(server, LONG_PROMPT, **fields) for server in (vllm, builtin))
    assert actual.usage.completion_tokens == expected.usage.completion_tokens == max_tokens
    (actual,), (expected,) = actual.choices, expected.choices
    assert (actual.text, actual.finish_reason) == (expected.text, expected.finish_reason)
    assert actual.logprobs.tokens == expected.logprobs.tokens
    scores = [choice.logprobs.token_logprobs for choice in (actual, expected)]
    assert scores[0][0] is None and scores[0][1:] == pytest.approx(scores[1][1:], abs=1e-3)
    streamed = complete(vllm, LONG_PROMPT, stream=True, **fields)
    streamed = [score for chunk in streamed for score in chunk.choices[0].logprobs.token_logprobs]
    assert streamed[1:] == pytest.approx(scores[0][1:], abs=1e-3)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_equal_the_builtin_engines(vllm, builtin, max_tokens):
    def score(server):
        fields = {"prompt_logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        (choice,) = post(server, "/v1/completions", prompt=PROMPT, **fields)["choices"]
        chat = post(server, "/v1/chat/completions", messages=QUESTION, **fields)
        assert chat["usage"]["completion_tokens"] == max_tokens
        entries = enumerate(choice["prompt_logprobs"] + chat["prompt_logprobs"])
        scores = {(i, t): e["logprob"] for i, top in entries for t, e in (top or {}).items()}
        return choice["text"], chat["choices"][0]["message"]["content"], scores

    actual, expected = score(vllm), score(builtin)
    assert actual[:2] == expected[:2] and actual[2] == pytest.approx(expected[2], abs=1e-3)
    (chunk,) = complete(vllm, stream=True, prompt_logprobs=1, max_tokens=max_tokens)
    assert len(chunk.choices[0].prompt_logprobs) == 5


@pytest.mark.parametrize(
    "fields",
    [{"continue_final_message": True}, {"add_generation_prompt": False}, {}],
    ids=["continued", "bare", "new turn"],
)
def test_a_final_assistant_message_is_read_as_the_builtin_engine_does(vllm, builtin, fields):
    body = {"messages": [*QUESTION, {"role": "assistant", "content": "It is the city"}], **fields}
    for path, key in [("/tokenize", "tokens"), ("/apply-template", "prompt")]:
        assert post(vllm, path, **body)[key] == post(builtin, path, **body)[key]
    body |= {"max_tokens": 4, "temperature": 0}
    replies = [post(server, "/v1/chat/completions", **body) for server in (vllm, builtin)]
    actual, expected = (reply["choices"][0]["message"]["content"] for reply in replies)
    assert actual == expected


@pytest.mark.parametrize("text", ["", "<|im_start|>Grüße 🦀\n", LONG_PROMPT * 9], ids=len)
def test_tokens_equal_the_builtin_engines(vllm, builtin, text):
    for fields in ({"return_token_strs": True}, {"with_pieces": True}, {}):
        actual, expected = (post(s, "/tokenize", prompt=text, **fields) for s in (vllm, builtin))
        assert actual == expected | {"max_model_len": 128}
    assert post(vllm, "/detokenize", tokens=actual["tokens"])["prompt"] == text


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"guided_regex": "", "structured_outputs": {"regex": ""}}, ""),
        ({"structured_outputs": {"choice": ["Oslo", "Rome"]}}, "Oslo|Rome"),
        ({"grammar": 'root ::= "x" digit{2}\ndigit ::= [0-9]'}, "x[0-9]{2}"),
        ({"allowed_token_ids": [504], "max_tokens": 2}, "TheThe"),
        ({"bad_words": ["Paris"], "max_tokens": 3}, "(?s)(?!.*Paris).+"),
        ({"stop": [*"123456", "Paris"], "include_stop_str_in_output": True}, " Paris"),
        ({"logit_bias": {"1": 100}, "max_tokens": 1, "skip_special_tokens": False}, "<.im_start.>"),
    ],
)
def test_constraints_and_output_options_are_honored(vllm, fields, pattern):
    assert re.fullmatch(pattern, complete(vllm, temperature=0, **fields).choices[0].text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [{"grammar": "root ::= ("}, {"guided_regex": "("}, {"prompt": [10**6]}, {"suffix": "a"}],
)
def test_a_bad_request_is_a_400_even_in_a_stream(vllm, fields, stream):
    with pytest.raises(openai.BadRequestError):
        complete(vllm, stream=stream, **fields)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("num_tokens", [128, 129, 20000])
def test_an_overflow_has_its_exact_length(vllm, num_tokens, stream):
    for prompt in (" a" * num_tokens, [504] * num_tokens):
        with pytest.raises(openai.BadRequestError, match=f"resulted in {num_tokens} ") as caught:
            complete(vllm, prompt, stream=stream)
        assert caught.value.code == "context_length_exceeded"


def test_a_seed_of_minus_one_is_random(vllm):
    fields = {"max_tokens": 8, "ignore_eos": True, "temperature": 2, "cache_salt": "a/b"}
    for seed, num_texts in [(-1, 2), (7, 1)]:
        texts = {complete(vllm, seed=seed, **fields).choices[0].text for _ in range(2)}
        assert len(texts) == num_texts


@pytest.mark.reference_data
def test_the_samples_that_need_a_real_model_are_answered(vllm, reference_data):
    samples = read_samples(reference_data)
    for name in ("pydanticai-union", *NEEDS_SMOLLM):
        check_sample(vllm, samples[name], "m")
    reply = check_sample(vllm, samples["aider-prefill"], "m", continue_final_message=True)
    assert reply["choices"][0]["message"]["content"].startswith(" five")
    status, reply = fetch(
        f"{vllm.url}/v1/chat/completions", samples["openwebui-image"]["body"] | {"model": "m"}
    )
    assert (status, reply["error"]["code"]) == (400, "image_not_supported")


def test_the_plan_refuses_a_flag_that_vllm_has_removed(smollm, options):
    result = run_berth(
        "plan", smollm, *options, "--engine-args", "--disable-log-requests -O0 --seed 1"
    )
    assert result.returncode == 2 and "--disable-log-requests" in result.stderr
    assert result.stderr.count(", from --engine-args") == 1


@pytest.mark.parametrize("template", [None, CHATML_WITH_TOOLS], ids=["plain", "with tools"])
def test_tool_calls_and_schemas_work_with_any_template(smollm, run_vllm, tmp_path, template):
    folder = shutil.copytree(smollm, tmp_path / "model")
    if template:
        (folder / "chat_template.jinja").write_text(template)
    with run_vllm(folder, "--context", 1024) as server:
        check_agent_requests(server.client, "m")


def test_embeddings_match_the_builtin_engines_and_may_be_truncated(minilm, run_vllm):
    answers, texts = [], ["A cat", LONG_PROMPT * 9]
    for serving in (run_vllm(minilm), run_server(minilm, "--precision", "float32")):
        with serving as server:
            cut = post(server, "/v1/embeddings", input=texts, truncate_prompt_tokens=-1)
            status, reply = fetch(f"{server.url}/v1/embeddings", {"input": texts})
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
            tokens = post(server, "/tokenize", prompt=texts[1])["tokens"]
            answers.append((tokens, [x for item in cut["data"] for x in item["embedding"]]))
    assert answers[0][0] == answers[1][0]
    assert answers[0][1] == pytest.approx(answers[1][1], abs=1e-3)
