"""The routes under /v2, with JSON or binary tensors."""

import asyncio
import contextlib
import re
import zlib
from collections.abc import AsyncIterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from berth.gateway.frontends.kserve.service import VERSION, KServeService
from berth.gateway.frontends.kserve.tensors import InferenceRequest, Tensor, read_tensor
from berth.http.bodies import BodyReader, read_small
from berth.http.endpoint import CancellableEndpoint, ReplyContext
from berth.protocol.errors import ApiError, FieldError
from berth.protocol.limits import RequestLimits
from berth.protocol.parsing import parse_json_object, validate_request
from berth.protocol.reply import Reply
from berth.protocol.sse import encode_event

_HEADER_LENGTH = "Inference-Header-Content-Length"
_INFLATE_BYTES = 16 * 2**20
_PATH = re.compile(
    r"(?s)(?P<name>.*?)(?:/versions/(?P<version>[^/]+))?"
    r"(?:/(?P<call>ready|config|stats|infer|generate|generate_stream))?"
)


class WantedTensor(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str
    parameters: dict[str, Any] = {}


class InputTensor(WantedTensor):
    datatype: str
    shape: list[int]
    data: Any = None


class InferenceBody(BaseModel):
    model_config = ConfigDict(strict=True)

    id: str = ""
    parameters: dict[str, Any] = {}
    inputs: list[InputTensor] = Field(max_length=64)
    outputs: list[WantedTensor] = Field([], max_length=64)


def kserve_routes(kserve: KServeService, bodies: BodyReader) -> list[Route]:
    async def server(request: Request) -> Response:
        return JSONResponse(kserve.server_metadata())

    async def health(request: Request) -> Response:
        is_well = request.url.path.endswith("live") or kserve.is_ready()
        return Response(status_code=200 if is_well else 400)

    async def index(request: Request) -> Response:
        asked = parse_json_object(await read_small(request) or b"{}")
        return JSONResponse(kserve.repository_index(bool(asked.get("ready"))))

    async def about(request: Request) -> Response:
        name, version, call = _parts(request)
        if call == "ready":
            return Response(status_code=200 if name and kserve.is_ready(name, version) else 400)
        if call == "stats" or (name, call) == ("stats", None):
            return JSONResponse(kserve.statistics(name if call else "", version))
        if call not in ("config", None):
            raise ApiError(f"{call} takes POST.", status=405)
        return JSONResponse((kserve.model_config if call else kserve.model_metadata)(name, version))

    async def accept(request: Request) -> ReplyContext:
        name, version, call = _parts(request)
        if call == "infer":
            body = await bodies.read(request, "max_tensor_bytes")
            if request.headers.get("content-encoding", "identity") != "identity":
                body = await _inflated(request, body, bodies)
            read = await asyncio.to_thread(_read_inference, request, body, bodies.limits)
            return _infer(kserve, *read)
        if call not in ("generate", "generate_stream"):
            raise ApiError("POST goes to infer, generate or generate_stream.", status=405)
        fields = await asyncio.to_thread(
            parse_json_object, await bodies.read(request), bodies.limits
        )
        if not isinstance(parameters := fields.pop("parameters", None) or {}, dict):
            raise FieldError("parameters", "should be an object.")
        return _generate(kserve, name, version, parameters | fields, call == "generate_stream")

    return [
        Route("/v2", server),
        *(Route(f"/v2/health/{kind}", health) for kind in ("live", "ready")),
        Route("/v2/repository/index", index, methods=["POST"]),
        Route("/v2/models/{rest:path}", about),
        Route(
            "/v2/models/{rest:path}",
            CancellableEndpoint(accept, ApiError.plain_body),
            methods=["POST"],
        ),
    ]


def _parts(request: Request) -> tuple[str, str, str | None]:
    """A model's name may have slashes of its own."""
    match = _PATH.fullmatch(request.path_params["rest"])
    assert match
    return match["name"], match["version"] or "", match["call"]


def _read_inference(
    request: Request, data: bytes, limits: RequestLimits
) -> tuple[InferenceRequest, InferenceBody]:
    length = request.headers.get(_HEADER_LENGTH, str(len(data)))
    if not re.fullmatch("[0-9]{1,12}", length) or int(length) > len(data):
        raise FieldError(_HEADER_LENGTH, "should be a number of bytes within the body.")
    body = validate_request(InferenceBody, parse_json_object(data[: int(length)], limits))
    raw = memoryview(data)[int(length) :]
    tensors = []
    for given in body.inputs:
        content, size = given.data, given.parameters.get("binary_data_size")
        if size is not None:
            if type(size) is not int or not 0 <= size <= len(raw):
                raise FieldError(given.name, "has a binary_data_size that is beyond the body.")
            content, raw = raw[:size], raw[size:]
        elif not isinstance(content, list):
            raise FieldError(given.name, "needs a list as data, or a binary_data_size.")
        tensors.append(read_tensor(given.name, given.datatype, given.shape, content))
    if raw:
        raise ApiError(f"The body has {len(raw)} bytes that belong to no input.")
    name, version, _ = _parts(request)
    return InferenceRequest(
        name, version, tensors, body.parameters, [o.name for o in body.outputs]
    ), body


async def _inflated(request: Request, data: bytes, bodies: BodyReader) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate, by its header
    pieces, size_bytes = [], 0
    with contextlib.suppress(zlib.error):
        while piece := await asyncio.to_thread(inflater.decompress, data, _INFLATE_BYTES):
            pieces.append(piece)
            data, size_bytes = inflater.unconsumed_tail, size_bytes + len(piece)
            if size_bytes > bodies.limits.max_tensor_bytes:
                raise bodies.limits.too_large("max_tensor_bytes")
            bodies.hold(request, size_bytes)
    if not inflater.eof:
        raise ApiError("The body is not whole gzip or deflate data.")
    return b"".join(pieces)


@contextlib.asynccontextmanager
async def _infer(
    kserve: KServeService, inference: InferenceRequest, body: InferenceBody
) -> AsyncIterator[Reply]:
    (tensors,) = [answer async for answer in kserve.infer(inference, may_stream=False)]
    by_default = body.parameters.get("binary_data_output", False)
    binary = {out.name: out.parameters.get("binary_data", by_default) for out in body.outputs}
    raws = {t.name: t.raw() for t in tensors if binary.get(t.name, by_default)}

    def listed(tensor: Tensor) -> dict[str, Any]:
        if tensor.name in raws:
            return tensor.description() | {
                "parameters": {"binary_data_size": len(raws[tensor.name])}
            }
        return tensor.description() | {"data": tensor.values.ravel().tolist()}

    about = {"model_name": inference.model, "model_version": VERSION, "id": body.id}
    head = to_json(about | {"outputs": list(map(listed, tensors))})
    if raws:
        headers = {_HEADER_LENGTH: str(len(head))}
        yield Reply(head + b"".join(raws.values()), 200, "application/octet-stream", headers)
    else:
        yield Reply(head)


@contextlib.asynccontextmanager
async def _generate(
    kserve: KServeService, name: str, version: str, fields: dict[str, Any], as_events: bool
) -> AsyncIterator[Reply]:
    about = {"model_name": name, "model_version": VERSION}
    about |= {"id": fields["id"]} if "id" in fields else {}

    def written(outputs: dict[str, list[Any]]) -> bytes:
        return to_json(about | {k: v[0] if len(v) == 1 else v for k, v in outputs.items()})

    stream = fields.pop("stream", True) is not False and as_events
    async with kserve.generate(name, version, fields, stream=stream) as pieces:
        if as_events:
            yield Reply(encode_event(written(outputs)) async for outputs in pieces)
            return
        (whole,) = [written(outputs) async for outputs in pieces]
    yield Reply(whole)
