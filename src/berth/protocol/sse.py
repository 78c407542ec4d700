"""Server-sent events, as OpenAI's streams use them."""

SSE_MEDIA_TYPE = "text/event-stream"
EVENT_END = b"\n\n"


def encode_event(json: bytes) -> bytes:
    return b"data: " + json + EVENT_END


DONE_EVENT = encode_event(b"[DONE]")
