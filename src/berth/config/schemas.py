"""The JSON Schemas of recipe and deployment files, for editors and linters."""

from collections.abc import Iterable
from typing import Any

from berth.config import recipes
from berth.config.options import OPTIONS
from berth.protocol.requests import ChatRequest
from berth.protocol.sampling_fields import STANDARD_RANGES
from berth.utils.validation import Json

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_STRING = {"type": "string"}
_STRINGS = {"type": ["string", "array"], "items": _STRING}
_BOUND_KEYWORDS = {"ge": "minimum", "le": "maximum", "lt": "exclusiveMaximum"}
# The keys of files that are not options.
_FILE_PROPERTIES: dict[str, Json] = {
    "$schema": _STRING,
    "version": {"const": recipes.FORMAT_VERSION},
    "source": _STRING | {"description": "A hub id, org/repo:QUANT, a folder or a .gguf file."},
    "recipe": _STRING | {"description": "The path of a Berth or Lemonade recipe."},
    "mmproj": _STRING | {"description": "A GGUF vision projector: a path or org/repo:file."},
    "name": _STRINGS | {"description": "The name or names that clients use for the model."},
    "description": _STRING,
}


def recipe_schema() -> Json:
    header = {"$schema": _DIALECT, "title": "Berth recipe", "required": ["source"]}
    return header | _object_schema(recipes.RECIPE_KEYS)


def deployment_schema() -> Json:
    entry = _object_schema(recipes.ENTRY_KEYS)
    entry["oneOf"] = [{"required": ["source"]}, {"required": ["recipe"]}]
    models = {"type": "array", "minItems": 1, "items": {"anyOf": [_STRING, entry]}}
    header = {"$schema": _DIALECT, "title": "Berth deployment", "required": ["models"]}
    return header | _object_schema(recipes.DEPLOYMENT_KEYS, models=models)


def _object_schema(keys: Iterable[str], **overrides: Json) -> Json:
    known = {key: option.json_schema for key, option in OPTIONS.items()}
    known |= {**_FILE_PROPERTIES, "sampling": _sampling_schema(), **overrides}
    return _closed_schema({key: known[key] for key in keys})


def _closed_schema(properties: Json) -> Json:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _sampling_schema() -> Json:
    """Take each sampling default's schema from the request field, without its null and default."""
    request_fields = standardize_bounds(ChatRequest.model_json_schema()["properties"])
    properties = {}
    for key in recipes.SAMPLING_KEYS:
        schema = request_fields[key].get("anyOf", [request_fields[key]])[0]
        properties[key] = {k: v for k, v in schema.items() if k not in ("title", "default")}
        if key in STANDARD_RANGES:
            properties[key] |= dict(zip(("minimum", "maximum"), STANDARD_RANGES[key], strict=True))
    properties["stop"] = _STRINGS
    properties["early_stopping"] = {"enum": [True, False, "never"]}
    properties["max_tokens"] = {"type": ["string", "number"]}  # A file may write `2k`.
    return _closed_schema(properties)


def standardize_bounds(schema: Any) -> Any:
    """Rename `ge` and the like, which pydantic leaves in the schema of a field with a validator."""
    if isinstance(schema, dict):
        return {_BOUND_KEYWORDS.get(k, k): standardize_bounds(v) for k, v in schema.items()}
    return list(map(standardize_bounds, schema)) if isinstance(schema, list) else schema
