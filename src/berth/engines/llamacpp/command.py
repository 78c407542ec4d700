"""Builds the `llama-server` command and environment of a replica."""

import re
from collections.abc import Mapping

from berth.engines.base import LaunchCommand, ReplicaPlan, ServedModelConfig
from berth.engines.base.templates import note_missing_template
from berth.hardware import masks
from berth.hardware.inventory import parse_device_name
from berth.utils.units import MIB

_POOLING_FLAGS = ("--embedding", "--embeddings", "--rerank", "--reranking")
_DEFAULT_PROMPT_CACHE_MIB = 8192  # Each llama-server may take this much host memory by default.


def build_command(
    served: ServedModelConfig, plan: ReplicaPlan, environ: Mapping[str, str]
) -> LaunchCommand:
    """Build the command for one replica. A flag that the user gave is never overridden.

    Optional settings are passed as `LLAMA_ARG_*` variables, which a build without them ignores.
    """
    checkpoint, flags = served.checkpoint, plan.flags
    device_names, env, notes = _select_devices(plan)
    command = [plan.install.program, "-m", str(checkpoint.path), "--alias", served.names[0]]
    if checkpoint.projector and not flags.find("-mm", "--mmproj", "--no-mmproj"):
        command += ["--mmproj", str(checkpoint.projector)]
    command += ["--device", ",".join(device_names), "-t", str(plan.threads), *flags.words()]
    if checkpoint.projector and plan.backend == "cpu":
        command.append("--no-mmproj-offload")
    elif checkpoint.projector:  # The projector ignores --device, and would take the first GPU.
        env["MTMD_BACKEND_DEVICE"] = device_names[0]
    if checkpoint.draft and flags.find("-md"):
        if not flags.find("-devd", "--device-draft", "--spec-draft-device"):
            command += ["-devd", device_names[0]]  # That is where the plan counts its memory.
        if not flags.find("--spec-type") and "LLAMA_ARG_SPEC_TYPE" not in environ:
            env["LLAMA_ARG_SPEC_TYPE"] = "draft-simple"  # Newer builds ignore -md without it.
    if checkpoint.shape.is_embedding and not flags.find(*_POOLING_FLAGS):
        command.append("--embeddings")
    if not flags.find("--reasoning-format") and "LLAMA_ARG_THINK" not in environ:
        env["LLAMA_ARG_THINK"] = "deepseek" if _splits_reasoning(served) else "none"
    if not flags.find("--jinja", "--no-jinja") and "LLAMA_ARG_JINJA" not in environ:
        env["LLAMA_ARG_JINJA"] = "1"  # Without it, older builds refuse requests that have tools.
    prompt_cache_mib = plan.spare_host_bytes // 2 // MIB // 256 * 256
    if prompt_cache_mib < _DEFAULT_PROMPT_CACHE_MIB and not flags.find("-cram", "--cache-ram"):
        env["LLAMA_ARG_CACHE_RAM"] = str(prompt_cache_mib)
    if not any(name.startswith("LLAMA_ARG_CHAT_TEMPLATE") for name in environ):
        notes += note_missing_template(checkpoint, flags)
    notes += _note_special_stops(served)
    return LaunchCommand([*command, "--host", "127.0.0.1"], {**plan.install.env, **env}, notes)


def _note_special_stops(served: ServedModelConfig) -> tuple[str, ...]:
    """An Ollama model's default stop strings are often the names of special tokens."""
    stops = served.sampling.get("stop") or ()
    stops = [stops] if isinstance(stops, str) else stops
    if not (special := [stop for stop in stops if stop in served.checkpoint.control_tokens.texts]):
        return ()
    return (
        "llama.cpp does not match stop strings against special tokens, so these end an answer only "
        f"if they are end-of-turn tokens: {', '.join(special)}.",
    )


def _splits_reasoning(served: ServedModelConfig) -> bool:
    """By default, reasoning stays in the content if its tags are plain text, such as `<think>`.

    llama-server may know a format that Berth does not, and would otherwise show its markers.
    """
    template = served.template
    if served.splits_reasoning or not (template and template.supports_thinking):
        return served.splits_reasoning
    return not (template.reasoning_format and template.reasoning_format.stays_in_content)


def _select_devices(plan: ReplicaPlan) -> tuple[list[str], dict[str, str], tuple[str, ...]]:
    """Return the names for `--device`, the visibility masks, and any note for the plan.

    A CUDA or ROCm process opens every GPU that it can see, so the other GPUs are masked too.
    """
    if plan.backend == "cpu":
        return ["none"], dict(masks.CPU_ONLY_ENV), ()
    names_by_id = {
        device_id: name
        for name, device_id in plan.install.device_names.items()
        if parse_device_name(name)[0] == plan.backend
    }
    names = [names_by_id[device.id] for device in plan.devices]
    mask = masks.make_child_env(plan.devices) if plan.backend == plan.devices[0].backend else {}
    if not mask or len(names) == len(names_by_id):
        return names, {}, ()
    masked_names = [re.sub("[0-9]+$", str(index), name) for index, name in enumerate(names)]
    note = "Each replica sees only its own GPUs, so its --device counts them from 0."
    return masked_names, mask, (note,) if masked_names != names else ()
