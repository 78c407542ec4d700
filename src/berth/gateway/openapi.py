"""The routes as an OpenAPI document. Requests' schemas come from the classes that check them."""

from functools import cache
from typing import Any

from pydantic.json_schema import models_json_schema

from berth.config.options import LOAD_OPTIONS
from berth.config.schemas import option_schema, standardize_bounds
from berth.gateway.frontends.kserve.frontend import InferenceBody
from berth.protocol.embeddings import EmbeddingRequest
from berth.protocol.requests import ChatRequest, CompletionRequest
from berth.protocol.speech import SpeechRequest
from berth.protocol.sse import SSE_MEDIA_TYPE
from berth.protocol.structured_output import Json

_JSON = "application/json"
_TEXT, _INTEGER, _NUMBER = ({"type": kind} for kind in ("string", "integer", "number"))


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _named(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _maybe(kind: str) -> Json:
    return {"type": [kind, "null"]}


def _answer(**choice: Json) -> Json:
    usage = _object(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER)
    choices = _list(_object(index=_INTEGER, finish_reason=_maybe("string"), **choice))
    return _object(id=_TEXT, object=_TEXT, model=_TEXT, choices=choices, usage=usage)


_PROMPTS = {"anyOf": [_TEXT, _list(_INTEGER), _list({"anyOf": [_TEXT, _list(_INTEGER)]})]}
_PARTS = [
    _object(type={"const": "text"}, text=_TEXT),
    _object(
        type={"const": "image_url"}, image_url=_object(url=_TEXT | {"pattern": "^data:image/"})
    ),
]
_FUNCTION = _object(type={"const": "function"}, function=_object(name=_TEXT))
_FORMATS = [
    _object(type={"enum": ["text", "json_object"]}),
    _object(type={"const": "json_schema"}, json_schema=_object(schema={"type": "object"})),
]
# The fields that are checked by functions, of which pydantic can tell nothing.
_BY_HAND = {
    "prompt": _PROMPTS,
    "input": _PROMPTS,
    "content": {"anyOf": [_TEXT, _list({"anyOf": _PARTS}), {"type": "null"}]},
    "stop": {"anyOf": [_TEXT, _list(_TEXT)]},
    "early_stopping": {"enum": [True, False, "never"]},
    "response_format": {"anyOf": _FORMATS},
    "tools": _list(_FUNCTION),
    "tool_choice": {"anyOf": [{"enum": ["none", "auto", "required"]}, _FUNCTION]},
}
_CARD = _object(id=_TEXT, object=_TEXT, created=_INTEGER, owned_by=_TEXT, max_model_len=_INTEGER)
_ERROR = _object(message=_TEXT, type=_TEXT, param=_maybe("string"), code=_maybe("string"))
_TENSOR = _object(name=_TEXT, datatype=_TEXT, shape=_list(_INTEGER))
_STREAM: Json = {SSE_MEDIA_TYPE: {}}


def _schemas() -> Json:
    kinds = (CompletionRequest, ChatRequest, EmbeddingRequest, SpeechRequest, InferenceBody)
    template = _named("{model}")["$ref"]
    found = models_json_schema([(kind, "validation") for kind in kinds], ref_template=template)
    schemas: Json = standardize_bounds(found[1]["$defs"])
    speech = schemas.pop("SpeechRequest")
    for schema in schemas.values():
        schema.pop("description", None)
        schema["properties"] |= {k: v for k, v in _BY_HAND.items() if k in schema["properties"]}
    form = {name: field for name, field in speech["properties"].items() if name != "task"}
    form["file"] = _TEXT | {"format": "binary"}
    named = {"model": _TEXT, "model_name": _TEXT}
    options = {option.key: option_schema(option) for option in LOAD_OPTIONS}
    return schemas | {
        "SpeechForm": {"type": "object", "properties": form, "required": ["file"]},
        "LoadRequest": {"type": "object", "properties": {**named, "name": _TEXT, **options}},
        "UnloadRequest": {"type": "object", "properties": named},
        "Error": _object(error=_ERROR),
        "KServeError": _object(error=_TEXT),
    }


def _operation(
    path: str, summary: str, answer: Json | None, body: Json | None = None, more: Json | None = None
) -> Json:
    """`answer` is its JSON's schema, and `more` its other media types. A `body` makes it POST."""
    content = ({_JSON: {"schema": answer}} if answer else {}) | (more or {})
    error = _named("KServeError" if path.startswith("/v2") else "Error")
    responses: Json = {
        "200": {"description": "Done.", **({"content": content} if content else {})},
        "default": {"description": "Refused, or failed.", "content": {_JSON: {"schema": error}}},
    }
    if not content:
        responses["400"] = {"description": "Not ready."}
    operation: Json = {"summary": summary, "responses": responses}
    if "{name}" in path:
        operation["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": _TEXT}
        ]
    if body:
        media_type = "multipart/form-data" if body == _named("SpeechForm") else _JSON
        operation["requestBody"] = {"required": True, "content": {media_type: {"schema": body}}}
    return {path: {"post" if body else "get": operation}}


