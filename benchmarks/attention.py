"""Paged attention alone: its speed on each type of KV cache, and the int8 cache's accuracy."""

import argparse
import inspect
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.results import PUBLISHED, Table, describe_cpu
from benchmarks.workloads import download_model
from berth.checkpoints.store import open_checkpoint
from berth.inference.config import EngineConfig
from berth.inference.executor_interface import ForwardBatch, KVCacheMetadata
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.executor import CpuExecutor
from berth.inference.executors.cpu.kv_cache import allocate_kv_cache
from berth.protocol.engine_limits import BLOCK_SIZE, CPU_MAX_NUM_BATCHED_TOKENS, count_blocks

_DTYPES = ("float16", "int8")
_NUM_HEADS, _NUM_KV_HEADS, _HEAD_SIZE = 32, 8, 64  # a layer of Llama-3.2-1B
# The number of sequences, their length, and how many of each one's tokens are new.
_WORKS = {
    "A prompt of 384 tokens": (1, 384, 384),
    "256 prompt tokens at 4k": (1, 4096, 256),
    "256 prompt tokens at 32k": (1, 32768, 256),
    "16 decodes at 48": (16, 48, 1),
    "1 decode at 4k": (1, 4096, 1),
    "1 decode at 32k": (1, 32768, 1),
}
_COLD_BYTES = 2**28  # Decoding goes through this much of KV caches, so that it reads from memory.
_SCORED_PER_CHUNK = 32


def _int32(values: object) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _time_attention(
    instruction_set: str, dtype: str, num_seqs: int, length: int, num_new: int
) -> str:
    rng, num_tokens = np.random.default_rng(0), num_seqs * length
    sizes = (_NUM_KV_HEADS, _HEAD_SIZE, count_blocks(num_tokens), dtype)
    keys, values = rng.standard_normal((2, num_tokens, _NUM_KV_HEADS * _HEAD_SIZE), np.float32)
    filled, write = allocate_kv_cache(*sizes), _kernels.Program(instruction_set)
    slots = _int32(range(num_tokens))
    write.write_kv(_int32([num_tokens]), filled, _HEAD_SIZE, keys, values, slots)
    write.run()

    requests = np.repeat(_int32(range(num_seqs)), num_new)
    positions = np.tile(_int32(range(length - num_new, length)), num_seqs)
    tables = (requests * (length // BLOCK_SIZE), _int32(range(count_blocks(num_tokens))))
    queries = 2 * rng.standard_normal((len(positions), _NUM_HEADS * _HEAD_SIZE), np.float32)
    rows = (_int32([len(positions)]), np.empty_like(queries), queries)
    num_layers = 1 if num_new > 1 else _COLD_BYTES // filled.nbytes
    program = _kernels.Program(instruction_set)
    for _ in range(num_layers):
        cache = allocate_kv_cache(*sizes)
        cache[:] = filled
        indices = (positions, requests, *tables)
        program.paged_attention(*rows, cache, _HEAD_SIZE, *indices, 0, _HEAD_SIZE**-0.5)

    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - start)
    seconds = min(times) / num_layers
    if num_new == 1:
        return f"{seconds * 1e3:.3g} ms, {filled.nbytes / seconds / 1e9:.0f} GB/s"
    multiply_adds = 2 * _NUM_HEADS * _HEAD_SIZE * int((positions + 1).sum())
    return f"{seconds * 1e3:,.1f} ms, {multiply_adds / seconds / 1e9:.0f} G/s"


def measure_speed(threads: int) -> Iterator[list[str]]:
    """Yields the heading, and then a row for each work."""
    _kernels.set_threads(threads)
    best, *others = _kernels.instruction_sets()
    cases = [(name, dtype) for name in (best, *{"avx2"} & set(others)) for dtype in _DTYPES]
    yield ["Work", *(f"{name}, {dtype}" for name, dtype in cases)]
    for title, sizes in _WORKS.items():
        yield [title, *(_time_attention(*case, *sizes) for case in cases)]


def _compute_logprobs(executor: CpuExecutor, token_ids: list[int]) -> NDArray[np.float32]:
    """Prefills the tokens, and returns the log-probabilities after the last few of each chunk."""
    rows, table = [], list(range(count_blocks(len(token_ids))))
    for start in range(0, len(token_ids), CPU_MAX_NUM_BATCHED_TOKENS):
        chunk = token_ids[start : start + CPU_MAX_NUM_BATCHED_TOKENS]
        positions, zeros = list(range(start, start + len(chunk))), [0] * len(chunk)
        batch = ForwardBatch(
            dict.fromkeys(executor.kv_cache_specs, KVCacheMetadata(positions, zeros, table)),
            input_ids=chunk,
            positions=positions,
            request_start_per_token=zeros,
            logits_indices=list(range(len(chunk)))[-_SCORED_PER_CHUNK:],
        )
        logits = executor.forward(batch)
        logits = logits - logits.max(1, keepdims=True)
        rows.append(logits - np.log(np.exp(logits).sum(1, keepdims=True, dtype=np.float64)))
    return np.concatenate(rows, dtype=np.float32)


def measure_accuracy(folder: Path, length: int, threads: int) -> Iterator[list[str]]:
    """Compares the caches under float32 weights, so that nothing else is rounded."""
    checkpoint = open_checkpoint(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    exact, rounded = (
        CpuExecutor(EngineConfig(checkpoint, "float32", length, length, threads, kv_precision=x))
        for x in _DTYPES
    )
    texts = {"Prose": topics["specialnames"], "Code": inspect.getsource(argparse)}
    yield ["Text", "KL divergence, first quarter", "Last quarter", "Same top token"]
    for title, text in texts.items():
        token_ids = tokenizer.encode(text).ids[:length]
        expected, actual = (_compute_logprobs(each, token_ids) for each in (exact, rounded))
        divergences = np.einsum("tv,tv->t", np.exp(expected), expected - actual)
        first, *_, last = (f"{part.mean():.5f}" for part in np.array_split(divergences, 4))
        same = np.mean(expected.argmax(1) == actual.argmax(1))
        yield [f"{title}, {len(token_ids):,} tokens", first, last, f"{same:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", metavar="MODEL", help="Measure accuracy on this Hub model.")
    parser.add_argument("--tokens", type=int, default=8192, help="The length of each text.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--results", type=Path, default=PUBLISHED, help="The file to write to.")
    arguments = parser.parse_args()
    name, command = "attention", "python -m benchmarks.attention"
    if model := arguments.accuracy:
        name, command = "kv-accuracy", f"{command} --accuracy {model}"
        rows = measure_accuracy(download_model(model), arguments.tokens, arguments.threads)
    else:
        rows = measure_speed(arguments.threads)
    columns, conditions = next(rows), {"cpu": describe_cpu(), "threads": arguments.threads}
    table = Table(arguments.results, name, columns, conditions, command)
    print(" | ".join(columns))
    for row in rows:
        print(" | ".join(row), flush=True)
        table.write_row(row)


if __name__ == "__main__":
    main()
