"""Structured output: compiles the grammar of a constraint with llguidance."""

import dataclasses
import json
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from berth.inference.sampling.grammar_state import GrammarState
from berth.inference.text.gbnf import GbnfError
from berth.inference.text.lark import OPTIONS
from berth.inference.text.reply_rules import TEXT_GRAMMAR, OutputConstraint, write_reply_grammar
from berth.inference.text.text_constraints import write_lark
from berth.inference.text.tokenizer import Tokenizer
from berth.protocol.errors import FieldError
from berth.protocol.schema_repairs import find_mistake
from berth.protocol.schema_rewrites import relax_schema
from berth.protocol.structured_output import MAX_TOOLS, TextConstraint
from berth.protocol.tool_calls.schema_cases import ComplexSchemaError, ToolSchema
from berth.utils.validation import Json

_MAX_CACHED_GRAMMARS = 16  # Caching pays because an agent sends the same tools in every turn.
# A shorter grammar cannot nest deeply enough to crash llguidance, whose own limits bound the rest.
_MAX_UNPROBED_CHARS = 2**13
_UNSATISFIABLE = "no JSON value satisfies it"
_LIMIT_ERROR = re.compile("(?i)too (big|large|many|complex)|fuel|limit|max is|failed to generate")
_TOO_COMPLEX = "it is too complex to compile. Make it smaller, or nest its parts less deeply"
_ANY_ARGUMENTS = ToolSchema({"type": "object"})
# The defaults are too low for a recursive GBNF grammar, whose parser runs for each character, and
# for a hundred tools or thousands of cases. `GrammarState` limits the time that the masks take.
_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    step_max_items=2_000_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)


@dataclass(frozen=True)
class _CacheKey:
    """Makes a constraint hashable. Its `repr` keeps the order of a schema's properties."""

    text: str
    constraint: OutputConstraint = dataclasses.field(compare=False)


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
        self._get_matcher = lru_cache(_MAX_CACHED_GRAMMARS)(self._compile_constraint)
        self._get_error = lru_cache(MAX_TOOLS)(self._find_error)

    def compile(self, constraint: OutputConstraint, written: str = "") -> GrammarState | None:
        """Return the grammar's state after `written`, or None if no output can begin with that.

        Raises `ApiError` if the constraint cannot be enforced.
        """
        field = "tools" if constraint.tools else "response_format"
        field = "structured_outputs" if constraint.text else field
        if not self._eos_ids:
            raise FieldError(field, "this model has no end token, which constrained output needs.")
        key = _CacheKey(repr(constraint), constraint)
        if _has_failed(matcher := self._get_matcher(key)):
            self._get_matcher.cache_clear()
            matcher = self._get_matcher(key)
        if isinstance(matcher, str):
            raise FieldError(field, f"cannot be used: {matcher}.")
        matcher = matcher.deep_copy()
        token_ids = self._llguidance_tokenizer.tokenize_str(written) if written else []
        if token_ids and matcher.try_consume_tokens(token_ids) < len(token_ids):
            return None
        return GrammarState(matcher)

    def _compile_constraint(self, key: _CacheKey) -> LLMatcher | str:
        if text := key.constraint.text:
            return self._compile_text(key.constraint, text)
        return self._compile_schemas(key.constraint)

    def _compile_text(self, constraint: OutputConstraint, text: TextConstraint) -> LLMatcher | str:
        try:
            lark = write_lark(text, self._tokenizer.token_to_id, self._eos_ids)
        except GbnfError as error:
            return f"it is not valid GBNF: {error}"
        grammars = [{"name": TEXT_GRAMMAR, "lark_grammar": lark + OPTIONS}]
        if reasoning := constraint.reasoning_format:
            start_id = self._tokenizer.token_to_id(reasoning.start)
            grammars.insert(0, {"lark_grammar": write_reply_grammar(constraint, (), start_id)})
        matcher = self._build_matcher(json.dumps({"grammars": grammars}))
        return "no text satisfies it" if matcher == _UNSATISFIABLE else matcher

    def _compile_schemas(self, constraint: OutputConstraint) -> LLMatcher | str:
        schemas = [ToolSchema.from_tool(tool) for tool in constraint.tools]
        if not isinstance(matcher := self._try_schemas(constraint, schemas), str):
            return matcher
        if matcher != _TOO_COMPLEX:  # Otherwise each attempt might take the probe's whole time.
            # Compile each schema on its own, to loosen it, or else to name the one at fault.
            alone = OutputConstraint(constraint.schema)
            if alone.schema is not None and (problem := self._find_problem(alone, [])):
                raise _refuse_schema("response_format", alone.schema, problem)
            schemas = [self._find_usable_schema(constraint, index) for index in range(len(schemas))]
            matcher = self._try_schemas(constraint, schemas)
        loosest = [schema if schema.is_strict else _ANY_ARGUMENTS for schema in schemas]
        if isinstance(matcher, str) and loosest != schemas:
            return self._try_schemas(constraint, loosest)
        return matcher

    def _try_schemas(
        self, constraint: OutputConstraint, schemas: list[ToolSchema]
    ) -> LLMatcher | str:
        try:
            return self._build_matcher(write_reply_grammar(constraint, schemas))
        except ComplexSchemaError as error:
            return str(error)

    def _find_problem(self, constraint: OutputConstraint, schemas: list[ToolSchema]) -> str | None:
        try:
            return self._get_error(write_reply_grammar(constraint, schemas))
        except ComplexSchemaError as error:
            return str(error)

    def _find_usable_schema(self, constraint: OutputConstraint, index: int) -> ToolSchema:
        """Return as much of a tool's schema as compiles, or all of a strict one."""
        tool = constraint.tools[index]
        alone = OutputConstraint(tools=[tool], tool_call_format=constraint.tool_call_format)
        whole = ToolSchema.from_tool(tool)
        if not (problem := self._find_problem(alone, [whole])):
            return whole
        if whole.is_strict:
            raise _refuse_schema(f"tools[{index}]", tool["function"].get("parameters", {}), problem)
        looser = replace(whole, keeps_patterns=False)
        return _ANY_ARGUMENTS if self._find_problem(alone, [looser]) else looser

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


