"""Echo, prompt log probabilities and stop reasons, from a fake executor to the response's JSON."""

import asyncio
import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from berth.inference.core.engine import EngineCore
from berth.inference.entrypoints.logprobs import LogprobFormatter
from berth.inference.entrypoints.responses import ChatWriter, CompletionWriter
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.requests import ChatRequest, CompletionRequest
from berth.protocol.sse import parse_events
from tests.support.engines import FakeExecutor, make_request, run_requests

PIECES = ["<s>", "</s>", "▁", "a", "b", "▁a", "<0x61>", "<0xC3>", "<0xA9>"]
# Whatever came before, the best token is "a", then the byte that also spells "a", and then "b".
LOGITS = np.array([-9, -8, -7, 3, 1, -6, 2, -5, -4])
LOGPROBS = (LOGITS - np.logaddexp.reduce(LOGITS)).tolist()
MESSAGES = [{"role": "user", "content": "ab"}]


def make_tokenizer():
    """Build a tokenizer like Llama 2's, which adds <s> and a space, and also normalizes."""
    vocab = {piece: i for i, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.add_special_tokens(PIECES[:2])
    return Tokenizer(backend)


TOKENIZER = make_tokenizer()


def ask(logit_bias=(), **fields):
    """Return the response's body, or a stream's list of chunks."""
    is_chat = "messages" in fields
    request = (ChatRequest if is_chat else CompletionRequest)(**{"max_tokens": 2} | fields)
    engine_requests = [
        make_request(
            TOKENIZER.encode(each, add_special_tokens=True) if isinstance(each, str) else each,
            detokenize=TOKENIZER.detokenize_continuation,
            stop=tuple(request.stop),
            stop_token_ids=frozenset([1, *request.stop_token_ids]),
            top_logprobs=request.num_top_logprobs,
            prompt_logprobs=request.num_prompt_logprobs,
            logit_bias=dict(logit_bias),
            **request.model_dump(include={"max_tokens", "n", "num_beams", "stream"}),
        )
        for each in (["ab"] if is_chat else request.prompt)
    ]
    writer = (ChatWriter if is_chat else CompletionWriter)(request, engine_requests, "m", TOKENIZER)
    results = run_requests(EngineCore(FakeExecutor(lambda _: LOGITS), 64), engine_requests)

    async def outputs():
        for index, result in enumerate(results):
            for output in result:
                yield index, output

    async def write():
        return b"".join([piece async for piece in writer.write(outputs())])

    data = asyncio.run(write())
    if request.stream:
        return [json.loads(event) for event in parse_events(data) if event.startswith(b"{")]
    return json.loads(data)


@pytest.mark.parametrize(
    ("prompt", "echoed", "offsets"),
    [
        ("ab a", "ab a", [0, 0, 1, 2]),
        ("aé</s>b", "aé</s>b", [0, 0, 1, 1, 2, 6]),
        ("ae\u0301b", "ae\u0301b", [0, 0, 1, 1, 3]),
        ([5, 7, 8, 1, 4], "aé</s>b", [0, 1, 1, 2, 6]),
        ([0, 5, 7, 4], "<s> a\ufffdb", [0, 3, 5, 6]),
        ([4], "b", [0]),
    ],
)
def test_echo_gives_each_token_its_place_in_the_text(prompt, echoed, offsets):
    (choice,) = ask(prompt=prompt, echo=True, logprobs=0)["choices"]
    assert choice["text"] == echoed + "aa"
    assert choice["logprobs"]["text_offset"] == [*offsets, len(echoed), len(echoed) + 1]
    assert {len(each) for each in choice["logprobs"].values()} == {len(offsets) + 2}


def test_an_offset_includes_the_space_that_a_tokenizer_trims_from_a_span():
    vocab = {"a": 0, "Ġ": 1, "Ġa": 2}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [("Ġ", "a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.decoder = decoders.ByteLevel()
    echo = LogprobFormatter(Tokenizer(backend)).format_echo("a  a a", [0, 1, 2, 2], [], 0)
    assert echo["text_offset"] == [0, 1, 2, 4]


def test_echo_lists_the_better_of_two_tokens_with_the_same_text():
    (choice,) = ask(prompt=[0, 3, 6, 7], echo=True, logprobs=1, max_tokens=0)["choices"]
    logprobs, best = choice["logprobs"], pytest.approx(LOGPROBS[3])
    assert logprobs["tokens"] == ["<s>", "a", "a", "bytes:\\xc3"]
    assert logprobs["token_logprobs"] == pytest.approx([None, *(LOGPROBS[i] for i in (3, 6, 7))])
    partial = {"a": best, "bytes:\\xc3": pytest.approx(LOGPROBS[7])}
    assert logprobs["top_logprobs"] == [None, {"a": best}, {"a": best}, partial]
    assert choice["finish_reason"] == "length" and "prompt_logprobs" not in choice


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}, {"max_tokens": 0}])
def test_a_stream_of_several_prompts_and_choices_adds_up_to_the_body(search):
    fields = {"prompt": ["ab", "b aé"], "n": 2, "echo": True, "logprobs": 1, "prompt_logprobs": 3}
    body, chunks = ask(**fields | search), ask(**fields | search, stream=True)
    assert [each["text"][:2] for each in body["choices"]] == ["ab", "ab", "b ", "b "]
    assert body["usage"]["completion_tokens"] == 4 * search.get("max_tokens", 2)
    for choice in body["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(each["text"] for each in own) == choice["text"]
        for name, values in choice["logprobs"].items():
            assert [value for each in own for value in each["logprobs"][name]] == values
        assert max(map(len, choice["logprobs"]["top_logprobs"][1:])) == 2
        first, *later = (each.get("prompt_logprobs") for each in own)
        assert first == choice["prompt_logprobs"] and not any(later)


def test_prompt_logprobs_have_ranks_and_belong_to_a_choice_or_to_a_whole_chat():
    def entry(token_id, rank, text):
        logprob = pytest.approx(LOGPROBS[token_id])
        return {str(token_id): {"logprob": logprob, "rank": rank, "decoded_token": text}}

    best = entry(3, 1, "a")
    expected = [None, entry(5, 6, " a") | best, entry(4, 3, "b") | best]
    (choice,) = ask(prompt="ab", prompt_logprobs=1)["choices"]
    assert (choice["prompt_logprobs"], choice["text"], choice["logprobs"]) == (expected, "aa", None)
    assert [next(iter(each)) for each in choice["prompt_logprobs"][1:]] == ["5", "4"]
    assert ask(messages=MESSAGES, prompt_logprobs=1)["prompt_logprobs"] == expected
    chunks = ask(messages=MESSAGES, prompt_logprobs=1, n=2, stream=True)
    assert [each["prompt_logprobs"] for each in chunks if "prompt_logprobs" in each] == [expected]


def test_a_reply_with_too_many_prompt_logprobs_is_refused():
    with pytest.raises(FieldError) as caught:
        ask(prompt=[3] * 2000, n=128, echo=True, logprobs=20)
    assert (caught.value.param, caught.value.code) == ("logprobs", "limit_exceeded")


@pytest.mark.parametrize(
    ("fields", "stop_reason"),
    [
        ({}, None),
        ({"stop": ["b", "aa"]}, "aa"),
        ({"stop_token_ids": [3]}, 3),
        ({"logit_bias": {1: 99}}, None),
        ({"logit_bias": {1: 99}, "stop": ["</s>"]}, "</s>"),
    ],
)
def test_stop_reason_names_what_the_request_stops_at(fields, stop_reason):
    for prompt in ({"prompt": "a"}, {"messages": MESSAGES}):
        for body in (ask(**prompt, **fields), ask(**prompt, **fields, stream=True)[-1]):
            assert body["choices"][0]["stop_reason"] == stop_reason


def test_a_chat_stream_can_open_with_the_prompts_token_count():
    options = {"include_usage": True, "continuous_usage_stats": True}
    first, *_, last = ask(messages=MESSAGES, stream=True, stream_options=options)
    assert first["usage"] == {"prompt_tokens": 3, "completion_tokens": 0, "total_tokens": 3}
    assert last["usage"]["total_tokens"] == 5
