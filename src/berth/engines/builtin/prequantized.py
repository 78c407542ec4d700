"""How well the built-in engine suits a GGUF file or a quantized checkpoint on a device.

Another engine reads each of these formats too, and keeps the weights at their stored size on any
device. The built-in engine gives way to it wherever the user would otherwise lose something.
"""

from dataclasses import replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.settings import DeploymentConfig
from berth.engines.base import (
    CapacityRequest,
    DeviceBudget,
    EngineInstall,
    EnginePriority,
    MemoryEstimate,
    ParallelConfig,
    Supported,
    Unsupported,
)
from berth.engines.builtin.memory import BuiltinMemoryEstimator
from berth.engines.builtin.weights import NOTABLE_GROWTH, count_stored_bytes
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.utils.units import ceil_div, format_size

_USEFUL_CONTEXT = 4096  # tokens; a model fits if it has this much, unless its context is fixed
_PADDING = 1.01  # Weights up to this multiple of their stored size have only been padded.
_SUBJECT = "the built-in engine"


def rate_prequantized(
    checkpoint: Checkpoint, config: DeploymentConfig, device: Device, install: EngineInstall
) -> Supported | Unsupported:
    """Implement `EngineAdapter.supports`, for a device that the settings allow."""
    is_cpu, is_chosen = device.backend == "cpu", bool(config.engine or config.executor)
    # Every other engine refuses these options, so giving way would only hide the real problem.
    sizes_own_cache = bool(config.kv_tokens) or config.saved_states is not None
    try:
        estimator = BuiltinMemoryEstimator(checkpoint, config, install)
        estimator.parallel_configs()
        estimate = _estimate(estimator, device, _USEFUL_CONTEXT)
    except InputError:  # If no other engine is there to take the model, planning reports this.
        must_run = is_chosen or sizes_own_cache
        priority = EnginePriority.PREFERRED if must_run else EnginePriority.LIMITED
        return Supported(
            priority, "no other engine can run it", f"{_SUBJECT} cannot take these settings"
        )

    usage, stored_bytes = estimate.device_memory[0], count_stored_bytes(checkpoint)
    loaded, stored = format_size(usage.weights_bytes), format_size(stored_bytes)
    has_grown = usage.weights_bytes > NOTABLE_GROWTH * stored_bytes
    if not is_cpu and estimate.shortfall_bytes and not is_chosen:
        needed, free = format_size(usage.total_bytes), format_size(device.free_bytes)
        return Unsupported(f"{_SUBJECT} would need {needed} there, and only {free} is free")

    drawback = _find_lost_feature(checkpoint, config)
    if is_cpu:
        reason = "it needs nothing more to be installed"
        if checkpoint.format == "gguf":
            reason = "it is the default for a GGUF file there. --engine llamacpp chooses llama.cpp"
        if has_grown:  # The added size must not cost any of the context either.
            estimate = _estimate(estimator, device, checkpoint.shape.context)
        is_short = estimate.shortfall_bytes and usage.weights_bytes > _PADDING * stored_bytes
        if is_short and not (is_chosen or config.precision or sizes_own_cache):
            growth = f"{_SUBJECT} needs {loaded} for weights that are stored in {stored}"
            drawback = drawback or f"memory is short, and {growth}"
    else:
        reason = "no other installed engine can run it there"
        if has_grown and not (is_chosen or config.uses_beam_search):
            drawback = (
                drawback or f"{_SUBJECT} dequantizes {stored} of weights to {loaded} on a GPU"
            )

    support = Supported(EnginePriority.LIMITED if drawback else EnginePriority.FALLBACK, reason)
    if config.executor:
        support = Supported(EnginePriority.PREFERRED, "you chose it with --executor")
    elif config.uses_beam_search and checkpoint.format == "gguf":
        support = Supported(EnginePriority.PREFERRED, "no other engine has beam search for GGUF")
    return replace(support, drawback=drawback)


def _estimate(estimator: BuiltinMemoryEstimator, device: Device, context: int) -> MemoryEstimate:
    """Estimate one replica, with a context of up to `context` tokens unless the settings fix it."""
    config, longest = estimator.config, estimator.shape.context
    context = config.context or (longest if config.own_context else min(longest, context))
    num_replicas = config.replicas or 1
    free_bytes = device.free_bytes // (num_replicas if device.backend == "cpu" else 1)
    contexts = ceil_div(config.concurrency or 1, num_replicas)
    request = CapacityRequest(ParallelConfig(), context, contexts)
    return estimator.estimate([DeviceBudget(device, free_bytes)], request)


def _find_lost_feature(checkpoint: Checkpoint, config: DeploymentConfig) -> str:
    if checkpoint.projector:
        return (
            f"{_SUBJECT} reads only text, and cannot use the projector {checkpoint.projector.name}"
        )
    if config.engine_variables:
        return f"{_SUBJECT} ignores {', '.join(config.engine_variables)}"
    return ""
