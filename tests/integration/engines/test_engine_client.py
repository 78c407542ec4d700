"""`EngineClient` against a server on loopback that sends fixed streams."""

import asyncio
import itertools
import json
import re

import pytest

from berth.controller.engine_client import EngineClient, EngineUnavailable
from berth.engines.base import Endpoint
from berth.engines.registry import ADAPTERS
from berth.protocol.errors import ApiError, ContextLengthError
from berth.protocol.sse import DONE_EVENT, encode_event
from tests.support.tools import closed, tool

PARTIAL, FINAL = encode_event(b'{"stop":false}'), encode_event(b'{"stop":true}')


def post(*streams, route="/infill", times=1, payload=b"{}", engine="llamacpp"):
    """Return the last reply. Like llama-server, the server answers only once on a connection."""
    answers = itertools.cycle(streams)

    async def answer(reader, writer):
        request_head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", request_head)[1]))
        events = next(answers)
        head = (
            f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {len(events)}"
        )
        if engine != "llamacpp":
            head += "\r\nConnection: close"
        writer.write(f"{head}\r\n\r\n".encode() + events)
        await reader.read(1)
        writer.close()

    async def run():
        async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
            endpoint = Endpoint(server.sockets[0].getsockname()[1], "key")
            client = EngineClient(ADAPTERS[engine].translator(), endpoint)
            try:
                for _ in range(times):
                    async with client.post_payload(route, payload) as reply:
                        body = reply.body
                        if not isinstance(body, bytes):
                            body = b"".join([chunk async for chunk in body])
                return reply.status, body
            finally:
                await client.close()

    return asyncio.run(run())


def test_a_stream_with_no_done_event_gets_one_only_if_it_is_complete():
    assert post(PARTIAL + FINAL) == (200, PARTIAL + FINAL + DONE_EVENT)
    with pytest.raises(EngineUnavailable):
        post(PARTIAL)


def test_a_connection_that_closes_as_it_is_reused_is_no_failure():
    assert post(FINAL, times=2)[0] == 200


def test_an_error_in_the_first_event_becomes_the_response():
    error = json.dumps({"error": {"code": 400, "message": "bad grammar"}}).encode()
    assert post(encode_event(error)) == (400, error)
    overflow = b'{"error":{"code":400,"n_prompt_tokens":9,"n_ctx":8}}'
    with pytest.raises(ContextLengthError) as raised:
        post(encode_event(overflow), route="/v1/chat/completions")
    assert raised.value.param == "messages"


def test_a_refusal_in_the_first_event_is_repaired_once():
    error = encode_event(b'{"error":{"code":500,"message":"JSON schema conversion failed"}}')
    payload = json.dumps({"tools": [tool("a", closed(a={"type": "int"}))]}).encode()
    assert post(error, FINAL, payload=payload) == (200, FINAL + DONE_EVENT)
    with pytest.raises(ApiError, match="cannot compile the schema"):
        post(error, error, FINAL, payload=payload)


def test_a_request_with_two_faults_is_repaired_for_each():
    """An agent may send both a limit that is too large and a schema that vLLM cannot compile."""
    overflow = encode_event(b'{"error":{"code":400,"message":"max_tokens is too large"}}')
    schema = encode_event(b'{"error":{"code":400,"message":"not supported by xgrammar"}}')
    tools = [tool("a", closed(a={"type": "string", "pattern": "(?!x)"}))]
    payload = json.dumps({"messages": [], "max_tokens": 32000, "tools": tools}).encode()
    tokens = b'{"count":5,"max_model_len":32004}'
    answers = (overflow, tokens, schema, DONE_EVENT)
    assert post(*answers, payload=payload, engine="vllm") == (200, DONE_EVENT)