def _has_failed(matcher: LLMatcher | str) -> bool:
    """Whether an earlier request exceeded a limit of the lexer, which a matcher's copies share."""
    if isinstance(matcher, str):
        return False
    (copy := matcher.deep_copy()).compute_bitmask()
    return copy.is_error()


def _refuse_schema(path: str, schema: Json, problem: str) -> FieldError:
    """Name the keyword at fault, if there is one, in place of llguidance's `problem`."""
    if mistake := find_mistake(schema):
        problem = mistake
    elif keywords := ", ".join(relax_schema(schema)[1]):
        problem = f"a grammar cannot enforce its {keywords}. Change it, or set strict to false"
    error = FieldError(path, f"its schema cannot be used: {problem}.")
    error.param = path.partition("[")[0]
    return error


def _describe_error(error: str) -> str:
    """Return llguidance's message without its listing of a grammar that the client never wrote."""
    if error.startswith("NoExtension"):
        return _UNSATISFIABLE
    if "Too many items" in error:
        return "it has too many ways to match the same text. Make its alternatives overlap less"
    message = re.split(r"\n +[0-9]+ \| |\n<non-verbose", error)[0]
    message = re.sub(r"^(at )?[0-9]+\([0-9]+\): (failed to compile JSON schema: )?", "", message)
    if message.startswith("Unsatisfiable schema"):
        return f"{_UNSATISFIABLE} ({message.partition(': ')[2].splitlines()[0][:200]})"
    if "regex parse error" in message:  # It quotes the expression before it names the problem.
        message = "a regular expression is not valid: " + message.rpartition("error: ")[2]
    elif _LIMIT_ERROR.search(message):
        return "it is too large for a grammar. Give it fewer alternatives, or lower its bounds"
    return " ".join(message.split())[:300]
