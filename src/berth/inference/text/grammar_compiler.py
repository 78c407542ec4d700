"""Compiles output constraints against one model's vocabulary, with llguidance."""

import re
from collections.abc import Collection
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.text.grammar import OutputConstraint, build_grammar
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError

_MAX_CACHED_GRAMMARS = 16  # An agent sends the same tools in every turn.


class _TokenizerAdapter:
    """Presents a `Tokenizer` through the interface that llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_id: int, visible_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_id
        self.tokens = [tokenizer.token_to_bytes(i) for i in range(vocab_size)]
        special_ids = tokenizer.special_token_ids.values()
        self.special_token_ids = [i for i in special_ids if i < vocab_size and i not in visible_ids]
        self._special_ids = set(self.special_token_ids)
        self._id_by_byte = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenize bytes that a grammar forces. The tokens must decode to exactly those bytes."""
        # Some tokenizers put a space before every text. Encode after a newline, and then drop it.
        for prefix in ("", "\n"):
            encoded = self._tokenizer.encode(prefix + data.decode(), add_special_tokens=False)
            for num_dropped in range(3 if prefix else 1):
                token_ids = encoded[num_dropped:]
                decoded = b"".join(map(self._tokenizer.token_to_bytes, token_ids))
                if decoded == data and self._special_ids.isdisjoint(token_ids):
                    return token_ids
        return [self._id_by_byte[byte] for byte in data if byte in self._id_by_byte]


class GrammarCompiler:
    """Compiles constraints, and caches the most recent ones.

    A grammar's output ends with one of `eos_ids`. A grammar can match the special tokens in
    `visible_ids` by their text, and allows no other special token.
    """

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: set[int], visible_ids: set[int]
    ) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids, self._visible_ids = sorted(eos_ids), visible_ids
        self._get_matcher = lru_cache(_MAX_CACHED_GRAMMARS)(self._build_matcher)

    def compile(self, constraint: OutputConstraint) -> GrammarState:
        """Return the grammar's initial state. Raises `ApiError` if it cannot be enforced."""
        if not self._eos_ids:
            field = "tools" if constraint.tools else "response_format"
            raise FieldError(field, "this model has no end token, which constrained output needs.")
        if not (matcher := self._get_matcher(build_grammar(constraint))).is_error():
            return GrammarState(matcher.deep_copy())

        # Compile each schema on its own, so that the error can name the one at fault.
        parts = {f"tools[{i}]": OutputConstraint(tools=[t]) for i, t in enumerate(constraint.tools)}
        if constraint.schema is not None:
            parts["response_format"] = OutputConstraint(constraint.schema)
        results = ((path, self._build_matcher(build_grammar(part))) for path, part in parts.items())
        path, matcher = next((each for each in results if each[1].is_error()), ("tools", matcher))
        error = FieldError(path, f"its schema cannot be used: {_describe_error(matcher)}.")
        error.param = path.partition("[")[0]
        raise error

    @cached_property
    def _llguidance_tokenizer(self) -> LLTokenizer:
        """It is built on first use, since that takes up to a second and tens of megabytes."""
        eos_ids, vocab_size = self._eos_ids, self._vocab_size
        adapter = _TokenizerAdapter(self._tokenizer, vocab_size, eos_ids[0], self._visible_ids)
        return LLTokenizer(TokenizerWrapper(adapter), eos_token=eos_ids)

    def _build_matcher(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._llguidance_tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # This detects a grammar that allows no first token.
        return matcher


def _describe_error(matcher: LLMatcher) -> str:
    """Return llguidance's message without its listing of a grammar that the client never wrote."""
    if (error := matcher.get_error()).startswith("NoExtension"):
        return "no JSON value satisfies it"
    message = re.split(r"\n +[0-9]+ \| |\n<non-verbose", error)[0]
    message = re.sub(r"^at [0-9]+\([0-9]+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.split())[:300]
