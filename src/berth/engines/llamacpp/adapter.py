"""llama.cpp's server."""

import re
from collections.abc import Mapping

from berth.checkpoints.checkpoint import Checkpoint
from berth.engines.base.adapter import LaunchCommand, ServedModelConfig
from berth.engines.base.translate import RequestTranslator
from berth.engines.llamacpp.translate import LlamaCppTranslator
from berth.hardware import masks
from berth.hardware.inventory import parse_device_name
from berth.planner.plan import ReplicaPlan
from berth.utils.units import MIB

_POOLING_FLAGS = ("--embedding", "--embeddings", "--rerank", "--reranking")
_PROMPT_CACHE_MIB = 8192  # what each process may take from the host, unless it is told


class LlamaCppAdapter:
    name = "llamacpp"
    runs = "GGUF files, on a CPU or any GPU that a build reaches; images too, with a projector"
    beams = "none"
    dialect: RequestTranslator = LlamaCppTranslator()
    api_key_variable = "LLAMA_API_KEY"

    def download(self, source: Checkpoint) -> None:
        source.download()

    def build_command(
        self, served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
    ) -> LaunchCommand:
        source, build = served.checkpoint, plan.device_backend.install
        names, env, notes = _devices(plan)
        command = [build.program, "-m", str(source.path), "--alias", served.names[0]]
        if source.projector and not plan.flags.find("-mm", "--mmproj", "--no-mmproj"):
            command += ["--mmproj", str(source.projector)]
        command += ["--device", names, "-t", str(plan.threads), *plan.flags.words()]
        if source.projector and plan.device_backend.backend == "cpu":
            command.append("--no-mmproj-offload")
        elif source.projector:  # it would take the first GPU of all
            env["MTMD_BACKEND_DEVICE"] = names.partition(",")[0]
        if not plan.flags.find("--reasoning-format") and "LLAMA_ARG_THINK" not in environ:
            env["LLAMA_ARG_THINK"] = "deepseek" if served.splits_reasoning else "none"
        if not plan.flags.find("--jinja", "--no-jinja") and "LLAMA_ARG_JINJA" not in environ:
            env["LLAMA_ARG_JINJA"] = "1"  # without it, older builds refuse tools
        if source.shape.is_embedding and not plan.flags.find(*_POOLING_FLAGS):
            command.append("--embeddings")
        spare_mib = plan.spare_host_bytes // 2 // MIB // 256 * 256
        if spare_mib < _PROMPT_CACHE_MIB and not plan.flags.find("-cram", "--cache-ram"):
            env["LLAMA_ARG_CACHE_RAM"] = str(spare_mib)
        return LaunchCommand([*command, "--host", "127.0.0.1"], {**build.env, **env}, notes=notes)

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        return f"llama.cpp, {plan.device_backend.backend}"


def _devices(plan: ReplicaPlan) -> tuple[str, dict[str, str], tuple[str, ...]]:
    """`--device`, the masks, and what to say of them.

    A CUDA or ROCm process opens every card that it can see, so the rest are masked as well.
    """
    route = plan.device_backend
    if route.backend == "cpu":
        return "none", dict(masks.CPU_ONLY_ENV), ()
    listed = route.install.device_names.items()
    known = {
        device_id: name for name, device_id in listed if parse_device_name(name)[0] == route.backend
    }
    names = [known[device.id] for device in plan.devices]
    mask = masks.make_child_env(plan.devices) if route.backend == plan.devices[0].backend else {}
    if not mask or len(known) == len(names):
        return ",".join(names), {}, ()
    within = [re.sub("[0-9]+$", str(index), name) for index, name in enumerate(names)]
    note = "Each replica sees only its own cards, so its --device counts them from 0."
    return ",".join(within), mask, (note,) if within != names else ()
