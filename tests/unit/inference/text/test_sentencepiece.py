"""Detokenizing with a SentencePiece vocabulary, one token at a time."""

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from berth.inference.text.tokenizer import Tokenizer

TEXT = "Hello  wörld 🙂\n\t日本語 a <think> a"
DECODERS = [
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)],
    [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()],
]


def make_tokenizer(decoder_steps):
    """Build a tokenizer like Llama 2's and Mistral's, with a space marker and byte fallback."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "l", "ll"]
    merges = [("▁", "a"), ("l", "l")]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(decoder_steps)
    backend.add_special_tokens(["<s>"])
    backend.add_tokens(["<think>"])
    return Tokenizer(backend)


@pytest.mark.parametrize("decoder_steps", DECODERS)
def test_the_leading_space_is_kept_in_a_continuation_but_not_in_a_message(decoder_steps):
    tokenizer = make_tokenizer(decoder_steps)
    token_ids = tokenizer.encode(f"{TEXT}<s>", add_special_tokens=False)
    continuation, message = (
        b"".join(detokenize(token_id, i == 0) for i, token_id in enumerate(token_ids)).decode()
        for detokenize in (tokenizer.detokenize_continuation, tokenizer.detokenize_message)
    )
    assert (continuation, message) == (f" {TEXT}", TEXT)
