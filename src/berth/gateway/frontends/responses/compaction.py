"""Has the model summarize a conversation, for `/v1/responses/compact`."""

import time

from berth.gateway.frontends.responses.items import encode_opaque, generate_id
from berth.gateway.frontends.responses.writer import describe_usage
from berth.gateway.frontends.writer import ResponseWriter
from berth.protocol.errors import ApiError
from berth.protocol.events import GenerationEvent, TextDelta, Usage
from berth.utils.validation import Json

SUMMARY_REQUEST = (
    "Summarize this conversation so that you could carry on from the summary alone. Keep the "
    "goal, the decisions, the names and numbers that matter, the results of tools, and what "
    "remains to be done. Write only the summary."
)


class CompactionWriter(ResponseWriter):
    """Writes the items that replace a conversation: `kept_items`, and then the summary."""

    def __init__(self, kept_items: list[Json]) -> None:
        self._kept_items = kept_items
        self._summary = ""
        self._usage = Usage(0, 0)

    def add(self, event: GenerationEvent) -> bytes:
        if isinstance(event, TextDelta):
            self._summary += event.text
        elif isinstance(event, Usage):
            self._usage = event
        return b""

    def finish(self) -> bytes:
        if not self._summary.strip():  # The client would replace its history with nothing.
            message = "The model wrote no summary. Compact earlier, while the context has room."
            raise ApiError(message, param="input", code="empty_summary")
        return b""

    def fail(self, error: ApiError) -> bytes:
        raise error  # A compaction is never streamed.

    def build_body(self) -> Json:
        content = encode_opaque(self._summary.strip())
        item = {"id": generate_id("cmp"), "type": "compaction", "encrypted_content": content}
        return {
            "id": generate_id("resp"),
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [*self._kept_items, item],
            "usage": describe_usage(self._usage),
        }
