"""Structured output: writes a constraint as a Lark grammar, and compiles it with llguidance."""

import json
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.text.gbnf import GbnfError
from berth.inference.text.json_rules import build_json_rule
from berth.inference.text.text_constraints import write_lark
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.structured_output import MAX_TOOLS, TextConstraint
from berth.protocol.tool_calls.base import THINK_END, THINK_START, ToolCallFormat
from berth.protocol.tool_calls.formats import FALLBACK_FORMAT
from berth.utils.validation import Json

_MAX_CACHED_GRAMMARS = 16  # Caching pays because an agent sends the same tools in every turn.
# A shorter grammar cannot nest deeply enough to crash llguidance, whose own limits bound the rest.
_MAX_UNPROBED_CHARS = 2**13
_UNSATISFIABLE = "no JSON value satisfies it"
_BAD_TYPE = re.compile("Invalid type|type must be")
_BAD_KEYWORD = re.compile("^(Unimplemented|oneOf|min/maxProperties)|look-around|backreferences")
_TOO_COMPLEX = "it is too complex to compile. Make it smaller, or nest its parts less deeply"
# The parser runs for each character of a recursive GBNF grammar, which needs more than the default.
_LIMITS = LLParserLimits(step_max_items=2_000_000, verbose_errors=False)
# Forcing allows only one tokenization of fixed text, and so bans tokens that a grammar accepts.
_OPTIONS = '\n%llguidance {"no_forcing": true}'
_ANY_TEXT = r"/(?s:.*)/"


@dataclass(frozen=True)
class OutputConstraint:
    """What an output may be: optional reasoning, and then either tool calls or content.

    Attributes:
        schema: A JSON Schema for the content, which is enforced in full. None allows any text.
        text: A regular expression, choice or grammar for the content, in place of a schema.
        starts_in_reasoning: Whether the prompt has already opened the reasoning tag.
        allows_leading_space: Whether the output may start with a space, which is then dropped.
    """

    schema: Json | None = None
    text: TextConstraint | None = None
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


