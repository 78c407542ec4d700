"""vLLM's OpenAI server."""

import socket
from collections.abc import Mapping

from berth.checkpoints import safetensors_files
from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.engines.base.adapter import LaunchCommand, ServedModelConfig
from berth.engines.base.translate import RequestTranslator
from berth.engines.vllm.translate import VllmTranslator
from berth.errors import InputError
from berth.hardware import masks
from berth.planner.plan import ReplicaPlan
from berth.protocol.requests import MAX_BEAM_WIDTH
from berth.protocol.tool_calls.formats import detect_format
from berth.utils.units import format_ranges

_NO_REPORTING = {"VLLM_NO_USAGE_STATS": "1"}
_INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


class VllmAdapter:
    name = "vllm"
    runs = "most models in safetensors, on the kind of device that the build is for"
    beams = "slow; streamed only at the end, with no stop strings, penalties or logprobs"
    dialect: RequestTranslator = VllmTranslator()
    api_key_variable = "VLLM_API_KEY"

    def download(self, source: Checkpoint) -> None:
        """It downloads a hub model itself, knowing best which files it needs."""
        if source.unservable_reason:
            raise InputError(source.unservable_reason)
        if not source.repository and any(source.path.glob("*.safetensors*")):
            safetensors_files.list_tensors(source.path)

    def build_command(
        self, served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
    ) -> LaunchCommand:
        source, split, build = served.checkpoint, plan.parallel, plan.device_backend.install
        if any(name.startswith("-") for name in served.names):
            raise InputError(
                "vLLM would read a name that begins with `-` as a flag. Give a --name."
            )
        model = source.repository.name if source.repository else str(source.path)
        command = [build.program, "serve", model, "--served-model-name", *served.names]
        command += ["--max-model-len", str(plan.context)]
        command += ["--tensor-parallel-size", str(split.tensor)] if split.tensor > 1 else []
        command += ["--pipeline-parallel-size", str(split.pipeline)] if split.pipeline > 1 else []
        if plan.device_backend.backend == "cpu":
            binding = format_ranges(plan.cpus) or "all"
            if build.version >= (0, 11, 1) and not plan.cpus:
                binding = "nobind"
            env = masks.CPU_ONLY_ENV | {"VLLM_CPU_OMP_THREADS_BIND": binding}
        else:
            env = {} if plan.spans_nodes else masks.make_child_env(plan.devices)
        # Inside a placement group vLLM would choose Ray's, and wait for GPUs that Berth holds.
        if plan.placement_group and not plan.flags.find("--distributed-executor-backend"):
            command += ["--distributed-executor-backend", "ray" if plan.spans_nodes else "mp"]
        env |= {"OMP_NUM_THREADS": str(max(1, plan.threads // split.size))}
        if not plan.flags.find("--max-logprobs"):  # each step of a search asks for twice its width
            command += ["--max-logprobs", str(2 * MAX_BEAM_WIDTH)]
        command += [*_parser_flags(served, plan.flags), *plan.flags.words(), "--host", "127.0.0.1"]
        interfaces, warnings = _interfaces({} if plan.spans_nodes else environ)
        env = {**build.env, **env, **interfaces, **plan.tuning_env, **_NO_REPORTING}
        return LaunchCommand(command, env, warnings=warnings)

    def describe(self, plan: ReplicaPlan, health: bytes) -> str:
        return f"vLLM, {plan.device_backend.backend}"


def _parser_flags(served: ServedModelConfig, given: Flags) -> list[str]:
    """It looks for calls only in the answers to requests that have tools."""
    template, words = served.checkpoint.tool_template, []
    form = detect_format(template)
    parser = form.vllm_parser if form else "qwen3_coder" if "<function=" in template else None
    if parser and not given.find("--tool-call-parser"):
        words += ["--tool-call-parser", parser]
    has_parser = words or given.find("--tool-call-parser")
    if has_parser and not given.find("--enable-auto-tool-choice", "--no-enable-auto-tool-choice"):
        words.append("--enable-auto-tool-choice")
    if served.splits_reasoning and not given.find("--reasoning-parser"):
        words += ["--reasoning-parser", "qwen3" if "enable_thinking" in template else "deepseek_r1"]
    return words if served.checkpoint.shape.task == "text" else []


def _interfaces(environ: Mapping[str, str]) -> tuple[dict[str, str], tuple[str, ...]]:
    """A replica's ranks are all on this machine, so loopback can stand in for a missing one."""
    real = [name for _, name in socket.if_nameindex()]
    loopback = next((name for name in real if name.startswith("lo")), "lo")
    nccl, gloo = (environ.get(variable, "") for variable in _INTERFACE_VARIABLES)
    # NCCL takes prefixes, exact names after `=`, and names to avoid after `^`. Gloo needs each.
    exact, wanted = nccl.startswith("="), tuple(nccl.removeprefix("=").split(","))
    works = (
        nccl.startswith("^") or any(n in wanted if exact else n.startswith(wanted) for n in real),
        not gloo or set(gloo.split(",")) <= set(real),
    )
    broken = [name for name, fine in zip(_INTERFACE_VARIABLES, works, strict=True) if not fine]
    warnings = (
        f"{name}={environ[name]} names no interface here, so vLLM gets {loopback}."
        for name in broken
    )
    return dict.fromkeys(broken, loopback), tuple(warnings)
