"""Writes a JSON Schema as a rule of an llguidance grammar."""

import json

from berth.protocol.schema_rewrites import rewrite_schema
from berth.utils.validation import Json

# This is enough white space to indent with. With no bound, a weak model writes nothing else.
JSON_WHITESPACE = r" |\n[ \t]{0,20}"


def build_json_rule(schema: Json, strict: bool, keep_patterns: bool = True) -> str:
    """Return a rule for a schema. Unless it is strict, unenforceable keywords are ignored."""
    options = {
        "whitespace_pattern": JSON_WHITESPACE,
        "json_allow_general_unicode_escapes": True,  # It still refuses a lone surrogate.
        "lenient": not strict,
        "coerce_one_of": not strict,
    }
    schema = rewrite_schema(schema, strict=strict, keep_patterns=keep_patterns)
    return "%json " + json.dumps(schema | {"x-guidance": options})
