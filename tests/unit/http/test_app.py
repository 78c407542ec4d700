"""Access checks and error handling of an application that is built from front ends."""

import errno
from typing import ClassVar

import pytest
from starlette.responses import JSONResponse
from starlette.testclient import TestClient

from berth.http.access import AccessPolicy
from berth.http.app import create_app
from berth.http.frontend import ApiRoute, Frontend


class EchoFrontend(Frontend):
    path_rewrites: ClassVar = {"/echo/": "/v1/echo/"}

    @ApiRoute("GET", "/v1/health")
    async def get_details(self, request):
        return JSONResponse("details")

    @ApiRoute("GET", "/health", public=True)
    async def get_health(self, request):
        return JSONResponse("health")

    @ApiRoute("GET", "/v1/echo/{word}")
    async def echo(self, request):
        return JSONResponse(request.path_params["word"])

    @ApiRoute("GET", "/broken")
    async def fail(self, request):
        raise FileNotFoundError(errno.ENOENT, "a private detail")


def connect(root_path="", **policy):
    app = create_app([EchoFrontend()], AccessPolicy(**policy))
    return TestClient(app, raise_server_exceptions=False, root_path=root_path)


def get_code(response):
    return None if response.is_success else response.json()["error"]["code"]


def test_only_the_listed_prefixes_are_rewritten():
    paths = ["/v1/echo/a", "/echo/a", "/v1/health", "/health"]
    assert [connect().get(path).json() for path in paths] == ["a", "a", "details", "health"]


@pytest.mark.parametrize("root_path", ["", "/app"])
def test_only_public_routes_work_without_a_key(root_path):
    client = connect(root_path, keys=["k"])
    paths = ["/health", "/v1/health", "/echo/a", "/nothing"]
    assert [client.get(root_path + path).status_code for path in paths] == [200, 401, 401, 401]


@pytest.mark.parametrize(
    ("authorization", "status"),
    [("Bearer one", 200), ("bearer two", 200), ("Bearer on", 401), ("Basic one", 401), ("", 401)],
)
def test_any_whole_bearer_key_is_accepted(authorization, status):
    client = connect(keys=["one", "two"])
    assert client.get("/echo/a", headers={"Authorization": authorization}).status_code == status


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Host": "localhost:8000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "berth.default.svc"}, None),
        ({"Host": "LLM.example"}, None),
        ({"Host": "other.example"}, "host_not_allowed"),
        ({"Host": "[broken"}, "host_not_allowed"),
        ({"Origin": "http://testserver"}, None),
        ({"Origin": "https://app.example"}, None),
        ({"Origin": "https://other.example"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
    ],
)
def test_public_hosts_and_other_origins_must_be_listed(headers, code):
    client = connect(hosts=["llm.example"], origins=["https://app.example"])
    assert get_code(client.get("/echo/a", headers=headers)) == code


def test_the_wrong_method_is_refused_with_the_allowed_ones():
    response = connect().post("/health")
    assert response.status_code == 405 and "GET" in response.headers["Allow"]


def test_an_unexpected_exception_is_a_500_that_hides_its_text():
    response = connect().get("/broken")
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in response.text
