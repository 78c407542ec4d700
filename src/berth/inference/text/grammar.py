"""The grammar that holds an answer to a schema or to its tools, in llguidance's Lark."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from berth.protocol.structured_output import Json, build_arguments_schema
from berth.protocol.tool_calls.formats import HERMES, THINK_END, THINK_START, ToolCallFormat

_TEXT = r"/(?s:.*)/"
_GAP = r"/[ \n]{1,2}/?"
# Enough to indent with. Left unbounded, a weak model writes white space until its limit.
_JSON_SPACE = r" |\n[ \t]{0,20}"


@dataclass(frozen=True)
class OutputConstraint:
    """What an answer may be."""

    schema: Json | None = None
    tools: Sequence[Json] = ()
    form: ToolCallFormat = HERMES
    must_call: bool = False
    several_calls: bool = True
    may_think: bool = False
    begins_thinking: bool = False  # the prompt has opened the tag
    may_lead_with_space: bool = False  # which is not part of the message

    @property
    def may_be_bare(self) -> bool:
        """Beside a schema, a call with no opener could not be told from the answer."""
        return self.form.may_be_bare and (self.must_call or self.schema is None)


def lark(shape: OutputConstraint) -> str:
    """A lazy rule ends where it first matches, and so wins over free text that also does."""
    thought = f"thought {_GAP} body"
    starts = ['" "? body' if shape.may_lead_with_space else "body"]
    starts += [f"think {thought}"] * shape.may_think
    rules = {
        "start": thought if shape.begins_thinking else " | ".join(starts),
        "think[lazy]": rf"/\s?/ {_quoted(THINK_START)}",
        "thought[lazy]": f"{_TEXT} {_quoted(THINK_END)}",
    }
    bodies = []
    if shape.tools:
        rules |= _call_rules(shape)
        bodies.append("calls")
    if not shape.must_call:
        rules["answer"] = _TEXT if shape.schema is None else _json(shape.schema, exact=True)
        bodies.append("answer")
    rules["body"] = " | ".join(bodies)
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(shape: OutputConstraint) -> dict[str, str]:
    form, rules = shape.form, {}
    in_text = not shape.must_call and shape.schema is None
    calls, bare = [], []
    for index, tool in enumerate(shape.tools):
        head, function = form.head_for(tool["function"]["name"]), tool["function"]
        rules[f"arguments{index}"] = _json(
            build_arguments_schema(tool), exact=function.get("strict")
        )
        rest = f"arguments{index} {_quoted(form.tail)}"
        calls.append(f"{_quoted(head)} {rest}")
        if shape.may_be_bare:
            # In free text it must take every spacing that the reader of calls would.
            parts = re.findall(r'"[^"]*"|\S', head) if in_text else [head.rstrip()]
            space = r" /\s*/ " * in_text
            rules[f"bare{index}[lazy]"] = "".join(space + _quoted(part) for part in parts)
            bare.append(f'bare{index} " "? {rest}')
    rules["call"] = " | ".join(calls)
    rules["opener[lazy]"] = f"{_TEXT if in_text else ''} {_quoted(form.opener)}"
    lead = f'" "? {_quoted(form.lead)}' if form.lead else ""
    rules["first"] = " | ".join([f"opener {lead} call", *bare])
    more = f"({_quoted(form.separator)} call)*" if shape.several_calls else ""
    rules["calls"] = f"first {more} {_quoted(form.ending)}"
    return rules


def _quoted(text: str) -> str:
    return json.dumps(text) if text else ""


def _json(schema: Json, *, exact: bool | None) -> str:
    """Unless it must be exact, keywords that cannot be enforced are passed over."""
    options = {"whitespace_pattern": _JSON_SPACE, "lenient": not exact, "coerce_one_of": not exact}
    return "%json " + json.dumps(schema | {"x-guidance": options})


def complaint(error: str) -> str:
    """llguidance's message, without its listing of a grammar that the client never wrote."""
    if error.startswith("NoExtension"):
        return "no JSON value satisfies it"
    message = re.split(r"\n +[0-9]+ \| |\n<non-verbose", error)[0]
    message = re.sub(r"^at [0-9]+\([0-9]+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.split())[:300]
