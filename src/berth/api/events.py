"""Server-sent events, as OpenAI's streams use them."""

EVENT_STREAM = "text/event-stream"
EVENT_END = b"\n\n"


def event(json: bytes) -> bytes:
    return b"data: " + json + EVENT_END


DONE = event(b"[DONE]")
