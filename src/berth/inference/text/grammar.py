"""Writes the grammar that constrains an output to a schema or to tool calls.

Grammars are in llguidance's dialect of Lark.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from berth.protocol.tool_calls import FALLBACK_FORMAT, THINK_END, THINK_START, ToolCallFormat
from berth.utils.validation import Json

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


def build_grammar(constraint: OutputConstraint) -> str:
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
