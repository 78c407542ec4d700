"""Runs the parsers and the grammars of replies without a model."""

import json
import random
from functools import cache

import numpy as np
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from berth.inference.text.grammar import GrammarCompiler
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.markup import split_parts
from berth.protocol.reasoning import REASONING_FORMATS
from berth.protocol.tool_calls.formats import TOOL_CALL_FORMATS


def merge_deltas(deltas):
    """Return the reasoning, the content, and each call's name and the text of its arguments."""
    calls = []
    for function in (call["function"] for delta in deltas for call in delta.get("tool_calls", ())):
        if "name" in function:
            calls.append([function["name"], ""])
        calls[-1][1] += function["arguments"]
    texts = ("".join(d.get(key) or "" for d in deltas) for key in ("reasoning_content", "content"))
    return (*texts, calls)


def parse_pieces(syntax, pieces):
    """Return `merge_deltas` of a stream, and its finish reason if the model stopped by itself."""
    parser = syntax.make_parser()
    deltas = [parser.parse_delta(piece, last=False) for piece in pieces]
    deltas.append(parser.parse_delta("", last=True))
    return (*merge_deltas(deltas), parser.finish_reason("stop"))


def parse_everywhere(syntax, text):
    """Return the reasoning, content and decoded calls, which no way of cutting the text changes."""
    parser = syntax.make_parser()
    whole = (*merge_deltas([parser.parse_message(text)]), parser.finish_reason("stop"))
    assert parse_pieces(syntax, text) == whole
    for cut in range(1, len(text)):
        assert parse_pieces(syntax, [text[:cut], text[cut:]]) == whole, cut
    reasoning, content, calls, finish_reason = whole
    assert finish_reason == ("tool_calls" if calls else "stop")
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


class Grammars:
    """Compiles constraints for a vocabulary that has every byte and every format's tags."""

    def __init__(self):
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Backend(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        backend.add_special_tokens(["<eos>"])
        markup = (text for each in (*TOOL_CALL_FORMATS, *REASONING_FORMATS) for text in each.markup)
        tags = {part for text in markup for part in split_parts(text) if part[0] in "<["}
        # A random walk would hardly ever spell an end that has several parts.
        tags |= {getattr(each.arguments, "end", "") for each in TOOL_CALL_FORMATS}
        backend.add_tokens(sorted(tag for tag in tags if len(tag) > 1 and "$" not in tag))
        self.tokenizer, self._eos_id = Tokenizer(backend), backend.token_to_id("<eos>")
        self.vocab_size = backend.get_vocab_size()
        self.compile = GrammarCompiler(
            self.tokenizer, self.vocab_size, {self._eos_id}, set()
        ).compile
        # A walk ends sooner if it likes what closes a value.
        texts = [self.tokenizer.token_to_bytes(i) for i in range(self.vocab_size)]
        closes = [
            t in b"\"'}])," or t.startswith((b"</", b'<|"', b"<|close", b"<eos")) for t in texts
        ]
        self._weights = np.array(
            [60 if c else 1 if t.isascii() else 0.05 for c, t in zip(closes, texts, strict=True)]
        )

    def accepts(self, constraint, text):
        """Whether the text is a complete output."""
        state = self.compile(constraint, text)
        return state is not None and bool(self._list_allowed(state)[self._eos_id])

    def walk(self, constraint, seed, max_tokens=1500):
        """Return a random output, or None if it does not end in time. Dead ends raise an error."""
        state, generator, output = self.compile(constraint), random.Random(seed), b""
        for _ in range(max_tokens):
            weights = self._weights * self._list_allowed(state)
            (token_id,) = generator.choices(range(self.vocab_size), cum_weights=weights.cumsum())
            if token_id == self._eos_id:
                return output.decode()
            state, output = (
                state.advance(token_id),
                output + self.tokenizer.token_to_bytes(token_id),
            )
        return None

    def _list_allowed(self, state):
        bits = np.frombuffer(state.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, bitorder="little")[: self.vocab_size]


get_grammars = cache(Grammars)
