"""Structured output: writes a constraint as a Lark grammar, and compiles it with llguidance."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.tool_calls.base import THINK_END, THINK_START, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

_MAX_CACHED_GRAMMARS = 16  # Caching pays because an agent sends the same tools in every turn.
_ANY_TEXT = r"/(?s:.*)/"
# This is enough white space to indent with. With no bound, a weak model writes nothing else.
_JSON_WHITESPACE = r" |\n[ \t]{0,20}"


@dataclass(frozen=True)
class OutputConstraint:
    """What an output may be: optional reasoning, and then either tool calls or content.

    Attributes:
        schema: A JSON Schema for the content. None allows any text.
        starts_in_reasoning: Whether the prompt has already opened the reasoning tag.
        allows_leading_space: Whether the output may start with a space, which is then dropped.
    """

    schema: Json | None = None
    tools: Sequence[Json] = ()
    tool_call_format: ToolCallFormat = FALLBACK_FORMAT
    requires_tool_call: bool = False
    allows_parallel_calls: bool = True
    allows_reasoning: bool = False
    starts_in_reasoning: bool = False
    allows_leading_space: bool = False

    @property
    def allows_bare_calls(self) -> bool:
        """Whether a call may omit its opening tag. Beside a schema, it would look like content."""
        is_unambiguous = self.requires_tool_call or self.schema is None
        return self.tool_call_format.allows_bare_calls and is_unambiguous


def _build_grammar(constraint: OutputConstraint) -> str:
    """Return the Lark grammar of every output that satisfies the constraint."""
    after_think_tag = r"thought /[ \n]{1,2}/? body"
    starts = ['" "? body' if constraint.allows_leading_space else "body"]
    if constraint.allows_reasoning:
        starts.append(f"think {after_think_tag}")
    # A lazy rule ends at its first match, so it wins over free text that matches as well.
    rules = {
        "start": after_think_tag if constraint.starts_in_reasoning else " | ".join(starts),
        "think[lazy]": rf"/\s?/ {json.dumps(THINK_START)}",
        "thought[lazy]": f"{_ANY_TEXT} {json.dumps(THINK_END)}",
    }
    bodies, schema = [], constraint.schema
    if constraint.tools:
        rules |= constraint.tool_call_format.grammar_rules(
            constraint.tools,
            _build_json_rule,
            after_text=not constraint.requires_tool_call and schema is None,
            allow_bare=constraint.allows_bare_calls,
            allow_parallel=constraint.allows_parallel_calls,
        )
        bodies.append("calls")
    if not constraint.requires_tool_call:
        rules["content"] = _ANY_TEXT if schema is None else _build_json_rule(schema, strict=True)
        bodies.append("content")
    rules["body"] = " | ".join(bodies)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _build_json_rule(schema: Json, strict: bool) -> str:
    """Return a rule for a schema. Unless it is strict, unenforceable keywords are ignored."""
    options = {
        "whitespace_pattern": _JSON_WHITESPACE,
        "lenient": not strict,
        "coerce_one_of": not strict,
    }
    return "%json " + json.dumps(schema | {"x-guidance": options})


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

    def compile(self, constraint: OutputConstraint, written: str = "") -> GrammarState | None:
        """Return the grammar's state after `written`, or None if no output can begin with that.

        Raises `ApiError` if the constraint cannot be enforced.
        """
        matcher = self._find_matcher(constraint).deep_copy()
        token_ids = self._llguidance_tokenizer.tokenize_str(written) if written else []
        if token_ids and matcher.try_consume_tokens(token_ids) < len(token_ids):
            return None
        return GrammarState(matcher)

    def _find_matcher(self, constraint: OutputConstraint) -> LLMatcher:
        if not self._eos_ids:
            field = "tools" if constraint.tools else "response_format"
            raise FieldError(field, "this model has no end token, which constrained output needs.")
        if not (matcher := self._get_matcher(_build_grammar(constraint))).is_error():
            return matcher

        # Compile each schema on its own, so that the error can name the one at fault.
        parts = {f"tools[{i}]": OutputConstraint(tools=[t]) for i, t in enumerate(constraint.tools)}
        if constraint.schema is not None:
            parts["response_format"] = OutputConstraint(constraint.schema)
        results = (
            (path, self._build_matcher(_build_grammar(part))) for path, part in parts.items()
        )
        path, matcher = next((each for each in results if each[1].is_error()), ("tools", matcher))
        error = FieldError(path, f"its schema cannot be used: {_describe_error(matcher)}.")
        error.param = path.partition("[")[0]
        raise error

    @cached_property
    def _llguidance_tokenizer(self) -> LLTokenizer:
        """Build llguidance's vocabulary on first use: it takes up to a second and tens of MB."""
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
