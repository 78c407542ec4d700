import asyncio

from berth.ray.batching import StreamBatchingMiddleware
from tests.support.virtual_time import run_in_virtual_time


def test_the_first_chunk_is_sent_at_once_and_later_ones_are_batched_in_order():
    sent = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start"})
        for letter in b"abcdefg":
            await send({"type": "http.response.body", "body": bytes([letter]), "more_body": True})
            await asyncio.sleep(0.03)
        await send({"type": "http.response.body", "body": b"."})

    async def record(message):
        sent.append((message.get("body"), message.get("more_body")))

    async def scenario():
        await StreamBatchingMiddleware(app)({}, None, record)
        await asyncio.sleep(1)

    run_in_virtual_time(scenario())
    assert sent == [(None, None), (b"a", True), (b"bcd", True), (b"efg", True), (b".", False)]
