import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from berth.inference.text.tokenizer import Tokenizer

TEXT = "Hello  wörld 🙂\n\t日本語 a <think> a"


def sentencepiece(folder, decoder):
    """As Llama 2's and Mistral's are built: pieces with a space mark, and bytes for the rest."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "l", "ll"]
    merges = [("▁", "a"), ("l", "l")]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(decoder)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def spell(speller, tokens):
    return b"".join(speller(token, i == 0) for i, token in enumerate(tokens)).decode()


def test_byte_level_tokens_spell_their_text(smollm):
    tokenizer = Tokenizer(smollm)
    tokens = tokenizer.encode(f" {TEXT}<|im_end|>", add_special_tokens=False)
    assert spell(tokenizer.spell_message, tokens) == f" {TEXT}"
    assert tokenizer.token_bytes(tokens[-1]) == b"<|im_end|>"
    assert tokenizer.token_bytes(10**6) == b""
    for token in range(49152):
        assert tokenizer.token_bytes(token).decode(errors="replace") == tokenizer.decode([token])


@pytest.mark.parametrize(
    "decoder",
    [
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ],
        [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()],
    ],
)
def test_sentencepiece_keeps_its_space_only_after_a_prompt(tmp_path, decoder):
    tokenizer = sentencepiece(tmp_path, decoder)
    tokens = tokenizer.encode(f"{TEXT}<s>", add_special_tokens=False)
    assert spell(tokenizer.spell_continuation, tokens) == f" {TEXT}"
    assert spell(tokenizer.spell_message, tokens) == TEXT
