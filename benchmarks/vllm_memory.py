"""The planner's vLLM figures against logs of real starts: python -m benchmarks.vllm_memory FOLDER

FOLDER has `starts.json`, a list of records, and the configs that they name.
"""

import json
import statistics
import sys
from dataclasses import astuple
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from berth.checkpoints.config_shape import shape_from_config
from berth.config.options import read_deployment_config
from berth.engines.discovery import parse_version
from berth.engines.vllm.memory import VllmMemoryEstimator
from berth.engines.vllm.overhead import MEASURED, MeasuredOverheads
from berth.errors import InputError
from berth.hardware.catalog import lookup_architecture, make_default_cpu
from berth.hardware.inventory import Device, Inventory
from berth.planner.inputs import EngineInstall, ModelRequest
from berth.planner.planning import make_plan
from berth.utils.units import GIB

_FLAGS = {
    "gpu_memory_utilization": "--gpu-memory-utilization",
    "max_num_seqs": "--max-num-seqs",
    "max_num_batched_tokens": "--max-num-batched-tokens",
    "dtype": "--dtype",
    "kv_cache_dtype": "--kv-cache-dtype",
    "quantization": "--quantization",
}
_UNDATED = {True: "0.7.2", False: "0.10.1"}  # by whether the record says it ran the V0 engine


def read_records(folder):
    records = json.loads((folder / "starts.json").read_text())
    return [record | {"config": folder / record["config"]} for record in records]


def card_gib(record):
    return record["gpu_total_gib"] or record["same_card_total_gib"]


def comparable(records):
    started = (r for r in records if r["outcome"] == "started")
    return [r for r in started if r["vllm_version"] and card_gib(r) and r["kv_tokens"]]


@cache
def _shape(path):
    return shape_from_config(json.loads(path.read_text()), path)[0]


def _plan(record, **options):
    name, size = record["gpu_name"] or "GPU", int(card_gib(record) * GIB)
    backend = "rocm" if "AMD" in name else "cuda"
    devices = tuple(
        Device(
            f"{backend}:{n}",
            name,
            size,
            size,
            architecture=lookup_architecture(name),
            mask_entry=str(n),
        )
        for n in range(record["gpu_count"])
    )
    version = record["vllm_version"] or _UNDATED["V0" in (record["note"] or "")]
    build = EngineInstall("vllm", "vllm", (backend,), parse_version(version))
    request = ModelRequest("model", _shape(record["config"]), read_deployment_config(options, {}))
    inventory = Inventory(make_default_cpu([size] * len(devices)), devices)
    return make_plan([request], inventory, [build]).models[0].replicas[0]


def predict(record, constants=MEASURED):
    """Weights in GiB on the first rank, and cache tokens, with the record's own settings."""
    flags = [f"{flag}={record[key]}" for key, flag in _FLAGS.items() if record[key]]
    if not record["max_num_seqs"]:  # vLLM's default, which is not Berth's
        flags.append(f"--max-num-seqs={1024 if card_gib(record) >= 70 else 256}")
    with mock.patch.object(VllmMemoryEstimator, "measured", constants):
        replica = _plan(
            record,
            engine_args=flags,
            context=record["max_model_len"],
            tensor_parallel=record["tensor_parallel"],
            pipeline_parallel=record["pipeline_parallel"],
        )
    return replica.device_memory[0].weights_bytes / GIB, replica.kv_tokens


def errors(record, constants=MEASURED):
    """In percent."""
    logged = record["weights_gib_per_gpu"], record["kv_tokens"]
    return [100 * (a / b - 1) for a, b in zip(predict(record, constants), logged, strict=True)]


def mean_errors(pairs):
    return [statistics.mean(map(abs, column)) for column in zip(*pairs, strict=True)]


def fitted(records):
    """Least squares, as tokens are linear in the constants. One that no record shows stays 0."""
    count, step_gib = len(astuple(MEASURED)), 0.5
    base = np.array([errors(r, MeasuredOverheads(*[0] * count))[1] for r in records])
    moved = [
        [errors(r, MeasuredOverheads(*row))[1] for r in records] for row in np.eye(count) * step_gib
    ]
    slopes = (np.array(moved) - base).T / step_gib
    return MeasuredOverheads(*np.linalg.lstsq(slopes, -base, rcond=1e-3)[0])


def left_out_errors(records):
    """Each model's, with the constants fitted to the other models alone."""
    pairs = []
    for config in dict.fromkeys(record["config"] for record in records):
        constants = fitted([record for record in records if record["config"] != config])
        pairs += [errors(record, constants) for record in records if record["config"] == config]
    return pairs


def departures(record):
    """How the default plan for a failed start's model and cards is safer than that start."""
    try:
        replica = _plan(record, context=record["max_model_len"])
    except InputError:
        return ["refused"]
    ours = {
        "gpu_memory_utilization": replica.flags.number("--gpu-memory-utilization"),
        "max_num_seqs": replica.flags.count("--max-num-seqs"),
    }
    theirs = {
        "gpu_memory_utilization": record["gpu_memory_utilization"] or 0.9,
        "max_num_seqs": record["max_num_seqs"] or (1024 if card_gib(record) >= 70 else 256),
    }
    changes = [
        f"{key} {ours[key]:g}, not {theirs[key]:g}" for key in ours if ours[key] < theirs[key]
    ]
    # A cache that was too small is mended by a larger share, where running out is not.
    share = ours["gpu_memory_utilization"]
    if record["outcome"] == "kv_too_small" and share > theirs["gpu_memory_utilization"]:
        changes.append(f"gpu_memory_utilization {share:g}, with room for the context")
    return changes


def main(folder):
    records = read_records(folder)
    every = comparable(records)
    for record in every:
        print("{:55} weights {:+5.1f}%  tokens {:+6.1f}%".format(record["id"], *errors(record)))
    printed = [record for record in every if record["gpu_total_gib"]]
    print("\n| Starts | Weights | Cache tokens | Each model left out |\n|---|---|---|---|")
    for title, chosen in (("whose log gives the card's total", printed), ("in all", every)):
        weights, tokens = mean_errors(map(errors, chosen))
        left_out = mean_errors(left_out_errors(chosen))[1]
        print(f"| {len(chosen)} {title} | {weights:.2f}% | {tokens:.2f}% | {left_out:.2f}% |")
    print()
    for record in records:
        if record["outcome"] in ("oom", "kv_too_small"):
            print(f"{record['id']:58} {'; '.join(departures(record)) or 'NO SAFER'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
