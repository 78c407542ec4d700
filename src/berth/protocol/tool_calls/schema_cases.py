"""Says which values a tool's schema allows for an argument, for syntaxes that are not JSON."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jsonschema_rs

from berth.protocol.schema_algebra import CannotMergeError, UnionExpander, list_types_of
from berth.protocol.schema_references import extract_subschema
from berth.protocol.schema_repairs import list_types
from berth.protocol.schema_rewrites import rewrite_schema
from berth.protocol.structured_output import build_arguments_schema
from berth.utils.validation import Json

_JSON_TYPES = ["string", "number", "boolean", "null", "array", "object"]


class ComplexSchemaError(Exception):
    """A schema cannot be split into cases, or its cases cannot be written in some syntax."""

    def __init__(self, reason: str = "this model's tool calls cannot be constrained to it") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class ToolSchema:
    """The schema of a tool's arguments.

    A *case* is a schema with one `type`, and with no `$ref`, `const`, `anyOf` or `oneOf` at its
    top. Its `allOf` holds only further patterns. A value matches a schema if it matches one of the
    schema's cases.
    """

    source: Json
    is_strict: bool = False
    keeps_patterns: bool = True

    @classmethod
    def from_tool(cls, tool: Json) -> Self:
        return cls(build_arguments_schema(tool), bool(tool["function"].get("strict")))

    @cached_property
    def root(self) -> Json:
        return rewrite_schema(self.source, strict=self.is_strict, keep_patterns=self.keeps_patterns)

    def list_cases(self, node: object) -> list[Json]:
        """Return the cases of a part of the schema. Raises `ComplexSchemaError`."""
        try:
            alternatives = UnionExpander(self.root).expand(node)
        except CannotMergeError:
            raise ComplexSchemaError from None
        return [case for each in alternatives for case in _by_type(each)]

    def list_argument_cases(self, key: str) -> list[Json]:
        """Return the cases of one argument. If the schema does not say, it may have any type."""
        try:
            objects = self.list_cases(self.root)
            nodes = [each["properties"][key] for each in objects if key in each["properties"]]
            nodes = nodes or [each.get("additionalProperties", True) for each in objects]
            cases = self.list_cases({"anyOf": nodes})
        except ComplexSchemaError:
            cases = []
        return cases or self.list_cases(True)

    def matches(self, value: object, case: Json) -> bool:
        """Whether a value is valid. Under a case that is not a valid schema, its type decides."""
        try:
            validator = jsonschema_rs.Draft202012Validator(
                extract_subschema(case, self.root),
                pattern_options=jsonschema_rs.RegexOptions(),  # It takes linear time.
                retriever=_refuse_retrieval,
            )
            return bool(validator.is_valid(value))
        except ValueError:
            return case["type"] in list_types_of(value)


def _refuse_retrieval(uri: str) -> Json:
    raise ValueError(f"Berth does not fetch {uri}.")


def _by_type(node: Json) -> list[Json]:
    """Split a schema that has no unions or references into one case for each of its types."""
    cases = []
    for name in list_types(node.get("type", _JSON_TYPES)):
        case = node | {"type": name}
        if "enum" in node:
            case["enum"] = [value for value in node["enum"] if name in list_types_of(value)]
        if name == "object":
            case = {"properties": {}, "required": []} | case
        if case.get("enum", True):
            cases.append(case)
    return cases
