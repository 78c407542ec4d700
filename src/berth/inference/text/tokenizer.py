"""A model's tokenizer, extended with the exact bytes of each token."""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

import tokenizers

from berth.protocol.errors import FieldError

# Keeps the control token that it stands in from being recognized, and is itself never encoded. It
# is all digits, so that no filter of a chat template changes it.
ESCAPE_MARK = str(10**23 + secrets.randbelow(10**23))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_COMPOSED_CHARS = 4  # Unicode normalization can merge this many characters into one.
# Encoding takes about a hundred times a text's size in memory, so a huge text is cut into pieces.
_PIECE_CHARS = 2**18
_CONTEXT_CHARS = 256  # The text on each side of a cut that is taken to affect the tokens there.
_CUT_CANDIDATE = re.compile(r"(?<=\S)\s|(?<=\w)\W")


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


def check_token_ids(token_ids: Iterable[int], vocab_size: int, field: str) -> None:
    """Raise FieldError if a client has sent an id that is outside the vocabulary."""
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            # Python refuses to format an integer with thousands of digits.
            subject = f"token id {token_id}" if abs(token_id) < 2**63 else "a token id"
            raise FieldError(field, f"{subject} is outside 0 to {vocab_size - 1}.")


def _find_cut(text: str, limit: int, encode: Callable[[str], list[int]]) -> tuple[int, str]:
    """Return an offset near `limit` that no token spans, and the text to encode before it."""
    if limit >= len(text):
        return len(text), ""
    boundaries = (m.start() for m in _CUT_CANDIDATE.finditer(text, limit, limit + _PIECE_CHARS))
    for cut in chain(islice(boundaries, 32), range(limit, limit + _CONTEXT_CHARS)):
        context = text[cut - _CONTEXT_CHARS : cut]
        before = encode(context)
        if encode(context + text[cut : cut + _CONTEXT_CHARS])[: len(before)] == before:
            return cut, context
    return limit, ""


def remove_marks(text: str) -> str:
    """Return an escaped text as the client wrote it."""
    return text.replace(ESCAPE_MARK, "")


