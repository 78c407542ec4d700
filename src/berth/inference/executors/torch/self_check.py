"""Start-up checks, which compare each fast path with the reference path on this very device."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from berth.inference.executor_interface import (
    NO_BLOCK,
    NO_STATE,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    StateRun,
)
from berth.inference.executors.torch.attention import (
    AttentionLayer,
    DecodeAttention,
    reference_decode_attention,
)
from berth.inference.executors.torch.batch import BatchPacker
from berth.inference.executors.torch.kv_cache import KVCache
from berth.inference.executors.torch.recurrent import (
    RecurrentKernel,
    RecurrentLayer,
    reference_recurrence,
)
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

logger = logging.getLogger(__name__)

# Relative to the largest value. A few roundings in each type stay within these.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
# A synthetic request: its tokens, how many of them its beams share, and its number of beams.
BeamRequest = tuple[int, int, int]
_DEFAULT_REQUESTS = ((1, 0, 1), (16, 0, 1), (150, 100, 3), (77, 64, 11), (1100, 0, 1))
# A new sequence that goes on in a second slot, and then two forks, of which one is in place.
_STATE_RUNS = (
    StateRun(0, 9, NO_STATE, 0),
    StateRun(9, 2, 0, 1),
    StateRun(11, 1, 2, 3),
    StateRun(12, 1, 2, 2),
)


def run_check(check: Callable[[], None], feature: str) -> bool:
    """Return whether `check` passed. If not, log that decoding goes on without `feature`."""
    try:
        check()
    except Exception as error:  # a compiler or a driver may raise anything
        lines = str(error).strip().splitlines() or [type(error).__name__]
        message = "Decoding runs without %s, because the check at start-up failed: %.300s"
        logger.warning(message, feature, lines[-1])
        return False
    return True


def require_close(actual: Tensor, expected: Tensor) -> None:
    error = float((actual.float() - expected.float()).abs().max() / expected.abs().max())
    if not error <= _TOLERANCES[expected.dtype]:  # written so that NaN fails too
        raise ArithmeticError(f"The result has a relative error of {error:.2g}.")


def make_decode_batch(
    spec: KVCacheSpec, requests: Sequence[BeamRequest]
) -> tuple[ForwardBatch, int]:
    """Make a batch with a row for each beam, over shuffled blocks, and count the blocks."""
    num_blocks = sum(count_blocks(num_tokens) * num_beams for num_tokens, _, num_beams in requests)
    free = random.Random(0).sample(range(num_blocks), num_blocks)
    kv = KVCacheMetadata()
    batch = ForwardBatch({spec: kv})
    for num_tokens, num_shared_tokens, num_beams in requests:
        shared = [free.pop() for _ in range(num_shared_tokens // BLOCK_SIZE)]
        num_expired = max(0, num_tokens - (spec.sliding_window or num_tokens)) // BLOCK_SIZE
        batch.request_start_per_token += [len(batch.input_ids)] * num_beams
        batch.input_ids += [0] * num_beams
        batch.positions += [num_tokens - 1] * num_beams
        for _ in range(num_beams):
            table = shared + [free.pop() for _ in range(count_blocks(num_tokens) - len(shared))]
            kv.table_starts.append(len(kv.block_tables))
            kv.block_tables += [NO_BLOCK] * num_expired + table[num_expired:]
    return batch, num_blocks


def check_decode_attention(
    decode_attention: DecodeAttention,
    model_layer: AttentionLayer,
    max_group_size: int,
    requests: Sequence[BeamRequest] = _DEFAULT_REQUESTS,
) -> None:
    """Compare a kernel with the reference, on random data in the shapes and type of a layer."""
    shape, like, num_heads = model_layer.cache.shape, model_layer.cache.keys, model_layer.num_heads
    spec = KVCacheSpec() if shape.pool == "cross" else shape.pool
    batch, num_blocks = make_decode_batch(spec, requests)
    num_rows, kv_cache = len(batch.input_ids), KVCache(lambda _: num_blocks)
    cache = kv_cache.add_layer(shape._replace(pool=spec))
    kv_cache.allocate(like.dtype, like.device)
    cache.keys.normal_()
    cache.values.normal_()
    sinks = None if model_layer.sinks is None else torch.randn_like(model_layer.sinks)
    layer = AttentionLayer(cache, num_heads, shape.head_size**-0.5, sinks)
    packer = BatchPacker(like.device, kv_cache, num_rows, num_blocks)
    packer.max_group_size = max_group_size
    metadata = packer.pack(batch).attention_metadata[spec]
    # As in a model, the queries are a part of each row of a wider tensor.
    queries = like.new_empty(num_rows, 2, num_heads, shape.head_size).normal_()[:, 0]
    actual, expected = like.new_zeros(2, num_rows, num_heads, shape.value_size)
    decode_attention(actual, queries, layer, metadata)
    reference_decode_attention(expected, queries, layer, metadata)
    require_close(actual, expected)


def check_recurrence(
    kernel: RecurrentKernel, model_layer: RecurrentLayer, dtype: torch.dtype
) -> None:
    """Compare a kernel's outputs and states with the reference's, on random inputs to a layer."""
    device, widths = model_layer.states.device, model_layer.input_widths
    zeros = [0] * sum(run.num_tokens for run in _STATE_RUNS)
    batch = ForwardBatch({}, input_ids=zeros, positions=zeros, state_runs=list(_STATE_RUNS))
    padded_size = len(zeros) + 3
    packer = BatchPacker(device, KVCache(lambda _: 0), padded_size, 0)
    metadata = packer.pack(batch, padded_size).state_metadata
    assert metadata
    # As in a model, each input is a part of each row of a wider tensor.
    inputs = torch.randn(padded_size, sum(widths), dtype=dtype, device=device).split(widths, 1)
    states = torch.randn(5, *model_layer.spec.state_shape, device=device)
    actual, expected = (replace(model_layer, states=states.clone()) for _ in range(2))
    require_close(
        kernel(actual, metadata, inputs)[: len(zeros)],
        reference_recurrence(expected, metadata, inputs)[: len(zeros)],
    )
    require_close(actual.states, expected.states)
