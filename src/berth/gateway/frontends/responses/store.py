"""Keeps recent responses in memory, for `previous_response_id` and item references."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from pydantic_core import from_json, to_json

from berth.utils.units import MIB
from berth.utils.validation import Json

MAX_STORE_BYTES = 256 * MIB
MAX_STORED_RESPONSES = 16_384
_ITEM_OVERHEAD_BYTES = 256  # roughly what Python needs to hold and index one item


@dataclass(frozen=True)
class StoredResponse:
    """One turn, as JSON. It names the turn before it, so a chain holds each item only once."""

    id: str
    previous_id: str | None
    input_items: Sequence[bytes]
    output_items: dict[str, bytes]  # by id
    other_fields: bytes

    @classmethod
    def from_response(cls, response: Json, input_items: Sequence[bytes]) -> Self:
        output = {item["id"]: to_json(item) for item in response["output"]}
        other_fields = to_json(response | {"output": []})
        previous_id = response["previous_response_id"]
        return cls(response["id"], previous_id, input_items, output, other_fields)

    @property
    def items(self) -> list[bytes]:
        return [*self.input_items, *self.output_items.values()]

    @property
    def size_bytes(self) -> int:
        return len(self.other_fields) + sum(len(item) + _ITEM_OVERHEAD_BYTES for item in self.items)

    def to_json(self) -> Json:
        response: Json = from_json(self.other_fields)
        return response | {"output": list(map(from_json, self.output_items.values()))}


@dataclass
class _Partition:
    """The responses of one API key, the least recently used first."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    output_items: dict[str, bytes] = field(default_factory=dict)
    size_bytes: int = 0


class ResponseStore:
    """A bounded store. `owner` is the index of an API key, and no owner sees another's responses.

    When the store is full, the owner who holds the most loses a response, so a busy client cannot
    push out a quiet one's conversation.
    """

    def __init__(
        self, max_bytes: int = MAX_STORE_BYTES, max_responses: int = MAX_STORED_RESPONSES
    ) -> None:
        self._max_bytes = max_bytes
        self._min_charge_bytes = max_bytes // max_responses  # This also bounds their number.
        self._partitions = defaultdict[int | None, _Partition](_Partition)

    def add(self, owner: int | None, response: StoredResponse) -> None:
        partition = self._partitions[owner]
        partition.responses[response.id] = response
        partition.output_items |= response.output_items
        partition.size_bytes += self._compute_charge(response)
        self.find_chain(owner, response.id)
        partitions = self._partitions.values()
        while sum(each.size_bytes for each in partitions) > self._max_bytes:
            largest = max(partitions, key=lambda each: each.size_bytes)
            self._remove(largest, next(iter(largest.responses)))

    def find(self, owner: int | None, response_id: str) -> StoredResponse | None:
        return self._partitions[owner].responses.get(response_id)

    def find_item(self, owner: int | None, item_id: str) -> bytes | None:
        return self._partitions[owner].output_items.get(item_id)

    def find_chain(self, owner: int | None, response_id: str) -> list[StoredResponse] | None:
        """Return a response and those before it, the oldest first, or None if one is missing.

        Each counts as used later than its successors, so eviction never breaks a chain in two.
        """
        responses, chain = self._partitions[owner].responses, []
        next_id: str | None = response_id
        while next_id:
            if (response := responses.get(next_id)) is None:
                return None
            responses.move_to_end(next_id)
            chain.append(response)
            next_id = response.previous_id
        return chain[::-1]

    def delete(self, owner: int | None, response_id: str) -> None:
        self._remove(self._partitions[owner], response_id)

    def _remove(self, partition: _Partition, response_id: str) -> None:
        response = partition.responses.pop(response_id)
        partition.size_bytes -= self._compute_charge(response)
        for item_id in response.output_items:
            del partition.output_items[item_id]

    def _compute_charge(self, response: StoredResponse) -> int:
        return max(response.size_bytes, self._min_charge_bytes)
