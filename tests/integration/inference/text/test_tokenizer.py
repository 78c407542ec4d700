"""Detokenizing with a real byte-level vocabulary, one token at a time."""

import pytest

from berth.checkpoints.store import open_checkpoint
from berth.inference.text.tokenizer import Tokenizer

TEXT = " Hello  wörld 🙂\n\t日本語 a <think> a"


@pytest.fixture
def tokenizer(smollm):
    return Tokenizer(open_checkpoint(smollm).tokenizer())


def test_a_message_has_its_exact_text_without_special_tokens(tokenizer):
    token_ids = tokenizer.encode(f"{TEXT}<|im_end|>", add_special_tokens=False)
    pieces = [
        tokenizer.detokenize_message(token_id, i == 0) for i, token_id in enumerate(token_ids)
    ]
    assert b"".join(pieces).decode() == TEXT
    assert tokenizer.token_to_bytes(token_ids[-1]) == b"<|im_end|>"


def test_every_tokens_bytes_match_the_librarys_decoding(tokenizer):
    for i in range(49152):
        assert tokenizer.token_to_bytes(i).decode(errors="replace") == tokenizer.decode([i])
    assert tokenizer.token_to_bytes(10**6) == b""


def test_a_tokenizer_files_truncation_setting_is_ignored(folder):
    backend = open_checkpoint(folder).tokenizer()
    backend.enable_truncation(4)
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(open_checkpoint(folder).tokenizer())
    assert len(tokenizer.encode("a" * 9, add_special_tokens=False)) == 9
