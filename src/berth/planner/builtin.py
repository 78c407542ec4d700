"""Sizes one replica of the built-in engine for a CPU."""

from berth.checkpoints.config import ModelConfig
from berth.errors import InputError
from berth.hardware.cpu import Cpu
from berth.planner.plan import ReplicaPlan
from berth.settings.runtime import Precision, Runtime

BLOCK_TOKENS = 16
# Cache memory is touched only as it is used, but the prefix cache uses all of it in the end.
DEFAULT_KV_TOKENS = 65536
_OVERHEAD_BYTES = 300 * 2**20
_SHORTEST_CONTEXT = 256
_WEIGHT_BYTES: dict[Precision, float] = {"float32": 4, "int8": 1 + 2 / 64}
_CACHE_BYTES: dict[Precision, int] = {"float32": 4, "int8": 2}


def plan_replica(config: ModelConfig, cpu: Cpu, runtime: Runtime) -> ReplicaPlan:
    reasons = []
    precision = runtime.precision or "int8"
    if runtime.precision is None:
        reasons.append("Weights are rounded to int8; --precision float32 keeps them exact.")
    threads = runtime.threads or cpu.cores
    if threads > cpu.cores:
        reasons.append(f"{threads} threads on {cpu.cores} usable cores will be slower than fewer.")

    context = runtime.context or config.context
    if context > config.context:
        raise InputError(f"--context {context} is beyond the model's {config.context} tokens.")

    weights_bytes = int(config.matrix_weights * _WEIGHT_BYTES[precision])
    padded_head = _round_up(config.head_size, 16)
    token_bytes = 2 * config.num_hidden_layers * config.kv_heads * padded_head
    token_bytes *= _CACHE_BYTES[precision]
    room_tokens = (cpu.free_bytes - weights_bytes - _OVERHEAD_BYTES) // token_bytes

    least_tokens = runtime.kv_tokens or runtime.context or min(context, _SHORTEST_CONTEXT)
    if least_tokens > room_tokens:
        needed = weights_bytes + _OVERHEAD_BYTES + least_tokens * token_bytes
        if room_tokens >= _SHORTEST_CONTEXT:
            fix = f"Lower {'--kv-tokens' if runtime.kv_tokens else '--context'} to {room_tokens}"
        else:
            fix = "Use --precision int8" if precision == "float32" else "Choose a smaller model"
        raise InputError(
            f"The model needs {_gib(needed)} in {precision} with a cache of {least_tokens} "
            f"tokens, and {_gib(cpu.free_bytes)} is free. {fix}, or free some memory."
        )

    # By default half of the remaining memory is left to everything else on the machine.
    kv_tokens = runtime.kv_tokens or max(
        least_tokens, min(max(context, DEFAULT_KV_TOKENS), room_tokens // 2)
    )
    kv_tokens = _round_up(kv_tokens, BLOCK_TOKENS)
    if context > kv_tokens:
        if runtime.context:
            raise InputError(f"--kv-tokens {kv_tokens} cannot hold one --context of {context}.")
        reasons.append(
            f"The context is {kv_tokens} tokens, not the model's {context}, "
            "because the cache holds no more; --context and --kv-tokens set them."
        )
        context = kv_tokens
    return ReplicaPlan(precision, threads, context, kv_tokens, tuple(reasons))


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _gib(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:.1f} GiB"
