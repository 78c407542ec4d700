"""The tokens of long texts and of fill-in-the-middle prompts, and the replies to /tokenize."""

import asyncio
import json

import pytest

from berth.inference.entrypoints.tokenization import write_text, write_tokens
from berth.inference.text import tokenizer as tokenizer_module
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.tokenization import TokenizeRequest
from tests.support.replay import END, make_sentencepiece_backend

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"]
STARCODER = [token.replace("|", "") for token in QWEN]
CODE_LLAMA = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
FILES = [{"filename": "x.py", "text": "X"}]


def tokenize(model, **fields):
    return json.loads(asyncio.run(write_tokens(TokenizeRequest(**fields), model.tokenizer)))


def spell(model, token_ids):
    return [model.tokenizer.id_to_token(token_id) for token_id in token_ids]


@pytest.mark.parametrize("parse_special", [True, False])
@pytest.mark.parametrize("unit", ["a b  ab\n<s> é a", "a<s>", "ab"])
def test_a_text_in_pieces_has_the_tokens_of_the_whole(
    make_replayer, monkeypatch, unit, parse_special
):
    model, text = make_replayer(backend=make_sentencepiece_backend()), unit * 700
    whole = model.tokenizer.encode(text, add_special_tokens=True, parse_special=parse_special)
    monkeypatch.setattr(tokenizer_module, "_PIECE_CHARS", 301)
    reply = tokenize(model, prompt=text, parse_special=parse_special, return_token_strs=True)
    assert reply == {"tokens": whole, "count": len(whole), "token_strs": spell(model, whole)}


def test_tokenize_gives_pieces_and_can_read_special_tokens_as_text(make_replayer):
    model = make_replayer(words=["word"])
    assert tokenize(model) == {"tokens": [], "count": 0}
    assert tokenize(model, prompt="é<s>", with_pieces=True)["pieces"] == [[0xC3], [0xA9], "<s>"]
    plain = tokenize(model, prompt="<s>word", parse_special=False)["tokens"]
    assert spell(model, plain) == ["<", "s", ">", "word"]


def test_detokenize_writes_special_tokens_and_refuses_unknown_ids(make_replayer):
    model = make_replayer()
    assert json.loads(write_text(model.encode("é<s>"), model.tokenizer, 259)) == {"prompt": "é<s>"}
    for token_id in (-1, 259, 10**5000):
        with pytest.raises(ApiError) as caught:
            write_text([1, token_id], model.tokenizer, 259)
        assert (caught.value.status, caught.value.param) == (400, "tokens")


def test_a_prompt_is_counted_exactly_unless_it_is_far_too_long(make_replayer):
    model, counts = make_replayer(), []
    for size in (70_000, 2**23):
        with pytest.raises(ContextLengthError) as caught:
            model.prepare(prompt="a " * (size // 2))
        counts.append(caught.value.prompt_tokens)
    assert counts[0] == 70_000 and caught.value.context_tokens < counts[1] < 2**20


@pytest.mark.parametrize(("skip", "text"), [(True, "ab"), (False, "a<s>b")])
def test_special_tokens_are_written_out_on_request(make_replayer, skip, text):
    model = make_replayer()
    assert model.reply(model.prepare(skip_special_tokens=skip), "a<s>b") == {"content": text}


@pytest.mark.parametrize(
    ("words", "files", "prompt"),
    [
        (QWEN, [], "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"),
        (QWEN[:3], FILES, "<|fim_prefix|>X\n\na<|fim_suffix|>b<|fim_middle|>"),
        (
            QWEN,
            FILES,
            "<|repo_name|>project\n<|file_sep|>x.py\nX<|file_sep|>file\n"
            "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>",
        ),
        (
            STARCODER,
            FILES,
            "<repo_name>project<file_sep>x.py\nX<file_sep><fim_prefix>file\na<fim_suffix>b<fim_middle>",
        ),
        (["[PREFIX]", "[SUFFIX]"], [], "[SUFFIX]b[PREFIX]a"),
    ],
)
def test_each_family_gets_its_own_fim_prompt(make_replayer, words, files, prompt):
    model = make_replayer(words=words)
    request = model.prepare(prompt="a", suffix="b", input_extra=files)
    assert request.prompt_token_ids == model.encode(prompt)
    assert request.params.stop_token_ids == set(model.encode([*words, END]))


def test_code_llama_has_a_space_before_the_prefix_and_none_before_the_suffix(make_replayer):
    model = make_replayer(backend=make_sentencepiece_backend(CODE_LLAMA))
    request = model.prepare(prompt="a", suffix="b a")
    expected = ["<s>", "▁<PRE>", "▁a", "▁<SUF>", "b", "▁a", "▁<MID>"]
    assert spell(model, request.prompt_token_ids) == expected
    assert model.reply(request, ["▁b"]) == {"content": " b"}
    assert model.tokenizer.token_to_id("▁<EOT>") in request.params.stop_token_ids


def test_a_special_tokens_name_in_the_code_stays_text(make_replayer):
    model = make_replayer(words=QWEN)
    token_ids = model.prepare(prompt="<s>", fill_in_middle=True).prompt_token_ids
    assert spell(model, token_ids) == [QWEN[0], "<", "s", ">", *QWEN[1:3]]


def test_a_suffix_is_refused_without_fim_tokens(make_replayer):
    with pytest.raises(ApiError, match="fill-in-the-middle") as caught:
        make_replayer().prepare(suffix="b")
    assert caught.value.param == "suffix"
