"""A step as tensors. All of its integers reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from berth.inference.executor_interface import (
    BLOCK_SIZE,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    count_blocks,
)
from berth.inference.executors.torch.kv_cache import Pool

Integers = NDArray[np.int64]


class Chunk(NamedTuple):
    """Several adjacent rows of one sequence: part of a prompt."""

    first_row: int
    rows: int
    last_position: int
    table_start: int


@dataclass
class Reading:
    """How a step's rows reach one pool. Each tensor has an entry for each row, padding included."""

    slots: Tensor
    positions: Tensor  # the last that the row sees
    starts: Tensor  # of its table in `block_ids`
    # [groups, 3]: the first of a request's adjacent lone rows, their number, and how many tokens
    # they share. A group that pads has no rows.
    groups: Tensor
    block_ids: Tensor
    lone_rows: list[int]  # those that are in a group
    longest: int  # the tokens that one of those sees, at most
    chunks: list[Chunk]
    memo: dict[object, Any] = field(default_factory=dict)  # for the layers after the first


@dataclass
class Batch:
    tokens: Tensor
    positions: Tensor
    output_rows: Tensor
    readings: dict[Pool, Reading]
    copies: dict[KVCacheSpec, Tensor]  # [2, copies]: sources and targets


class Packer:
    """With the same `padded_rows`, every tensor but the copies is at the same address each time."""

    def __init__(
        self,
        device: torch.device,
        capacity: int,
        group_rows: int,
        spare_slot: int,
        cross_positions: int,
    ) -> None:
        self._buffer = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._group_rows = group_rows
        self._spare_slot = spare_slot
        self._cross_positions = cross_positions

    def pack(self, step: ForwardBatch, padded_rows: int | None = None) -> Batch:
        rows = padded_rows or len(step.input_ids)
        pools: dict[Pool, KVCacheMetadata] = dict(step.kv_metadata.items())
        if self._cross_positions:
            pools["cross"] = step.cross_kv_metadata
        parts: list[Integers] = []
        used = 0

        def put(
            values: Sequence[int] | Integers, length: int | None = None, fill: int = 0
        ) -> Tensor:
            nonlocal used
            length = len(values) if length is None else length
            part = np.full(length + length % 2, fill, np.int64)  # kernels like 16-byte alignment
            part[: len(values)] = values
            parts.append(part)
            used += len(part)
            return self._buffer[used - len(part) :][:length]

        tokens, positions = put(step.input_ids, rows), put(step.positions, rows)
        output_rows = put(step.logits_indices, padded_rows)
        runs = _runs(next(iter(step.kv_metadata.values())).table_starts)
        lone_rows = [first for first, count in runs if count == 1]
        spans = self._spans(lone_rows, step.request_starts)
        # The tables come after everything of a fixed size, and `starts` count from the first.
        tables = {pool: np.array(each.block_tables, np.int64) for pool, each in pools.items()}
        readings, offset = {}, 0
        for pool, each in pools.items():
            seen = (
                [self._cross_positions - 1] * len(step.input_ids)
                if pool == "cross"
                else step.positions
            )
            starts = [offset + start for start in each.table_starts]
            groups = [
                number
                for first, count in spans
                for number in (
                    first,
                    count,
                    _shared(tables[pool], each.table_starts, seen, first, count),
                )
            ]
            readings[pool] = Reading(
                put(each.slot_mapping, rows, self._spare_slot),
                put(seen, rows),
                put(starts, rows),
                put(groups, padded_rows and 3 * padded_rows).view(-1, 3),
                self._buffer,
                lone_rows,
                max((seen[row] + 1 for row in lone_rows), default=0),
                [Chunk(at, n, seen[at + n - 1], starts[at]) for at, n in runs if n > 1],
            )
            offset += len(each.block_tables)
        for reading in readings.values():
            reading.block_ids = self._buffer[used:]
        put(np.concatenate(list(tables.values())))
        copies = {
            kind: put(each.blocks_to_copy[::2] + each.blocks_to_copy[1::2]).view(2, -1)
            for kind, each in step.kv_metadata.items()
            if each.blocks_to_copy
        }
        self._buffer[:used].copy_(torch.from_numpy(np.concatenate(parts)))
        return Batch(tokens, positions, output_rows, readings, copies)

    def _spans(self, lone_rows: list[int], requests: list[int]) -> list[list[int]]:
        spans: list[list[int]] = []
        for row in lone_rows:
            first, count = spans[-1] if spans else (0, self._group_rows)
            if (
                first + count == row
                and requests[first] == requests[row]
                and count < self._group_rows
            ):
                spans[-1][1] += 1
            else:
                spans.append([row, 1])
        return spans


def packed_size(step_rows: int, sequences: int, pools: int, context: int, cross: int) -> int:
    """The most integers that a step can hold."""
    tables = sequences * (pools * count_blocks(context) + count_blocks(cross))
    return (3 + 8 * (pools + 1)) * (step_rows + 2) + tables


def _runs(starts: list[int]) -> list[tuple[int, int]]:
    """Each sequence's first row, and its number of rows."""
    edges = [row for row, start in enumerate(starts) if not row or start != starts[row - 1]]
    return [(first, end - first) for first, end in pairwise([*edges, len(starts)])]


def _shared(ids: Integers, starts: list[int], seen: list[int], first: int, count: int) -> int:
    """How many of their first tokens are in the very same blocks."""
    tokens = min(seen[first : first + count]) + 1
    if starts[first] == starts[first + count - 1]:
        return tokens
    tables = ids[np.add.outer(starts[first : first + count], np.arange(count_blocks(tokens)))]
    differing = np.flatnonzero((tables != tables[0]).any(0))
    return int(differing[0]) * BLOCK_SIZE if len(differing) else tokens
