"""Compares the vLLM memory estimates with the logs of real starts.

Usage: python -m benchmarks.vllm_memory FOLDER

FOLDER has `starts.json`, which is a list of records, and the model configs that they name.
"""

import json
import statistics
import sys
from dataclasses import fields
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

from berth.checkpoints.config_shape import shape_from_config
from berth.checkpoints.safetensors_checkpoint import SafetensorsCheckpoint
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.install import EngineInstall, parse_version
from berth.engines.registry import ADAPTERS
from berth.engines.vllm import overhead
from berth.engines.vllm.overhead import MeasuredOverheads
from berth.errors import InputError
from berth.hardware.catalog import lookup_architecture, make_default_cpu
from berth.hardware.inventory import Device, Inventory
from berth.planner.inputs import Machine, ModelRequest
from berth.planner.planning import make_plan
from berth.utils.units import GIB

# The keys of a record that are also flags of `vllm serve`.
_FLAG_KEYS = (
    *("gpu_memory_utilization", "max_num_seqs", "max_num_batched_tokens"),
    *("dtype", "kv_cache_dtype", "quantization"),
)


def read_records(folder):
    records = json.loads((folder / "starts.json").read_text())
    return [record | {"config": folder / record["config"]} for record in records]


def select_successful(records):
    """Return the starts that succeeded, and whose log has enough to compare with."""
    started = (record for record in records if record["outcome"] == "started")
    return [r for r in started if r["vllm_version"] and _gpu_gib(r) and r["kv_tokens"]]


def select_failed(records):
    return [record for record in records if record["outcome"] in ("oom", "kv_too_small")]


def _gpu_gib(record):
    return record["gpu_total_gib"] or record["same_card_total_gib"]


def _max_num_seqs(record):
    """Return the start's setting, or else vLLM's default, which is not Berth's."""
    return record["max_num_seqs"] or (1024 if _gpu_gib(record) >= 70 else 256)


@cache
def _read_checkpoint(path):
    config = json.loads(path.read_text())
    return SafetensorsCheckpoint(path=path, config=config, shape=shape_from_config(config, path)[0])


def _plan_replica(record, **options):
    """Plan the record's model and context on the record's GPUs and vLLM version."""
    name, size_bytes = record["gpu_name"] or "GPU", int(_gpu_gib(record) * GIB)
    backend = "rocm" if "AMD" in name else "cuda"
    architecture = lookup_architecture(name)
    devices = tuple(
        Device(
            f"{backend}:{i}",
            name,
            size_bytes,
            size_bytes,
            architecture=architecture,
            mask_entry=str(i),
        )
        for i in range(record["gpu_count"])
    )
    # A record without a version may still say which of vLLM's two engines it ran.
    version = record["vllm_version"] or ("0.7.2" if "V0" in (record["note"] or "") else "0.10.1")
    install = EngineInstall("vllm", "vllm", (backend,), parse_version(version))
    inventory = Inventory(make_default_cpu([size_bytes] * len(devices)), devices)
    config = DeploymentConfig(context=record["max_model_len"], **options)
    request = ModelRequest("model", _read_checkpoint(record["config"]), config, ADAPTERS["vllm"])
    machine = Machine(inventory, [install], {"vllm": ADAPTERS["vllm"]})
    return make_plan([request], machine).models[0].replicas[0]


def compute_errors(record, measured=overhead.MEASURED):
    """Return the errors in the first rank's weights and in the KV cache's tokens, in percent."""
    settings = record | {"max_num_seqs": _max_num_seqs(record)}
    flags = [f"--{key}={settings[key]}" for key in _FLAG_KEYS if settings[key]]
    with mock.patch.object(overhead, "MEASURED", measured):
        replica = _plan_replica(
            record,
            engine_args=Flags.parse(flags),
            tensor_parallel=record["tensor_parallel"],
            pipeline_parallel=record["pipeline_parallel"],
        )
    weights_ratio = replica.device_memory[0].weights_bytes / GIB / record["weights_gib_per_gpu"]
    return 100 * (weights_ratio - 1), 100 * (replica.kv_tokens / record["kv_tokens"] - 1)


def fit_overheads(records):
    """Fit the constants by least squares, since the KV cache's tokens are linear in them.

    A constant that affects none of the records stays 0.
    """

    def token_errors(constants_gib):
        return np.array([compute_errors(r, MeasuredOverheads(*constants_gib))[1] for r in records])

    num_constants, step_gib = len(fields(MeasuredOverheads)), 0.5
    intercepts = token_errors([0] * num_constants)
    stepped = np.array([token_errors(row) for row in np.eye(num_constants) * step_gib])
    slopes = (stepped - intercepts).T / step_gib
    return MeasuredOverheads(*np.linalg.lstsq(slopes, -intercepts, rcond=1e-3)[0])


def compute_mean_errors(records):
    """Return the mean absolute errors in the weights, the tokens, and the held-out tokens.

    For the last, each model is estimated with constants fitted to the other models alone.
    """
    held_out = []
    for config in dict.fromkeys(record["config"] for record in records):
        measured = fit_overheads([record for record in records if record["config"] != config])
        held_out += [compute_errors(r, measured)[1] for r in records if r["config"] == config]
    weights, tokens = zip(*map(compute_errors, records), strict=True)
    return [statistics.mean(map(abs, errors)) for errors in (weights, tokens, held_out)]


def list_safer_choices(record):
    """List the ways in which Berth's default plan is safer than a start that failed."""
    try:
        flags = _plan_replica(record).flags
    except InputError:
        return ["refused"]
    choices = []
    utilization = flags.number("--gpu-memory-utilization")
    failed_utilization = record["gpu_memory_utilization"] or 0.9
    if utilization < failed_utilization:
        choices.append(f"gpu_memory_utilization {utilization:g}, not {failed_utilization:g}")
    if (max_num_seqs := flags.count("--max-num-seqs")) < _max_num_seqs(record):
        choices.append(f"max_num_seqs {max_num_seqs}, not {_max_num_seqs(record)}")
    # A higher utilization fixes a KV cache that was too small, but not an out-of-memory error.
    if record["outcome"] == "kv_too_small" and utilization > failed_utilization:
        choices.append(f"gpu_memory_utilization {utilization:g}, with room for the context")
    return choices


def main(folder):
    records = read_records(folder)
    starts = select_successful(records)
    for record in starts:
        weights, tokens = compute_errors(record)
        print(f"{record['id']:55} weights {weights:+5.1f}%  tokens {tokens:+6.1f}%")
    with_total = [record for record in starts if record["gpu_total_gib"]]
    print("\n| Starts | Weights | KV cache tokens | Model held out |\n|---|---|---|---|")
    for label, chosen in (("whose log gives the GPU's total", with_total), ("in all", starts)):
        errors = " | ".join(f"{error:.2f}%" for error in compute_mean_errors(chosen))
        print(f"| {len(chosen)} {label} | {errors} |")
    print()
    for record in select_failed(records):
        print(f"{record['id']:58} {'; '.join(list_safer_choices(record)) or 'NO SAFER'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