class _MarkRemover:
    """A pre-tokenizer, in the form that the `tokenizers` library calls."""

    def pre_tokenize(self, splits: tokenizers.PreTokenizedString) -> None:
        splits.normalize(lambda text: text.replace(ESCAPE_MARK, ""))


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
        self.id_to_token: Callable[[int], str | None] = backend.id_to_token
        self.token_to_bytes: Callable[[int], bytes] = cache(self._compute_token_bytes)
        spaced_id = backend.token_to_id("\u2581a")
        self.adds_leading_space = spaced_id is not None and backend.decode([spaced_id]) == "a"
        longest = max(map(len, backend.get_vocab()), default=1)
        max_chars_per_token = longest * (_MAX_COMPOSED_CHARS if backend.normalizer else 1)
        self.max_chars_per_word = max(max_chars_per_token, 1024)

    def encode(
        self, text: str, *, add_special_tokens: bool, parse_special: bool = True
    ) -> list[int]:
        """Return a text's tokens. Without `parse_special`, the name of a special token is text."""
        if ESCAPE_MARK in text:
            return self._encode_escaped(text, add_special_tokens)
        backend = self._backend if parse_special else self._plain_backend
        # The batch call releases the GIL, and the backend's `encode` does not.
        (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def encode_pieces(
        self, text: str, *, add_special_tokens: bool, parse_special: bool = True
    ) -> Iterator[list[int]]:
        """Yield the tokens of `encode` a piece at a time, in memory that the text does not affect.

        Each piece is encoded after the end of the one before, so that it does not count as the
        start of a text. The tokens can differ from `encode`'s only in a run of over `_PIECE_CHARS`
        characters that has no word boundary.
        """
        if len(text) <= _PIECE_CHARS:
            yield self.encode(
                text, add_special_tokens=add_special_tokens, parse_special=parse_special
            )
            return
        encode = partial(self.encode, add_special_tokens=False, parse_special=parse_special)
        opening, closing = self.surrounding_ids if add_special_tokens else ([], [])
        yield opening
        start, context = 0, ""
        while start < len(text):
            end, next_context = _find_cut(text, start + _PIECE_CHARS, encode)
            yield encode(context + text[start:end])[len(encode(context)) :]
            start, context = end, next_context
        yield closing

    def encode_plain_text(self, text: str, *, starts_text: bool) -> Iterator[list[int]]:
        """Yield the pieces of a text that has no special tokens, and may be the rest of another."""
        # Any space that the tokenizer adds goes before the lead, which merges with nothing.
        lead = "\u263a" if self.adds_leading_space and not starts_text else ""
        pieces = self.encode_pieces(lead + text, add_special_tokens=False, parse_special=False)
        yield next(filter(None, pieces), [])[len(self.encode(lead, add_special_tokens=False)) :]
        yield from pieces

    @cached_property
    def surrounding_ids(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model puts before a text, and those that it puts after."""
        encoding = self._backend.encode("a")
        start = encoding.special_tokens_mask.index(0)
        end = start + encoding.special_tokens_mask.count(0)
        return encoding.ids[:start], encoding.ids[end:]

    def find_token_spans(self, text: str) -> list[tuple[int, int]]:
        """Return the range of characters that each token of a plain prompt covers."""
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=True)
        return list(encoding.offsets)

    def decode(self, token_ids: list[int]) -> str:
        (text,) = self._backend.decode_batch([token_ids], skip_special_tokens=False)
        return str(text)

    def detokenize_continuation(self, token_id: int, is_first: bool) -> bytes:
        """Return the bytes that a token adds to text that continues a prompt."""
        added = self._added_tokens.get(token_id)
        return b"" if added and added.special else self.token_to_bytes(token_id)

    def detokenize_message(self, token_id: int, is_first: bool) -> bytes:
        """Return the bytes that a token adds to a chat message, which has no leading space."""
        data = self.detokenize_continuation(token_id, is_first)
        return data.removeprefix(b" ") if is_first and self.adds_leading_space else data

    @cached_property
    def _plain_backend(self) -> tokenizers.Tokenizer:
        """A backend that reads the names of special tokens as text. It shares the vocabulary."""
        backend = self._copy_backend()
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _escaping_backend(self) -> tokenizers.Tokenizer:
        """A backend that removes `ESCAPE_MARK` after it has looked for the added tokens."""
        backend, pre_tokenizers = self._copy_backend(), tokenizers.pre_tokenizers
        steps = [pre_tokenizers.PreTokenizer.custom(_MarkRemover()), self._backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        return backend

    def _copy_backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(self._backend.model)
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(backend, step, getattr(self._backend, step))
        backend.add_tokens([token for _, token in sorted(self._added_tokens.items())])
        return backend

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        backend, token_ids = self._escaping_backend, []
        (encoding,) = backend.encode_batch([text], add_special_tokens=add_special_tokens)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self._added_tokens[token_id].content if token_id in self._added_tokens else ""
            if name and name not in (span := text[start:end]) and name in remove_marks(span):
                # The model's own vocabulary has this token too, and has merged its characters.
                token_ids += [each.id for char in name for each in backend.model.tokenize(char)]
            else:
                token_ids.append(token_id)
        return token_ids

    def _compute_token_bytes(self, token_id: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token_id)
        if piece is None:
            return b""
        if piece in self.special_token_ids:
            return piece.encode()
        if "ByteLevel" in self._decoder_types:
            alphabet = _build_byte_alphabet()
            if token_id in self._added_tokens or not all(char in alphabet for char in piece):
                return piece.encode()
            return b"".join(alphabet[char] for char in piece)
        if "ByteFallback" in self._decoder_types and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token of a text specially, so decode two and keep the second.
        return self.decode([token_id, token_id])[len(self.decode([token_id])) :].encode()
