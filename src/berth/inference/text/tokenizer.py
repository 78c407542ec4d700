"""A model's tokenizer, extended with the exact bytes of each token."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_COMPOSED_CHARS = 4  # Unicode normalization can merge this many characters into one.
_COUNTING_PIECE_CHARS = 2**18
_MAX_TOKENS_PER_CUT = 256  # Cutting a text in the middle of a word adds fewer tokens than this.


@cache
def _build_byte_alphabet() -> dict[str, bytes]:
    """Map the characters of a byte-level vocabulary to the bytes that they stand for.

    A printable byte is written as itself, and the others as characters from U+0100 upward.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    code_points = {byte: byte for byte in printable} | dict(enumerate(others, 0x100))
    return {chr(code_point): bytes([byte]) for code_point, byte in code_points.items()}


def _list_decoder_types(state: dict[str, Any]) -> set[str]:
    return {state["type"]}.union(*map(_list_decoder_types, state.get("decoders", [])))


class Tokenizer:
    """Wraps a Hugging Face tokenizer, so that an output can be detokenized one token at a time.

    Attributes:
        special_token_ids: The ids of the special tokens, by text. They add no text to an output.
        token_to_bytes: Returns a token's bytes, which may be part of a character. An id that only
            pads the model's vocabulary has none.
        adds_leading_space: Whether every text is encoded with a space in front, which decoding
            removes again. SentencePiece models do this.
        max_chars_per_word: A bound on the characters in one word or one run of white space.
    """

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        decoder_state = json.loads(backend.decoder.__getstate__()) if backend.decoder else None
        self._decoder_types = _list_decoder_types(decoder_state) if decoder_state else set()
        self._added_tokens = backend.get_added_tokens_decoder()
        self.special_token_ids: dict[str, int] = {
            token.content: i for i, token in self._added_tokens.items() if token.special
        }
        self.token_to_id: Callable[[str], int | None] = backend.token_to_id
        self.token_to_bytes: Callable[[int], bytes] = cache(self._compute_token_bytes)
        spaced_id = backend.token_to_id("\u2581a")
        self.adds_leading_space = spaced_id is not None and backend.decode([spaced_id]) == "a"
        longest = max(map(len, backend.get_vocab()), default=1)
        self._max_chars_per_token = longest * (_MAX_COMPOSED_CHARS if backend.normalizer else 1)
        self.max_chars_per_word = max(self._max_chars_per_token, 1024)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, and the backend's `encode` does not.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def is_surely_longer(self, text: str, num_tokens: int) -> bool:
        """Return True if `text` has more than `num_tokens` tokens. It may miss a close case.

        Encoding takes about a hundred times a text's size in memory, so a huge text is counted in
        pieces, and only until it has passed the limit.
        """
        if len(text) > num_tokens * self._max_chars_per_token:
            return True
        if len(text) <= max(_COUNTING_PIECE_CHARS, num_tokens):
            return False
        count = 0
        for start in range(0, len(text), _COUNTING_PIECE_CHARS):
            piece = text[start : start + _COUNTING_PIECE_CHARS]
            count += len(self.encode(piece, add_special_tokens=False)) - _MAX_TOKENS_PER_CUT
            if count > num_tokens:
                return True
        return False

    def detokenize_continuation(self, token_id: int, is_first: bool) -> bytes:
        """Return the bytes that a token adds to text that continues a prompt."""
        added = self._added_tokens.get(token_id)
        return b"" if added and added.special else self.token_to_bytes(token_id)

    def detokenize_message(self, token_id: int, is_first: bool) -> bytes:
        """Return the bytes that a token adds to a chat message, which has no leading space."""
        data = self.detokenize_continuation(token_id, is_first)
        return data.removeprefix(b" ") if is_first and self.adds_leading_space else data

    def _compute_token_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if "ByteLevel" in self._decoder_types:
            alphabet = _build_byte_alphabet()
            if token_id in self._added_tokens or not all(char in alphabet for char in piece):
                return piece.encode()
            return b"".join(alphabet[char] for char in piece)
        if "ByteFallback" in self._decoder_types and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token of a text specially, so decode two and keep the second.
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()
