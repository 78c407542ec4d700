"""A checkpoint's tokenizer, and the exact bytes of each token."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import tokenizers

from berth.checkpoints.checkpoint import TOKENIZER_FILE
from berth.utils.files import damaged_file_error, read_text

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Unicode normalisation can join this many characters into one.
_MOST_COMPOSED = 4
_PIECE_CHARACTERS = 2**18
_TOKENS_FOR_A_CUT = 256  # more than cutting a word in two can add


@cache
def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level tokenizers write a printable byte as itself, and the rest from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    letters = {byte: byte for byte in printable} | dict(enumerate(others, 0x100))
    return {chr(letter): bytes([byte]) for letter, byte in letters.items()}


def _decoder_types(state: dict[str, Any]) -> set[str]:
    return {state["type"]}.union(*map(_decoder_types, state.get("decoders", [])))


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / TOKENIZER_FILE
        text = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise damaged_file_error(path, error) from error
        self._inner.no_truncation()
        self._inner.no_padding()
        decoder = self._inner.decoder
        self._decoders = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        self._added = self._inner.get_added_tokens_decoder()
        # They have no text in an answer.
        self.control_tokens: dict[str, int] = {
            added.content: token for token, added in self._added.items() if added.special
        }
        self._bytes: dict[int, bytes] = {}
        # SentencePiece models begin every text with a space, which decoding takes off again.
        spaced = self._inner.token_to_id("\u2581a")
        self.opens_with_space = spaced is not None and self._inner.decode([spaced]) == "a"

        longest = max(map(len, self._inner.get_vocab()), default=1)
        self._most_characters_per_token = longest * (
            _MOST_COMPOSED if self._inner.normalizer else 1
        )
        self.most_characters_per_word = max(self._most_characters_per_token, 1024)  # or white space

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def is_far_longer(self, text: str, tokens: int) -> bool:
        """Encoding takes a hundred times a text's size, so a huge one is counted in pieces."""
        if len(text) > tokens * self._most_characters_per_token:
            return True
        if len(text) <= max(_PIECE_CHARACTERS, tokens):
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            count += len(self.encode(piece, add_special_tokens=False)) - _TOKENS_FOR_A_CUT
            if count > tokens:
                return True
        return False

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, skip_special_tokens=False))

    def token_id(self, text: str) -> int | None:
        token: int | None = self._inner.token_to_id(text)
        return token

    def token_bytes(self, token: int) -> bytes:
        """May be part of a character. Empty for the ids that only pad a model's vocabulary."""
        data = self._bytes.get(token)
        if data is None:
            data = self._bytes[token] = self._look_up(token)
        return data

    def spell_continuation(self, token: int, first: bool) -> bytes:
        """A token's bytes in text that goes on from the prompt. Control tokens have none."""
        added = self._added.get(token)
        return b"" if added and added.special else self.token_bytes(token)

    def spell_message(self, token: int, first: bool) -> bytes:
        """The same, in text that stands alone."""
        data = self.spell_continuation(token, first)
        return data.removeprefix(b" ") if first and self.opens_with_space else data

    def _look_up(self, token: int) -> bytes:
        piece: str | None = self._inner.id_to_token(token)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoders:
            alphabet = _byte_alphabet()
            if token in self._added or not all(letter in alphabet for letter in piece):
                return piece.encode()
            return b"".join(alphabet[letter] for letter in piece)
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token specially, so read the second of two.
        return self.decode([token, token])[len(self.decode([token])) :].encode()