def _build_grammar(
    constraint: OutputConstraint,
    json_rule: Callable[[Json, bool], str],
    think_id: int | None = None,
) -> str:
    """Return the Lark grammar of every output that satisfies the constraint.

    The content of a `text` constraint is left to a second grammar, which is named `text`.
    """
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
    if constraint.text and think_id is not None:
        # As text, the tag could swallow the start of content that only begins as it does.
        del rules["think[lazy]"]
        rules["think"] = f"<[{think_id}]>"
    bodies, schema = [], constraint.schema
    if constraint.tools:
        rules |= constraint.tool_call_format.grammar_rules(
            constraint.tools,
            json_rule,
            after_text=not constraint.requires_tool_call and schema is None,
            allow_bare=constraint.allows_bare_calls,
            allow_parallel=constraint.allows_parallel_calls,
        )
        bodies.append("calls")
    if not constraint.requires_tool_call:
        rules["content"] = "@text" if constraint.text else _ANY_TEXT
        if schema is not None:
            rules["content"] = json_rule(schema, True)
        bodies.append("content")
    rules["body"] = " | ".join(bodies)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items()) + _OPTIONS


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
        """Tokenize the bytes of a prefill. The tokens must decode to exactly those bytes."""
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
        self._think_id = tokenizer.token_to_id(THINK_START)
        self._get_matcher = lru_cache(_MAX_CACHED_GRAMMARS)(self._build_matcher)
        self._get_error = lru_cache(MAX_TOOLS)(self._find_error)

    def compile(self, constraint: OutputConstraint, written: str = "") -> GrammarState | None:
        """Return the grammar's state after `written`, or None if no output can begin with that.

        Raises `ApiError` if the constraint cannot be enforced.
        """
        field = "tools" if constraint.tools else "response_format"
        field = "structured_outputs" if constraint.text else field
        if not self._eos_ids:
            raise FieldError(field, "this model has no end token, which constrained output needs.")
        if constraint.text:
            matcher = self._compile_text(constraint, constraint.text)
        else:
            matcher = self._compile_schemas(constraint)
        if isinstance(matcher, str):
            raise FieldError(field, f"cannot be used: {matcher}.")
        matcher = matcher.deep_copy()
        token_ids = self._llguidance_tokenizer.tokenize_str(written) if written else []
        if token_ids and matcher.try_consume_tokens(token_ids) < len(token_ids):
            return None
        return GrammarState(matcher)

    def _compile_text(self, constraint: OutputConstraint, text: TextConstraint) -> LLMatcher | str:
        try:
            lark = write_lark(text, self._tokenizer.token_to_id, self._eos_ids)
        except GbnfError as error:
            return f"it is not valid GBNF: {error}"
        grammars = [{"name": "text", "lark_grammar": lark + _OPTIONS}]
        if constraint.allows_reasoning or constraint.starts_in_reasoning:
            outer = _build_grammar(constraint, build_json_rule, self._think_id)
            grammars.insert(0, {"lark_grammar": outer})
        matcher = self._get_matcher(json.dumps({"grammars": grammars}))
        return "no text satisfies it" if matcher == _UNSATISFIABLE else matcher

    def _compile_schemas(self, constraint: OutputConstraint) -> LLMatcher | str:
        matcher = self._get_matcher(_build_grammar(constraint, build_json_rule))
        if not isinstance(matcher, str) or matcher == _TOO_COMPLEX:
            return matcher
        # Compile each schema on its own, to loosen it, or else to name the one at fault.
        parts = {f"tools[{i}]": OutputConstraint(tools=[t]) for i, t in enumerate(constraint.tools)}
        if constraint.schema is not None:
            parts["response_format"] = replace(constraint, tools=(), requires_tool_call=False)
        for path, part in parts.items():
            if problem := self._get_error(_build_grammar(part, self._build_usable_rule)):
                fix = " Change it, or set strict to false." if _BAD_KEYWORD.search(problem) else ""
                error = FieldError(path, f"its schema cannot be used: {problem}.{fix}")
                error.param = path.partition("[")[0]
                raise error
        return self._get_matcher(_build_grammar(constraint, self._build_usable_rule))

    def _build_usable_rule(self, schema: Json, strict: bool) -> str:
        """Return a rule for as much of a schema as compiles, or for all of a strict one."""
        for keep_patterns in (True, False):
            rule = build_json_rule(schema, strict, keep_patterns)
            # As in OpenAI's API, a type that does not exist is refused in any tool.
            if strict or not (error := self._get_error(f"start: {rule}")) or _BAD_TYPE.match(error):
                return rule
        return build_json_rule({"type": "object"}, strict)

    @cached_property
    def _llguidance_tokenizer(self) -> LLTokenizer:
        """Build llguidance's vocabulary on first use: it takes up to a second and tens of MB."""
        eos_ids, vocab_size = self._eos_ids, self._vocab_size
        adapter = _TokenizerAdapter(self._tokenizer, vocab_size, eos_ids[0], self._visible_ids)
        return LLTokenizer(TokenizerWrapper(adapter), eos_token=eos_ids)

    def _build_matcher(self, grammar: str) -> LLMatcher | str:
        """Return a grammar's matcher, or else the reason why there is none."""
        if len(grammar) > _MAX_UNPROBED_CHARS:
            command = [sys.executable, "-P", "-m", "berth.inference.text.grammar_probe"]
            if subprocess.run(command, input=grammar.encode(), capture_output=True).returncode:
                return _TOO_COMPLEX
        matcher = LLMatcher(self._llguidance_tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # This detects a grammar that allows no first token.
        return _describe_error(matcher.get_error()) if matcher.is_error() else matcher

    def _find_error(self, grammar: str) -> str | None:
        return matcher if isinstance(matcher := self._build_matcher(grammar), str) else None


def _describe_error(error: str) -> str:
    """Return llguidance's message without its listing of a grammar that the client never wrote."""
    if error.startswith("NoExtension"):
        return _UNSATISFIABLE
    if "Too many items" in error:
        return "it has too many ways to match the same text. Make its alternatives overlap less"
    message = re.split(r"\n +[0-9]+ \| |\n<non-verbose", error)[0]
    message = re.sub(r"^(at )?[0-9]+\([0-9]+\): (failed to compile JSON schema: )?", "", message)
    if "regex parse error" in message:  # It quotes the expression before it names the problem.
        message = "a regular expression is not valid: " + message.rpartition("error: ")[2]
    return " ".join(message.split())[:300]
