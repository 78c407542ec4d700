"""Writes a request's `structured_outputs` as GBNF, the only form that llama-server takes."""

import re
import warnings
from collections.abc import Iterable
from re import _parser as regex_parser  # type: ignore[attr-defined]
from typing import Any

from berth.engines.base.translate import PostJson
from berth.engines.llamacpp.gbnf import Grammar, GrammarError, check_grammar, escape, quote
from berth.engines.llamacpp.tokens import fetch_text, fetch_tokens
from berth.protocol.errors import FieldError
from berth.protocol.structured_output import TextConstraint

_MAX_GRAMMAR_TOKENS = 64
# As in JSON Schema's patterns, `\d`, `\w` and `\s` match only ASCII.
_CATEGORIES = {
    "DIGIT": "0-9",
    "WORD": "0-9A-Z_a-z",
    "SPACE": r"\x09-\x0d ",
    "NOT_DIGIT": r"\x01-/:-\U0010ffff",
    "NOT_WORD": r"\x01-/:-@\x5b-\x5e`{-\U0010ffff",
    "NOT_SPACE": r"\x01-\x08\x0e-\x1f!-\U0010ffff",
}
_ANCHORS = {0: ("AT_BEGINNING", "AT_BEGINNING_STRING"), -1: ("AT_END", "AT_END_STRING")}
_UNSUPPORTED_FEATURE = (
    "its regex has a lookaround, a backreference, a word boundary, an inner anchor, a possessive "
    "quantifier or a flag other than (?s), which GBNF cannot express"
)


def build_grammar(constraint: TextConstraint, param: str) -> Grammar:
    """Return the grammar, or raise FieldError for the field that the client calls `param`."""
    try:
        if constraint.grammar is not None:
            return check_grammar(constraint.grammar)
        if constraint.choice is not None:
            return check_grammar("root ::= " + " | ".join(map(quote, constraint.choice)))
        return check_grammar("root ::= " + _convert_regex(constraint.regex or ""))
    except GrammarError as error:
        raise _refuse(param, str(error)) from None


async def check_grammar_tokens(grammar: Grammar, param: str, post: PostJson) -> None:
    """Raise FieldError if the grammar names a token that the model does not have."""
    if len(grammar.tokens) > _MAX_GRAMMAR_TOKENS:
        raise _refuse(param, f"it names more than {_MAX_GRAMMAR_TOKENS} tokens")
    for token in sorted(grammar.tokens):
        if token.startswith("<["):
            await fetch_text(post, [int(token[2:-2])])  # This fails for an unknown id.
        elif len(await fetch_tokens(post, token, add_special=False)) != 1:
            raise _refuse(param, f"{token} is not a token of this model")


def _refuse(param: str, reason: str) -> FieldError:
    fix = "Correct it, or serve the model with --engine builtin."
    return FieldError(param, f"llama.cpp cannot apply this constraint, because {reason}. {fix}")


def _convert_regex(pattern: str) -> str:
    """Return a GBNF expression for the texts that match the whole pattern."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # Python only warns of sets such as `[[:alpha:]]`.
            parsed = regex_parser.parse(pattern)
        if parsed.state.flags & ~(re.UNICODE | re.ASCII | re.DOTALL | re.VERBOSE):
            raise GrammarError(_UNSUPPORTED_FEATURE)
        return _convert_sequence(parsed, bool(parsed.state.flags & re.DOTALL), {0, -1})
    except (re.error, Warning, OverflowError, RecursionError) as error:
        raise GrammarError(f"its regex is invalid ({error})") from None


def _convert_sequence(nodes: Iterable[Any], dot_all: bool, edges: set[int]) -> str:
    """`edges` has 0 if the sequence starts the text and -1 if it ends it, as anchors may."""
    items = list(nodes)
    for edge in edges:
        if items and str(items[edge][1]) in _ANCHORS[edge]:
            del items[edge]
    pieces = []
    for index, (operator, value) in enumerate(items):
        own_edges = {edge for edge in edges if edge % len(items) == index}
        pieces.append(_convert_node(str(operator), value, dot_all, own_edges))
    return " ".join(pieces) or '""'


def _convert_node(operator: str, value: Any, dot_all: bool, edges: set[int]) -> str:
    match operator:
        case "LITERAL":
            return quote(chr(value))
        case "NOT_LITERAL":
            return f"[^{escape(value)}]"
        case "ANY":
            return "." if dot_all else r"[^\n]"
        case "IN":
            return "[" + "".join(_convert_set_item(str(kind), item) for kind, item in value) + "]"
        case "BRANCH":
            return "(" + " | ".join(_convert_sequence(b, dot_all, edges) for b in value[1]) + ")"
        case "SUBPATTERN" if not (value[1] or value[2]):
            return _convert_sequence(value[3], dot_all, edges)
        case "MAX_REPEAT" | "MIN_REPEAT":  # Laziness does not change which whole texts match.
            low, high, nodes = value
            bounds = f"{low}," if high == regex_parser.MAXREPEAT else f"{low},{high}"
            return f"({_convert_sequence(nodes, dot_all, set())}){{{bounds}}}"
    raise GrammarError(_UNSUPPORTED_FEATURE)


def _convert_set_item(kind: str, value: Any) -> str:
    if kind == "RANGE":
        return f"{escape(value[0])}-{escape(value[1])}"
    if kind == "CATEGORY":
        return _CATEGORIES[str(value).removeprefix("CATEGORY_")]
    return "^" if kind == "NEGATE" else escape(value)
