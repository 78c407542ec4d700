"""`inference.GRPCInferenceService`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc

from berth.config.settings import ServerConfig
from berth.errors import InputError
from berth.gateway.frontends.kserve.messages import DATA_TYPES, message_class
from berth.gateway.frontends.kserve.service import VERSION, Json, KServeService
from berth.gateway.frontends.kserve.tensors import InferenceRequest, Tensor, read_tensor
from berth.http.access import admits
from berth.protocol.errors import ApiError, FieldError

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    502: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
    507: grpc.StatusCode.RESOURCE_EXHAUSTED,
}
_OPEN_CALLS = ("ServerLive", "ServerReady")
_STREAM_REQUESTS_AT_ONCE = 32
_GRACE_SECONDS = 2


class _KeyCheck(grpc.aio.ServerInterceptor):
    """It comes before a message is read, so a stranger's is never held."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_open = handler_call_details.method.rpartition("/")[2] in _OPEN_CALLS
        if is_open or admits(given.encode(), self._keys):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, messages: Any, context: Any) -> Any:
        message = "This server needs its key, as `authorization: Bearer KEY`."
        await context.abort(_CODES[401], message)


class _Calls:
    def __init__(self, kserve: KServeService, client_seconds: float) -> None:
        self._kserve = kserve
        self._client_seconds = client_seconds

    def handlers(self) -> dict[str, Any]:
        kserve = self._kserve
        simple: dict[str, Callable[[Any], Json | Awaitable[Json]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": kserve.is_ready()},
            "ServerMetadata": lambda _: kserve.server_metadata(),
            "ModelReady": lambda m: {"ready": bool(m.name) and kserve.is_ready(m.name, m.version)},
            "ModelMetadata": lambda m: kserve.model_metadata(m.name, m.version),
            "ModelConfig": lambda m: {"config": _numbered(kserve.model_config(m.name, m.version))},
            "ModelStatistics": lambda m: kserve.statistics(m.name, m.version),
            "RepositoryIndex": lambda m: {"models": kserve.repository_index(m.ready)},
            "ModelInfer": self._infer,
        }
        handlers: dict[str, Any] = {
            name: grpc.unary_unary_rpc_method_handler(self._unary(call), *_codecs(name, name))
            for name, call in simple.items()
        }
        codecs = _codecs("ModelInfer", "ModelStreamInfer")
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream, *codecs)
        return handlers

    def _unary(self, call: Callable[[Any], Json | Awaitable[Json]]) -> Any:
        async def handle(message: Any, context: Any) -> Json:
            try:
                answer = call(message)
                return answer if isinstance(answer, dict) else await answer
            except ApiError as error:
                await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), str(error))
                raise

        return handle

    async def _infer(self, message: Any) -> Json:
        answers = self._kserve.infer(_inference(message), may_stream=False)
        return _response(message, [tensors async for tensors in answers][0])  # noqa: RUF015 (it must end)

    async def _stream(self, messages: AsyncIterator[Any], context: Any) -> None:
        """Requests run side by side. An error ends its own request, and not the stream."""
        places, writing = asyncio.Semaphore(_STREAM_REQUESTS_AT_ONCE), asyncio.Lock()

        async def write(response: Json) -> None:
            async with writing, asyncio.timeout(self._client_seconds):
                await context.write(response)

        async def answer(message: Any) -> None:
            try:
                answers = self._kserve.infer(_inference(message), may_stream=True)
                async with contextlib.aclosing(answers):
                    async for tensors in answers:
                        await write({"infer_response": _response(message, tensors)})
                if _parameters(message).get("triton_enable_empty_final_response"):
                    final = [{"key": "triton_final_response", "value": {"truth": True}}]
                    await write({"infer_response": _response(message, []) | {"parameters": final}})
            except ApiError as error:
                await write({"error_message": str(error), "infer_response": {"id": message.id}})
            finally:
                places.release()

        try:
            async with asyncio.TaskGroup() as group:
                async for message in messages:
                    await places.acquire()
                    group.create_task(answer(message))
        except* TimeoutError:
            context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            context.set_details("The answers were not read in time (--client-seconds).")


def _codecs(request: str, response: str) -> tuple[Any, Any]:
    reply_class = message_class(f"{response}Response")
    return message_class(f"{request}Request").FromString, lambda f: reply_class(
        **f
    ).SerializeToString()


def _numbered(config: Json) -> Json:
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = DATA_TYPES[tensor["data_type"]]
    return config


def _parameters(message: Any) -> Json:
    return {e.key: value for e in message.parameters for _, value in e.value.ListFields()}


def _inference(message: Any) -> InferenceRequest:
    if message.raw_inputs and len(message.raw_inputs) != len(message.inputs):
        raise FieldError("raw_input_contents", "should have an entry for each input, or none.")
    tensors = []
    for index, given in enumerate(message.inputs):
        listed = [item for _, values in given.contents.ListFields() for item in values]
        data = message.raw_inputs[index] if message.raw_inputs else listed
        tensors.append(read_tensor(given.name, given.datatype, list(given.shape), data))
    wanted = [output.name for output in message.outputs]
    return InferenceRequest(
        message.model_name, message.model_version, tensors, _parameters(message), wanted
    )


def _response(message: Any, tensors: list[Tensor]) -> Json:
    return {
        "model_name": message.model_name,
        "model_version": VERSION,
        "id": message.id,
        "outputs": [tensor.description() for tensor in tensors],
        "raw_outputs": [tensor.raw() for tensor in tensors],
    }


@contextlib.asynccontextmanager
async def serving_grpc(
    kserve: KServeService, host: str, port: int, service: ServerConfig
) -> AsyncIterator[int]:
    """Yields the port."""
    most_bytes = min(service.max_tensor_bytes, 2**31 - 1)
    options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", most_bytes)]
    handlers = _Calls(kserve, service.client_seconds).handlers()
    calls = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
    server = grpc.aio.server(
        handlers=[calls], interceptors=[_KeyCheck(service.accepted_keys)], options=options
    )
    try:
        bound = server.add_insecure_port(f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
    except RuntimeError as error:
        raise InputError(f"Cannot listen on port {port}. Choose another --grpc-port.") from error
    await server.start()
    try:
        yield bound
    finally:
        await server.stop(_GRACE_SECONDS)
