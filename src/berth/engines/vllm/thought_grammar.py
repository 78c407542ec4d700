"""Lets a model finish its reasoning before a constrained answer, without a reasoning parser.

vLLM applies a constraint from the first token unless it has such a parser. An xgrammar structural
tag can describe the whole reply instead: any text up to the end of the thought, then the answer.
"""

import json
import re

from berth.engines.base.install import Version
from berth.engines.vllm import versions
from berth.protocol.reasoning import ReasoningFormat
from berth.protocol.structured_output import get_response_schema
from berth.utils.validation import Json

# xgrammar ignores or misreads these, so vLLM gives a plain schema that has one to another backend.
# It does not inspect a schema inside a structural tag.
_UNENFORCED_KEYWORDS = frozenset(
    {"multipleOf", "uniqueItems", "contains", "propertyNames", "patternProperties", "allOf"}
)
_LENGTH_KEYWORDS = frozenset({"minLength", "maxLength"})
_UNSUPPORTED_PATTERN = re.compile(r"\(\?<?[=!]|\\[bBpP1-9]")
_SPACE = {"type": "regex", "pattern": r"\n{0,2}"}
_CONSTRAINING_FIELDS = frozenset(("structured_outputs", "response_format", "tools"))


class TagSupport:
    """Whether one model's vLLM can enforce structural tags, which only xgrammar has.

    Most releases keep the backend that their first constrained request needed. Once a request may
    have chosen another on some replica, a tag could fail, and so none is sent again.
    """

    def __init__(self, version: Version = (), *, has_own_backend: bool = False) -> None:
        self.is_usable = version >= versions.NESTED_STRUCTURAL_TAGS and not has_own_backend
        self._keeps_first_backend = version < versions.BACKEND_PER_REQUEST

    def observe(self, body: Json) -> None:
        """Take note of a request that is about to be sent."""
        if self.is_usable and self._keeps_first_backend and body.keys() & _CONSTRAINING_FIELDS:
            constraint = body.get("structured_outputs", {})
            tools = body.get("tools") if body.get("tool_choice") == "required" else None
            schemas = [body.get("response_format"), tools, {"pattern": constraint.get("regex")}]
            self.is_usable = "grammar" not in constraint and _is_enforced(schemas)


def read_answer_format(body: Json) -> Json | None:
    """Return a body's constraint as part of a structural tag, if it has one that fits in a tag."""
    if (schema := get_response_schema(body.get("response_format", {"type": "text"}))) is not None:
        return {"type": "json_schema", "json_schema": schema} if _is_enforced(schema) else None
    constraint = body.get("structured_outputs", {})
    if choices := constraint.get("choice"):
        strings = [{"type": "const_string", "value": choice} for choice in choices]
        return {"type": "or", "elements": strings} if all(choices) else None
    if (pattern := constraint.get("regex")) and not _UNSUPPORTED_PATTERN.search(pattern):
        return {"type": "regex", "pattern": pattern}
    return None


def allow_thought(body: Json, answer: Json, reasoning: ReasoningFormat, is_open: bool) -> Json:
    """Return a body in which a thought precedes `answer`. It is optional unless it `is_open`."""
    start = "" if is_open else reasoning.start
    thought = {"type": "tag", "begin": start, "content": {"type": "any_text"}, "end": reasoning.end}
    header = reasoning.content_starts[0] if reasoning.content_starts else ""
    reply = _in_order(thought, reasoning.separator + header or _SPACE, answer)
    if not is_open:
        reply = {"type": "or", "elements": [reply, _in_order(header, answer)]}
    tag = json.dumps({"type": "structural_tag", "format": reply})
    body = {key: value for key, value in body.items() if key != "response_format"}
    return body | {"structured_outputs": {"structural_tag": tag}}


def _in_order(*parts: Json | str) -> Json:
    elements = [
        {"type": "const_string", "value": p} if isinstance(p, str) else p for p in parts if p
    ]
    return {"type": "sequence", "elements": elements}


def _is_enforced(schema: object) -> bool:
    """Whether xgrammar enforces all of a schema. A property named like a keyword counts as one."""
    if isinstance(schema, list):
        return all(map(_is_enforced, schema))
    if not isinstance(schema, dict):
        return True
    keys, pattern = schema.keys(), schema.get("pattern")
    if keys & _UNENFORCED_KEYWORDS or (keys & {"pattern", "format"} and keys & _LENGTH_KEYWORDS):
        return False
    if isinstance(pattern, str) and _UNSUPPORTED_PATTERN.search(pattern):
        return False
    return all(map(_is_enforced, schema.values()))