@cache
def build_openapi_document() -> Json:
    status, heard = _object(status=_TEXT), _object(text=_TEXT)
    texts = {**_STREAM, "text/plain": {}, "text/vtt": {}}
    vectors = _list(_object(index=_INTEGER, embedding={"anyOf": [_list(_NUMBER), _TEXT]}))
    chat = _answer(message=_object(role=_TEXT))
    model, prompt = "/v2/models/{name}", _object(text_input=_TEXT)
    tensors = _object(model_name=_TEXT, outputs=_list(_TENSOR))
    routes: list[tuple[Any, ...]] = [
        ("/health", "Whether a request would be served", status),
        ("/live", "Whether the gateway runs", status),
        ("/status", "Models, replicas and devices", _object(version=_TEXT, models=_list({}))),
        ("/metrics", "Figures for Prometheus", None, None, {"text/plain": {}}),
        ("/v1/health", "What is loaded, as Lemonade gives it", status),
        ("/v1/models", "List the models", _object(data=_list(_CARD))),
        ("/v1/models/{name}", "Describe a model", _CARD),
        ("/v1/completions", "Complete", _answer(text=_TEXT), _named("CompletionRequest"), _STREAM),
        ("/v1/chat/completions", "Chat", chat, _named("ChatRequest"), _STREAM),
        ("/v1/embeddings", "Embed", _object(data=vectors), _named("EmbeddingRequest")),
        ("/v1/audio/transcriptions", "Transcribe", heard, _named("SpeechForm"), texts),
        ("/v1/audio/translations", "Translate to English", heard, _named("SpeechForm"), texts),
        ("/v1/load", "Load or move a model", status, _named("LoadRequest")),
        ("/v1/unload", "Unload a model, or all", status, _named("UnloadRequest")),
        ("/v2", "Describe the server", _object(name=_TEXT, extensions=_list(_TEXT))),
        ("/v2/health/live", "Whether the gateway runs", None),
        ("/v2/health/ready", "Whether a request would be served", None),
        ("/v2/repository/index", "List the models", _list(_object(name=_TEXT)), _object()),
        (model, "Describe a model's tensors", {"type": "object"}),
        (f"{model}/ready", "Whether a model is ready", None),
        (f"{model}/config", "Triton's configuration", _object(name=_TEXT)),
        (f"{model}/stats", "Triton's statistics", _object(model_stats=_list({}))),
        (
            f"{model}/infer",
            "Infer",
            tensors,
            _named("InferenceBody"),
            {"application/octet-stream": {}},
        ),
        (f"{model}/generate", "Generate", _object(text_output={}), prompt),
        (f"{model}/generate_stream", "Generate, as events", None, prompt, _STREAM),
    ]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Berth", "version": "1"},
        "paths": {path: item for route in routes for path, item in _operation(*route).items()},
        "security": [{}, {"key": []}],
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }
