from berth.protocol.sse import DONE_EVENT, SSE_MEDIA_TYPE, encode_event  # noqa: F401


class SSEParser:
    pending = b""

    def feed_raw(self, chunk):
        events, end, self.pending = (
            (self.pending + chunk).replace(b"\r\n", b"\n").rpartition(b"\n\n")
        )
        return events + end


def parse_events(events):
    return [e[5:].strip() for e in events.split(b"\n\n") if e.startswith(b"data:")]
