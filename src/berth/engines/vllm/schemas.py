"""Keeps a schema within what one of vLLM's grammar libraries compiles.

vLLM tries xgrammar, and then llguidance. If the schema has `patternProperties` it tries Outlines in
place of llguidance, and Outlines refuses most schemas.
"""

import re

from berth.protocol.schema_references import walk_schema
from berth.protocol.schema_rewrites import drop_key_patterns
from berth.utils.validation import Json

SCHEMA_ERROR = re.compile(
    rb"Failed to transform json schema|not supported by xgrammar|Invalid structural tag"
    rb"|json-schema:///|has multiple schemas|in the parameters of tool"
)


def fit_to_libraries(schema: Json) -> list[str]:
    """Edit a relaxed schema in place, and return the keywords that it has lost."""
    nodes = list(walk_schema(schema))
    for node in nodes:
        if "pattern" in node:  # xgrammar would enforce only the format, which zod makes looser.
            node.pop("format", None)
    maps = [node for node in nodes if "patternProperties" in node]
    if not (maps and any(map(_is_beyond_xgrammar, nodes))):
        return []
    for node in maps:
        drop_key_patterns(node)
    return ["patternProperties"]


def _is_beyond_xgrammar(node: Json) -> bool:
    keywords, patterns = node.keys(), node.get("patternProperties")
    return bool(
        keywords & {"multipleOf", "allOf"}
        or (keywords & {"pattern", "format"} and keywords & {"minLength", "maxLength"})
        or (isinstance(patterns, dict) and (len(patterns) > 1 or "properties" in node))
    )
