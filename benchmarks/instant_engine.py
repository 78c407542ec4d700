"""A fake `vllm serve` that answers at once, and writes each stream event separately."""

import asyncio
import json
import os
import sys

import httptools
import uvloop

EVENTS = 100
_HEAD = {"id": "chatcmpl-1", "created": 1, "model": "m"}


def _whole():
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "Hi"},
        "finish_reason": "stop",
    }
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
    body = json.dumps(_HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage})
    head = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return [f"{head}\r\n\r\n{body}".encode()]


def _stream():
    def event(number):
        reason = "stop" if number == EVENTS - 1 else None
        choice = {"index": 0, "delta": {"content": f" w{number}"}, "finish_reason": reason}
        return json.dumps(_HEAD | {"object": "chat.completion.chunk", "choices": [choice]})

    events = [f"data: {data}\n\n" for data in [*map(event, range(EVENTS)), "[DONE]"]]
    head = (
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    return [part.encode() for part in (head, *(f"{len(e):x}\r\n{e}\r\n" for e in [*events, ""]))]


class _Connection(asyncio.Protocol):
    answers = _whole(), _stream()

    def connection_made(self, transport):
        self._transport, self._body = transport, b""
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        streams, self._body = b'"stream":true' in self._body.replace(b" ", b""), b""
        self._write(iter(self.answers[streams]))

    def _write(self, parts):
        """Writes one part in each turn of the event loop, so that streams interleave."""
        if (part := next(parts, None)) and not self._transport.is_closing():
            self._transport.write(part)
            asyncio.get_running_loop().call_soon(self._write, parts)


async def _serve(port):
    server = await asyncio.get_running_loop().create_server(_Connection, "127.0.0.1", port)
    await server.serve_forever()


if __name__ == "__main__":
    if "--version" in sys.argv:
        print("0.19.0+cpu")
    else:
        os.sched_setaffinity(0, {1})
        uvloop.run(_serve(int(sys.argv[-1])))
