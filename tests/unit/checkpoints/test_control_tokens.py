"""Which of a vocabulary's added tokens are control tokens."""

import json

import pytest

from berth.checkpoints.control_tokens import ControlTokens, read_control_tokens

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
MARKUP = ["<tool_response>", "[THINK]", "\u25c1think\u25b7", "\uff5cDSML\uff5c", '<|"|>', "]~b]"]
TEXT = ["    ", "\n\n", "<td>", "</div>", "word", "[]", "<<>>", "||"]


def test_added_tokens_count_if_they_are_special_or_markup():
    entries = [{"content": text, "special": False} for text in (*MARKUP, *TEXT)]
    entries.append({"content": "EOS", "special": True})
    assert ControlTokens.from_added_tokens(entries).texts == {*MARKUP, "EOS"}


def test_a_gguf_also_has_the_tokens_that_llama_cpp_knows_by_name():
    types = {"<bos>": CONTROL, "<think>": USER_DEFINED, "  ": USER_DEFINED}
    types |= dict.fromkeys(("</s>", "<|im_end|>", "<end_of_turn>", "<T>", "<|", "a"), NORMAL)
    tokens = ControlTokens.from_gguf(list(types), list(types.values()))
    assert tokens.texts == {"<bos>", "<think>", "</s>", "<|im_end|>", "<end_of_turn>"}


@pytest.mark.parametrize("keys", [("added_tokens", "model"), ("model", "added_tokens")])
def test_both_of_a_checkpoints_files_are_read(tmp_path, keys):
    parts = {"added_tokens": [{"content": "<a1>", "normalized": True}], "model": {"vocab": {}}}
    tokenizer = {"normalizer": {"type": "NFKC"}} | {key: parts[key] for key in keys}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = {"added_tokens_decoder": {"5": {"content": "<a2>"}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    tokens = read_control_tokens(tmp_path)
    assert (tokens.texts, tokens.load_normalizer()("\uff1c")) == ({"<a1>", "<a2>"}, "<")
