"""Compiles grammars against one model's vocabulary."""

from collections.abc import Collection
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.text.grammar import OutputConstraint, complaint, lark
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError

_KEPT_GRAMMARS = 16  # an agent sends the same tools in every turn


class _Vocabulary:
    """In the form that llguidance reads. Of the control tokens, only `visible` ones are text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int, visible: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        controls = tokenizer.control_tokens.values()
        self.special_token_ids = [t for t in controls if t < size and t not in visible]
        self._specials = set(self.special_token_ids)
        self._of_byte = {data[0]: t for t, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for bytes that a grammar forces. They must spell exactly those."""
        for before in ("", "\n"):  # some tokenizers begin every text with a space
            tokens = self._tokenizer.encode(before + data.decode(), add_special_tokens=False)
            for start in range(3 if before else 1):
                rest = tokens[start:]
                spelt = b"".join(map(self._tokenizer.token_bytes, rest))
                if spelt == data and self._specials.isdisjoint(rest):
                    return rest
        return [self._of_byte[byte] for byte in data if byte in self._of_byte]


class Guidance:
    def __init__(
        self, tokenizer: Tokenizer, size: int, ends: Collection[int], visible: Collection[int]
    ) -> None:
        self._tokenizer, self._size = tokenizer, size
        self._ends, self._visible = sorted(ends), visible
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def guide(self, shape: OutputConstraint) -> GrammarState:
        """Raises ApiError for a schema that cannot be enforced."""
        if not self._ends:
            field = "tools" if shape.tools else "response_format"
            raise FieldError(field, "needs a model that has an end token, and this one names none.")
        if not (matcher := self._compiled(lark(shape))).is_error():
            return GrammarState(matcher.deep_copy())
        parts = {
            f"tools[{i}]": OutputConstraint(tools=[tool]) for i, tool in enumerate(shape.tools)
        }
        parts |= {} if shape.schema is None else {"response_format": OutputConstraint(shape.schema)}
        culprits = ((field, self._compile(lark(part))) for field, part in parts.items())
        field, matcher = next((c for c in culprits if c[1].is_error()), ("tools", matcher))
        error = FieldError(field, f"its schema cannot be used: {complaint(matcher.get_error())}.")
        error.param = field.partition("[")[0]
        raise error

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        """Made at first use, as it takes up to a second and tens of megabytes."""
        words = _Vocabulary(self._tokenizer, self._size, self._ends[0], self._visible)
        return LLTokenizer(TokenizerWrapper(words), eos_token=self._ends)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # which finds out a grammar with no first token
        return matcher
