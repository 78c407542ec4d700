"""Before a fast path is used, it is compared with the plain one, on this device."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from berth.inference.executor_interface import (
    BLOCK_SIZE,
    NO_BLOCK,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    count_blocks,
)
from berth.inference.executors.torch.attention import AttendLone, attend_lone_plainly
from berth.inference.executors.torch.batch import Packer, packed_size
from berth.inference.executors.torch.kv_cache import Caches, Shape

# Of the largest value, as a few roundings in that type would give.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# For each request: its tokens, how many of them its beams share, and its beams.
_REQUESTS = ((1, 0, 1), (16, 0, 1), (150, 100, 3), (77, 64, 11), (1100, 0, 1))


class Disagreement(Exception):
    pass


def compare(found: Tensor, expected: Tensor) -> None:
    error = float((found.float() - expected.float()).abs().max() / expected.abs().max())
    if not error <= _TOLERANCES[expected.dtype]:
        raise Disagreement(f"it differs from the plain path by {error:.2g} of the largest value")


def forked_step(
    kind: KVCacheSpec, requests: Sequence[tuple[int, int, int]]
) -> tuple[ForwardBatch, int]:
    """One row for each beam, over shuffled blocks. Returns the number of blocks too."""
    count = sum(count_blocks(tokens) * beams for tokens, _, beams in requests)
    free = random.Random(0).sample(range(count), count)
    tables = KVCacheMetadata()
    step = ForwardBatch({kind: tables})
    for number, (tokens, shared, beams) in enumerate(requests):
        common = [free.pop() for _ in range(shared // BLOCK_SIZE)]
        passed = max(0, tokens - kind.sliding_window) // BLOCK_SIZE if kind.sliding_window else 0
        for _ in range(beams):
            table = common + [free.pop() for _ in range(count_blocks(tokens) - len(common))]
            tables.table_starts.append(len(tables.block_tables))
            tables.block_tables += [NO_BLOCK] * passed + table[passed:]
            step.input_ids.append(0)
            step.positions.append(tokens - 1)
            step.request_starts.append(number)
    return step, count


def check_attention(
    attend_lone: AttendLone,
    shape: Shape,
    sharing: int,
    group_rows: int,
    like: Tensor,
    requests: Sequence[tuple[int, int, int]] = _REQUESTS,
) -> None:
    """On random keys of a layer's shape, in the type and on the device of `like`."""
    kind = KVCacheSpec() if shape.pool == "cross" else shape.pool
    step, blocks = forked_step(kind, requests)
    rows, caches = len(step.input_ids), Caches(blocks, 0)
    cache = caches.add(shape._replace(pool=kind))
    caches.allocate(like.dtype, like.device)
    cache.keys.normal_()
    cache.values.normal_()
    packer = Packer(
        like.device, packed_size(rows, rows, 1, max(step.positions) + 1, 0), group_rows, 0, 0
    )
    reading = packer.pack(step).readings[kind]
    # They are a part of each row of a wider tensor, as in a model.
    queries = like.new_empty(rows, 2, shape.heads * sharing, shape.head_size).normal_()[:, 0]
    found, expected = like.new_zeros(2, *queries.shape)
    attend_lone(found, queries, cache, reading)
    attend_lone_plainly(expected, queries, cache, reading)
    compare(found, expected)


def passes(check: Callable[[], None], warn: Callable[[str], None], fallback: str) -> bool:
    try:
        check()
    except Exception as error:  # a compiler or a driver may raise anything
        lines = str(error).strip().splitlines() or [type(error).__name__]
        warn(f"{fallback}, since its check at start-up failed: {lines[-1][:300]}")
        return False
    return True
