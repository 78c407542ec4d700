"""Generates the OpenAPI document from the front ends' routes and their pydantic types."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from berth.config.schemas import standardize_bounds
from berth.gateway.frontends import FRONTENDS
from berth.http.frontend import ApiRoute, Frontend
from berth.utils.validation import Json

_JSON = "application/json"
# Second names for three schemas, which generated clients may refer to.
_ALIASES = {"Error": "ErrorResponse", "Message": "ChatMessage", "WantedTensor": "RequestedOutput"}
_SCHEMAS = "#/components/schemas/"


def build_openapi_document(frontends: Sequence[type[Frontend]] = FRONTENDS) -> Json:
    """Describe every documented route, under the path that it declares."""
    routes = [(f, route) for f in frontends for route in f.list_routes() if route.documented]
    types = {t for f, route in routes for t in (route.request, route.response, f.error_type) if t}
    references, definitions = TypeAdapter.json_schemas(
        [(type_, "validation", TypeAdapter(type_)) for type_ in types],
        ref_template=_SCHEMAS + "{model}",
    )
    schemas = {type_: schema for (type_, _), schema in references.items()}
    paths: dict[str, Json] = {}
    for frontend, route in routes:
        operations = paths.setdefault(route.path.replace(":path}", "}"), {})
        operations[route.method.lower()] = _describe_operation(frontend, route, schemas)
    aliases = {alias: {"$ref": _SCHEMAS + name} for alias, name in _ALIASES.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Berth", "version": "1"},
        "paths": paths,
        "security": _describe_security(Frontend),
        "components": {
            "schemas": standardize_bounds(definitions["$defs"]) | aliases,
            "securitySchemes": dict(map(_describe_key, frontends)),
        },
    }


def _describe_operation(
    frontend: type[Frontend], route: ApiRoute, schemas: Mapping[Any, Json]
) -> Json:
    content: Json = {_JSON: {"schema": schemas[route.response]}} if route.response else {}
    content |= {media_type: {} for media_type in route.other_media_types}
    if route.streams:
        content[frontend.stream_media_type] = {}
    errors = {_JSON: {"schema": schemas[frontend.error_type]}}
    responses: Json = {
        "200": {"description": "The request succeeded.", "content": content},
        "default": {"description": "The request was refused or failed.", "content": errors},
    }
    if not content:  # a probe, which answers with its status alone
        responses["400"] = {"description": "The server or the model is not ready."}
    summary = (route.handler.__doc__ or "").partition("\n")[0]
    security = [{}] if route.public else _describe_security(frontend)
    operation: Json = {"summary": summary, "responses": responses, "security": security}
    if names := re.findall(r"{(\w+)", route.path):
        parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [{"name": name, **parameter} for name in names]
    if route.request:
        body = {route.request_media_type: {"schema": schemas[route.request]}}
        operation["requestBody"] = {"required": True, "content": body}
    return operation


def _describe_key(frontend: type[Frontend]) -> tuple[str, Json]:
    """Return the name and the definition of a front end's security scheme."""
    if (header := frontend.key_header) == "Authorization":
        return "key", {"type": "http", "scheme": "bearer"}
    return header, {"type": "apiKey", "in": "header", "name": header}


def _describe_security(frontend: type[Frontend]) -> list[Json]:
    name, _ = _describe_key(frontend)
    return [{}, {name: []}]  # {} stands for a server that has no key
