"""Berth's own engine, reached as a process like any other."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from berth.api.requests import GenerationRequest
from berth.checkpoints.config import CONFIG_FILE, read_config
from berth.checkpoints.files import read_json
from berth.engines.adapter import Binding, Launch
from berth.errors import InputError
from berth.planner.plan import ReplicaPlan

# Each names a module in berth.inference.models.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
_MAX_HEAD_SIZE = 256
# The kernels have their own threads; these libraries' pools would only fight them for cores.
_NO_OTHER_POOLS = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class BuiltinAdapter:
    name = "builtin"

    def check_model(self, folder: Path, model: str) -> None:
        if problem := _unsupported(folder):
            raise InputError(f"The built-in engine cannot run {model}: {problem}.")

    def launch(self, folder: Path, plan: ReplicaPlan, binding: Binding) -> Launch:
        # -P keeps the working directory, which may be a stranger's model, off the import path.
        command = [sys.executable, "-P", "-m", "berth.inference", str(folder)]
        command += ["--port", str(binding.port), "--precision", plan.precision]
        command += ["--threads", str(plan.threads), "--context", str(plan.context)]
        command += ["--kv-tokens", str(plan.kv_tokens)]
        return Launch(command, {**_NO_OTHER_POOLS, "BERTH_ENGINE_KEY": binding.key})

    def describe(self, plan: ReplicaPlan, health: Mapping[str, Any]) -> str:
        threads = f"{plan.threads} thread{'s' if plan.threads > 1 else ''}"
        return f"built-in engine, {plan.precision}, {health['kernels']} kernels, {threads}"

    def translate(self, request: GenerationRequest) -> bytes:
        return request.model_dump_json(exclude_unset=True).encode()


def _unsupported(folder: Path) -> str | None:
    raw = read_json(folder / CONFIG_FILE)
    if raw.get("model_type") not in FAMILIES:
        return f"its model_type is {raw.get('model_type')!r}, not one of {', '.join(FAMILIES)}"
    if raw.get("quantization_config") or raw.get("quantization"):
        return "it is already quantised. Name the original, and Berth rounds it to int8 as it loads"
    config = read_config(folder)
    rope = config.rope_parameters
    if rope.rope_type not in _ROPE_TYPES:
        return f"its rope_type is {rope.rope_type!r}, not one of {', '.join(_ROPE_TYPES)}"
    if rope.partial_rotary_factor != 1:
        return f"its partial_rotary_factor is {rope.partial_rotary_factor}, not 1"
    if config.hidden_act not in ("silu", "swish"):
        return f"its hidden_act is {config.hidden_act!r}, not silu"
    if config.head_size % 2 or not 0 < config.head_size <= _MAX_HEAD_SIZE:
        return f"its head_dim is {config.head_size}, not an even number up to {_MAX_HEAD_SIZE}"
    return None
