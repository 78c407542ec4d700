"""Writes and parses server-sent events (SSE), as OpenAI's streaming routes use them."""

import re

SSE_MEDIA_TYPE = "text/event-stream"
_EVENT_END = b"\n\n"
_DONE = b"[DONE]"
_DATA_LINE = re.compile(rb"^data:[ \t]*(.*\S)?", re.MULTILINE)


def encode_event(data: bytes) -> bytes:
    """Frame one line of data, usually JSON, as an event."""
    return b"data: " + data + _EVENT_END


DONE_EVENT = encode_event(_DONE)


def parse_events(events: bytes) -> list[bytes]:
    """Return the data of each whole event, including `[DONE]`. Comments are skipped."""
    lines_by_event = map(_DATA_LINE.findall, events.split(_EVENT_END))
    return list(map(b"\n".join, filter(None, lines_by_event)))


class SSEParser:
    """Reassembles events from the chunks of a stream, wherever the chunks were cut."""

    def __init__(self) -> None:
        self.pending = b""  # the start of an event that is still incomplete
        self.done = False  # whether `take_payloads` has seen `[DONE]`

    def take_complete_events(self, chunk: bytes) -> bytes:
        """Add a chunk, and return the bytes of the events that it completes, to be passed on."""
        buffered = (self.pending + chunk).replace(b"\r\n", b"\n")
        events, end, self.pending = buffered.rpartition(_EVENT_END)
        return events + end

    def take_payloads(self, chunk: bytes) -> list[bytes]:
        """Add a chunk, and return the data of each event that it completes, except `[DONE]`."""
        payloads = parse_events(self.take_complete_events(chunk))
        # Some servers close the stream without a blank line after `[DONE]`.
        self.done |= _DONE in payloads or self.pending.strip() == DONE_EVENT.strip()
        return [data for data in payloads if data != _DONE]
