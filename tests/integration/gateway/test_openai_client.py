"""The official client against `berth serve` and SmolLM2."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import SMALL
from tests.support.servers import fetch

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time, in a village by the sea,"


def chat(server, messages=FRANCE, extra=None, **fields):
    create = server.client.chat.completions.create
    return create(model="smol", messages=messages, extra_body=extra, **{"max_tokens": 24} | fields)


def complete(server, prompt=STORY, extra=None, **fields):
    return server.client.completions.create(model="smol", prompt=prompt, extra_body=extra, **fields)


def get_texts(completion):
    return [choice.text for choice in completion.choices]


def test_the_server_is_healthy_and_lists_each_name_of_its_model(server):
    assert fetch(f"{server.url}/health") == (200, {"status": "ok"})
    assert [model.id for model in server.client.models.list()] == ["smol", SMALL]
    assert server.client.models.retrieve(SMALL).max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="'smol'"):
        server.client.models.retrieve("other")


def test_chat_answers_reports_usage_and_reuses_the_prefix_cache(server):
    answer = chat(server, temperature=0, extra={"return_token_ids": True})
    (choice,), usage = answer.choices, answer.usage
    assert choice.message.content.startswith("The capital of France is Paris")
    assert (answer.model, answer.object, choice.message.role) == (
        "smol",
        "chat.completion",
        "assistant",
    )
    assert usage.completion_tokens == len(choice.token_ids)
    assert (usage.prompt_tokens, usage.total_tokens) == (37, 37 + usage.completion_tokens)

    parts = [{"role": "user", "content": [{"type": "text", "text": FRANCE[0]["content"]}]}]
    again = chat(server, parts, temperature=0)
    assert again.choices[0].message.content == choice.message.content
    assert again.usage.prompt_tokens_details.cached_tokens == 32
    assert chat(server, extra={"cache_salt": "mine"}).usage.prompt_tokens_details.cached_tokens == 0

    follow_up = [*FRANCE, choice.message, {"role": "user", "content": "And of Italy?"}]
    assert "Rome" in chat(server, follow_up, temperature=0).choices[0].message.content


@pytest.mark.parametrize("extra", [{"seed": 1}, {"num_beams": 4}])
def test_a_chat_stream_adds_up_to_the_unstreamed_response(server, extra):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "stop": ["Paris. It"], "extra": extra}
    whole = chat(server, **fields)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert parts[-1].model_extra == choice.model_extra


def test_the_clients_stream_helper_gathers_one_choice(server):
    fields = {"model": "smol", "messages": FRANCE, "temperature": 0, "max_completion_tokens": 200}
    with server.client.chat.completions.stream(**fields) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


@pytest.mark.parametrize("extra", [{"seed": 0}, {"seed": 1}, {"num_beams": 3}])
def test_the_clients_stream_helper_gathers_several_choices(server, extra):
    messages = [{"role": "user", "content": "Say something"}]
    fields = {"n": 3, "logprobs": True, "stop": ["I am", "The end"], "max_tokens": 5}
    open_stream = server.client.chat.completions.stream
    with open_stream(model="smol", messages=messages, extra_body=extra, **fields) as stream:
        list(stream)
        gathered = stream.current_completion_snapshot.choices
    for ours, whole in zip(gathered, chat(server, messages, extra, **fields).choices, strict=True):
        assert ours.message.content == whole.message.content
        assert ours.logprobs.content == whole.logprobs.content


def test_the_bytes_in_the_logprobs_add_up_to_the_message(server):
    harmless = {"modalities": ["text"], "tools": [], "user": "someone", "store": False}
    (choice,) = chat(server, temperature=0, logprobs=True, max_tokens=200, **harmless).choices
    assert choice.logprobs.content[-1].token == "<|im_end|>"
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert data.decode() == choice.message.content


def test_streams_keep_characters_whole(server):
    prompt = "🙂 🌊 " * 6 + "🙂"
    pieces = [
        get_texts(c)[0] for c in complete(server, prompt, temperature=0, max_tokens=30, stream=True)
    ]
    assert "🌊" in "".join(pieces) and "\ufffd" not in "".join(pieces)
    logprobs = complete(server, prompt, temperature=0, logprobs=0).choices[0].logprobs
    assert any(token.startswith("bytes:\\x") for token in logprobs.tokens)


def test_a_stream_ends_just_before_a_stop_string(server):
    (text,) = get_texts(complete(server, temperature=0))
    stop = text[11:19]
    chunks = list(complete(server, temperature=0, stop=stop, stream=True))
    assert "".join(get_texts(chunk)[0] for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_batched_and_tokenized_prompts_match_single_ones(server):
    prompts = [STORY, "1, 2, 3,"]
    alone = [get_texts(complete(server, prompt, temperature=0))[0] for prompt in prompts]
    together = complete(server, prompts, temperature=0, n=2)
    assert get_texts(together) == [alone[0], alone[0], alone[1], alone[1]]
    assert [choice.index for choice in together.choices] == [0, 1, 2, 3]
    ids = [33, 28, 216, 34, 28, 216, 35, 28]
    assert get_texts(complete(server, ids, temperature=0, echo=True)) == [prompts[1] + alone[1]]
    assert (
        get_texts(complete(server, [ids] * 70, temperature=0, max_tokens=2)) == [alone[1][:2]] * 70
    )


def test_a_seed_makes_sampling_repeatable(server):
    first, again, other = (get_texts(complete(server, n=3, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and len(set(first)) == 3
    assert len(set(get_texts(complete(server, [STORY] * 3, temperature=1.5)))) == 3


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}, {"num_beams": 1}])
def test_filters_that_leave_one_token_match_greedy_decoding(server, extra):
    assert get_texts(complete(server, extra=extra)) == get_texts(complete(server, temperature=0))


def test_penalties_and_logit_bias_change_the_tokens(server):
    def tokens(**extra):
        prompt, extra = "red, blue, " * 5 + "red,", {"return_token_ids": True, **extra}
        return complete(server, prompt, extra, temperature=0, max_tokens=40).choices[0].token_ids

    plain = tokens()
    for name in ("frequency_penalty", "repetition_penalty"):
        assert len(set(tokens(**{name: 2}))) > len(set(plain))
    assert tokens(logit_bias={"500": 100}) == [500] * 40
    assert plain[0] not in tokens(logit_bias={str(plain[0]): -100})
    varied = [complete(server, temperature=0, max_tokens=60, presence_penalty=p) for p in (-2, 2)]
    assert len(set(get_texts(varied[0])[0].split())) < len(set(get_texts(varied[1])[0].split()))


def test_token_limits_and_the_context_decide_the_length(server):
    ends_at_once = {"logit_bias": {"2": 100}}
    for extra, count, reason in [
        ({}, 1, "stop"),
        ({"min_tokens": 5}, 6, "stop"),
        ({"ignore_eos": True}, 24, "length"),
    ]:
        answer = chat(server, extra=extra, **ends_at_once)
        assert (answer.usage.completion_tokens, answer.choices[0].finish_reason) == (count, reason)
    cut = complete(server, [500] * 505, {"ignore_eos": True}, max_tokens=10**6)
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (7, "length")


def test_beams_carry_scores_that_their_logprobs_add_up_to(server):
    answer = complete(server, extra={"num_beams": 5, "length_penalty": 0.5}, n=5, logprobs=1)
    scores = [choice.score for choice in answer.choices]
    assert scores == sorted(scores, reverse=True) and len(set(get_texts(answer))) == 5
    for choice in answer.choices:
        logprobs = choice.logprobs
        assert choice.score == pytest.approx(sum(logprobs.token_logprobs) / 16**0.5, abs=1e-4)
        for token, offset in zip(logprobs.tokens, logprobs.text_offset, strict=True):
            assert choice.text[offset:].startswith(token)


def test_concurrent_requests_of_mixed_widths_match_each_one_alone(server):
    def ask(extra):
        answer = complete(server, extra=extra, max_tokens=12)
        return [(choice.text, choice.model_extra) for choice in answer.choices]

    mix = [*({"num_beams": width} for width in (3, 1, 5, 64)), {"seed": 7, "n": 3}]
    alone = [ask(extra) for extra in mix]
    with ThreadPoolExecutor(len(mix) * 2) as pool:
        assert list(pool.map(ask, mix * 2)) == alone * 2
