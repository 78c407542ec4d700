"""vLLM's OpenAI server."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from berth.api.errors import invalid
from berth.api.requests import GenerationRequest
from berth.checkpoints import weights
from berth.checkpoints.source import Source
from berth.engines.adapter import Launch, Served
from berth.errors import InputError
from berth.hardware import masks
from berth.planner.plan import ReplicaPlan
from berth.units import ranges_text

_NO_REPORTING = {"VLLM_NO_USAGE_STATS": "1"}


class VllmAdapter:
    name = "vllm"
    key_variable = "VLLM_API_KEY"

    def complete(self, source: Source) -> None:
        """It downloads a hub model itself, knowing best which files it needs."""
        if not source.repository and any(source.path.glob("*.safetensors*")):
            weights.list_tensors(source.path)

    def launch(self, served: Served, plan: ReplicaPlan) -> Launch:
        source, split, build = served.source, plan.split, plan.route.build
        if any(name.startswith("-") for name in served.names):
            raise InputError(
                "vLLM would read a name that begins with `-` as a flag. Give a --name."
            )
        model = source.repository.name if source.repository else str(source.path)
        command = [build.program, "serve", model, "--served-model-name", *served.names]
        command += ["--max-model-len", str(plan.context)]
        command += ["--tensor-parallel-size", str(split.tensor)] if split.tensor > 1 else []
        command += ["--pipeline-parallel-size", str(split.pipeline)] if split.pipeline > 1 else []
        if plan.route.backend == "cpu":
            binding = ranges_text(plan.cpus) or "all"
            if build.version >= (0, 11, 1) and not plan.cpus:
                binding = "nobind"
            env = masks.NO_ACCELERATOR | {"VLLM_CPU_OMP_THREADS_BIND": binding}
        else:
            env = masks.for_child(plan.devices)
        env |= {"OMP_NUM_THREADS": str(max(1, plan.threads // split.size))}
        command += [*plan.flags.words(), "--host", "127.0.0.1"]
        return Launch(command, {**build.env, **env, **plan.tuning, **_NO_REPORTING})

    def describe(self, plan: ReplicaPlan, health: Mapping[str, Any]) -> str:
        return f"vLLM, {plan.route.backend}"

    def translate(self, request: GenerationRequest) -> bytes:
        if (request.width or 1) > 1:
            raise invalid(str(request.width_field), "beam search needs the built-in engine.")
        return to_json(request.model_dump(exclude_unset=True))
