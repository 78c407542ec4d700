"""What a checkpoint's draft head costs. Its weights are random, so this measures no acceptance."""

import argparse
import json
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import shapes
from benchmarks.pairs import alternate_all, format_spread
from benchmarks.results import PUBLISHED, Table, describe_cpu
from benchmarks.workloads import download_model
from berth.checkpoints.store import open_checkpoint
from berth.inference.config import EngineConfig
from berth.inference.executor_interface import (
    NO_STATE,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    SamplingMetadata,
    StateRun,
)
from berth.inference.executors.factory import load_executor
from berth.protocol.engine_limits import count_blocks

_SIZE, _NUM_LAYERS, _PROMPT_LEN = 1024, 24, 256
_LAYER_TYPES = (["linear_attention"] * 3 + ["full_attention"]) * 6
# Qwen3.5-0.8B, whose head is the largest share of its model. The last layer becomes the head's.
_SHAPE = shapes.Shape(
    "qwen3.5-0.8b-shape-with-head",
    "qwen3_5_text",
    {"hidden_size": _SIZE, "intermediate_size": 3584, "num_hidden_layers": _NUM_LAYERS + 1}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    | {"layer_types": [*_LAYER_TYPES, "full_attention"]}
    | {"vocab_size": 248320, "tie_word_embeddings": True},
)


def write_checkpoint() -> Path:
    folder = shapes.write_checkpoint(_SHAPE, download_model())
    if (index := folder / "model.safetensors.index.json").exists():
        return folder
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    tensors = {f"mtp.{name}.weight": np.zeros(_SIZE, np.float32) for name in norms}
    tensors["mtp.fc.weight"] = np.eye(_SIZE, 2 * _SIZE, dtype=np.float32)
    save_file(tensors, folder / "head.safetensors")
    shard = (folder / "model.safetensors").rename(folder / "layers.safetensors")
    with safe_open(shard, "np") as file:
        names = dict.fromkeys(file.keys(), shard.name) | dict.fromkeys(tensors, "head.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": _NUM_LAYERS, "layer_types": _LAYER_TYPES}
    (folder / "config.json").write_text(json.dumps(config))
    index.write_text(json.dumps({"weight_map": names}))
    return folder


def make_batch(start: int, end: int) -> ForwardBatch:
    positions, zeros = list(range(start, end)), [0] * (end - start)
    metadata = KVCacheMetadata(positions, zeros, list(range(count_blocks(end))))
    runs = [StateRun(0, len(zeros), 0 if start else NO_STATE, 0)]
    return ForwardBatch(
        {KVCacheSpec(): metadata}, positions, positions, zeros, [len(zeros) - 1], runs
    )


def measure_seconds(function, num_calls: int) -> float:
    start = time.perf_counter()
    for _ in range(num_calls):
        function()
    return (time.perf_counter() - start) / num_calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--results", type=Path, default=PUBLISHED)
    args = parser.parse_args()
    config = EngineConfig(open_checkpoint(write_checkpoint()), "int8", 512, 512, args.threads)
    with_head, plain = load_executor(replace(config, draft_head=True)), load_executor(config)
    head, rows = with_head.draft_head, [(0, SamplingMetadata())]
    prompt, token = make_batch(0, _PROMPT_LEN), make_batch(_PROMPT_LEN, _PROMPT_LEN + 1)
    prefills = [partial(each.execute_model, prompt, rows) for each in (with_head, plain)]
    decodes = [partial(each.execute_model, token, rows) for each in (with_head, plain)]
    draft = partial(head.execute_head, token, [head.get_hidden_state(0)], rows)
    works = {
        f"A prompt of {_PROMPT_LEN} tokens": (prefills, 1),
        "A decoding step with no draft": (decodes, 20),
        "One draft token, against a decoding step": ([draft, decodes[1]], 20),
    }
    columns = ["Work", "With the head", "Without", "Ratio (range)"]
    conditions = {"cpu": describe_cpu(), "threads": args.threads}
    table = Table(
        args.results, "draft_head", columns, conditions, "python -m benchmarks.draft_head"
    )
    for title, (functions, num_calls) in works.items():
        timers = [partial(measure_seconds, function) for function in functions]
        times = [each[1:] for each in alternate_all(timers, [num_calls] * (1 + args.pairs))]
        ratios = [ours / theirs for ours, theirs in zip(*times, strict=True)]
        medians = [f"{1000 * statistics.median(each):.1f} ms" for each in times]
        cells = [title, *medians, format_spread(ratios, ".3f")]
        print(" | ".join(cells))
        table.write_row(cells)


if __name__ == "__main__":
    main()
