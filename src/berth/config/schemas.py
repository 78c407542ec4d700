"""The JSON Schemas of recipe and deployment files, for editors and linters."""

from collections.abc import Iterable
from typing import Any

from berth.config import recipes
from berth.config.options import MODEL_OPTIONS, SERVER_OPTIONS, Option
from berth.protocol.requests import ChatRequest

_TEXT = {"type": "string"}
_SCALAR = {"type": ["string", "number"]}
_BOUNDS = {"ge": "minimum", "le": "maximum", "lt": "exclusiveMaximum"}
_OWN_KEYS: dict[str, dict[str, Any]] = {
    "$schema": _TEXT,
    "version": {"const": recipes.FORMAT_VERSION},
    "source": _TEXT | {"description": "A hub id, org/repo:QUANT, a folder or a .gguf file."},
    "recipe": _TEXT | {"description": "A recipe file, Berth's or Lemonade's."},
    "mmproj": _TEXT | {"description": "A GGUF's vision projector: a path, or org/repo:file."},
    "name": {"type": ["string", "array"], "items": _TEXT, "description": "What clients call it."},
    "description": _TEXT,
}


def recipe_schema() -> dict[str, Any]:
    return _document("Berth recipe", _object(recipes.RECIPE_KEYS), "source")


def deployment_schema() -> dict[str, Any]:
    entry = _object(recipes.ENTRY_KEYS) | {
        "oneOf": [{"required": [k]} for k in ("source", "recipe")]
    }
    whole = _object(key for key in recipes.DEPLOYMENT_KEYS if key != "models")
    whole["properties"]["models"] = {
        "type": "array",
        "minItems": 1,
        "items": {"anyOf": [_TEXT, entry]},
    }
    return _document("Berth deployment", whole, "models")


def _document(title: str, body: dict[str, Any], required: str) -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "title": title, "required": [required], **body}


def _object(keys: Iterable[str]) -> dict[str, Any]:
    return _closed({key: _property(key) for key in keys})


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _property(key: str) -> dict[str, Any]:
    if key == "sampling":
        fields = ChatRequest.model_json_schema()["properties"]
        known = {name: fields[name] for name in recipes.SAMPLING_KEYS}
        known |= {"stop": {"type": ["string", "array"], "items": _TEXT}}
        known |= {"early_stopping": {"enum": [True, False, "never"]}}
        known |= {"max_tokens": _SCALAR}
        return _closed({name: _bare(schema) for name, schema in known.items()})
    if key in _OWN_KEYS:
        return _OWN_KEYS[key]
    return option_schema(
        next(each for each in (*MODEL_OPTIONS, *SERVER_OPTIONS) if each.key == key)
    )


def option_schema(option: Option) -> dict[str, Any]:
    schema: dict[str, Any] = _SCALAR
    if option.key.endswith("_args"):
        schema = {"type": ["string", "array", "object"]}
    elif option.repeatable:
        schema = {"type": ["string", "integer", "array"], "items": _SCALAR}
    elif not option.metavar:
        schema = {"type": "boolean"}
    elif "|" in option.metavar:
        schema = {"enum": option.metavar.split("|")}
    elif option.metavar == "N":
        schema = {"type": ["integer", "string"], "pattern": "^(auto|-?[0-9]+[kK]?)$"}
    return schema | {"description": option.help}


def _bare(schema: dict[str, Any]) -> dict[str, Any]:
    first = standardize_bounds(schema.get("anyOf", [schema])[0])
    return {key: value for key, value in first.items() if key not in ("title", "default")}


def standardize_bounds(schema: Any) -> Any:
    """pydantic leaves its own names on the bounds of a field that has a validator."""
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): standardize_bounds(value) for key, value in schema.items()}
    return list(map(standardize_bounds, schema)) if isinstance(schema, list) else schema
