"""The names in the OpenAPI document that generated clients rely on."""

import pytest

from berth.gateway.openapi import build_openapi_document

DOCUMENT = build_openapi_document()
SCHEMAS = DOCUMENT["components"]["schemas"]


def resolve(schema):
    return SCHEMAS[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def test_the_bearer_scheme_is_named_key():
    assert DOCUMENT["security"] == [{}, {"key": []}]
    assert DOCUMENT["components"]["securitySchemes"] == {
        "key": {"type": "http", "scheme": "bearer"}
    }


@pytest.mark.parametrize(
    ("name", "field"), [("Error", "error"), ("Message", "role"), ("WantedTensor", "name")]
)
def test_a_schemas_alias_resolves(name, field):
    assert field in resolve(SCHEMAS[name])["properties"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *(
            (path, "status")
            for path in ("/health", "/live", "/v1/health", "/v1/load", "/v1/unload")
        ),
        ("/status", "version models"),
        ("/v1/models", "data"),
        ("/v1/models/{name}", "id object created owned_by max_model_len"),
        ("/v1/completions", "id object model choices usage"),
        ("/v1/chat/completions", "id object model choices usage"),
        ("/v1/embeddings", "data"),
        ("/v1/audio/transcriptions", "text"),
        ("/v1/audio/translations", "text"),
        ("/v2", "name extensions"),
        ("/v2/repository/index", "name"),
        ("/v2/models/{name}/config", "name"),
        ("/v2/models/{name}/stats", "model_stats"),
        ("/v2/models/{name}/infer", "model_name outputs"),
        ("/v2/models/{name}/generate", "text_output"),
    ],
)
def test_a_response_lists_its_required_fields(path, fields):
    (operation,) = DOCUMENT["paths"][path].values()
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert set(fields.split()) <= set(resolve(schema.get("items", schema))["required"])
