"""The server against its own OpenAPI document."""

import re

import pytest
import schemathesis
from hypothesis import settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from berth.config.settings import ServerConfig
from berth.gateway.openapi import build_openapi_document
from berth.server.http_server import HttpServer
from tests.support.servers import fetch, run_server

CHECKS = [not_a_server_error, checks.content_type_conformance, checks.response_schema_conformance]
schema = schemathesis.openapi.from_dict(build_openapi_document())


@pytest.fixture(scope="module")
def everything(random_checkpoint, whisper_tiny, minilm):
    models = [random_checkpoint("llama"), whisper_tiny, minilm]
    names = ["--name", "text", "--name", "speech", "--name", "embedding"]
    # With an admin key, no made-up name is looked for on the hub.
    guarded = ["--admin-key", "unsaid", "--max-request-tokens", 8192, "--grpc-port", "off"]
    with run_server(*models, *names, *guarded, env={"HF_HUB_OFFLINE": "1"}) as server:
        server.wait_for("(?s)Serving .*Serving .*Serving ")
        yield server


def test_every_route_is_in_the_document(everything):
    document = fetch(f"{everything.url}/openapi.json")[1]
    assert document == build_openapi_document()
    schema.validate()
    paths = {re.sub("{name}.*", "", path) for path in document["paths"]}
    routed = {
        route.path.partition("{")[0] for route in HttpServer(ServerConfig(), print).app.routes
    }
    aliases = {path for path in routed if f"/v1{path}" in paths} - paths
    assert routed - aliases - {"/", "/openapi.json"} == paths


def pointed_at_a_model(case):
    """Or else few requests would get past the name."""
    name = "speech" if "audio" in case.path else "embedding" if "embed" in case.path else "text"
    if len(str(case.path_parameters)) % 4 and "{name}" in case.path:
        case.path_parameters = {"name": name}
    if isinstance(case.body, dict) and case.path.startswith("/v1") and len(str(case.body)) % 4:
        case.body = case.body | {"model": name}
    return case


@schema.parametrize()
@settings(max_examples=settings().max_examples // 10)
def test_answers_are_as_documented(everything, case):
    pointed_at_a_model(case).call_and_validate(base_url=everything.url, checks=CHECKS)
