"""Simplifies the tools that are not strict, once an engine or a template has failed on them.

The model reads these schemas in its prompt, so they are sent as they are until that happens.
"""

import re
from collections.abc import Callable

from berth.protocol.errors import ApiError
from berth.protocol.schema_references import (
    ASSERTIONS,
    BOUNDS,
    COUNTS,
    extract_subschema,
    walk_schema,
)
from berth.protocol.schema_rewrites import drop_key_patterns
from berth.protocol.structured_output import build_arguments_schema
from berth.utils.validation import Json

_PORTABLE_KEYWORDS = frozenset(
    ("type", "const", "enum", "anyOf", "$ref", "items", "prefixItems", "format")
) | {"properties", "required", "additionalProperties"}
# Every library compiles an anchored pattern without `(?`, class escapes or long repetitions.
_SIMPLE_PATTERN = re.compile(r"\^(?!.*(\(\?|\\[^.\\]|\d{3}|[*+?}]\?|[^\[]\^|\$.|\)[*+{])).*\$")
_MAX_PATTERN_CHARS = 256
_MAX_COUNT = 256
_MAX_BOUND = 2**53
_MAX_PROPERTIES = 256


def simplify_tools(tools: list[Json], finish: Callable[[Json], Json] = dict) -> list[Json]:
    """Limit the parameters of each tool that is not strict to what every grammar library compiles.

    `finish` rewrites each simplified schema for one engine.
    """
    simplified = []
    for index, tool in enumerate(tools):
        if not tool["function"].get("strict"):
            schema = build_arguments_schema(tool)
            for node in walk_schema(schema):
                _simplify(node)
            # vLLM puts the definitions of all the tools together, so their names must differ.
            schema = finish(extract_subschema(schema, schema, prefix=f"tool{index}-"))
            tool = tool | {"function": tool["function"] | {"parameters": schema}}
        simplified.append(tool)
    return simplified


def unusable_schema_error(engine: str) -> ApiError:
    """Return the error for a schema that an engine has refused in its grammar library's words."""
    return ApiError(
        f"{engine}, which runs this model, cannot compile the schema of response_format or of a "
        "strict tool. Check its types, patterns and references, or make it smaller."
    )


def _simplify(node: Json) -> None:
    drop_key_patterns(node)
    if "enum" in node and not isinstance(node.get("default", ""), str):
        del node["default"]  # gpt-oss's template adds it to a string.
    if "allOf" in node:  # These parts could not be merged, and together may allow other keys.
        node.pop("additionalProperties", None)
    if len(node.get("properties", ())) > _MAX_PROPERTIES:
        node |= {"properties": {}, "required": [], "additionalProperties": True}
    for keyword in node.keys() & ASSERTIONS - _PORTABLE_KEYWORDS:
        if not _is_small(keyword, node[keyword]):
            del node[keyword]


def _is_small(keyword: str, value: object) -> bool:
    """Return whether a keyword is a limit or a pattern that is simple enough to keep."""
    if keyword == "pattern":
        return len(str(value)) < _MAX_PATTERN_CHARS and bool(_SIMPLE_PATTERN.fullmatch(str(value)))
    if not isinstance(value, int) or keyword.endswith("Properties"):
        return False
    return (
        value < _MAX_COUNT if keyword in COUNTS else keyword in BOUNDS and abs(value) < _MAX_BOUND
    )
