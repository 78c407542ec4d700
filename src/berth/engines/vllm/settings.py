"""The flags of `vllm serve` that change its memory or layout."""

import json
from dataclasses import dataclass, replace

from berth.checkpoints.quantization import FP8
from berth.checkpoints.shape import ModelShape, Quantization
from berth.config.flags import Flags
from berth.errors import InputError
from berth.utils.units import GIB

_DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")
_AT_LOAD = {"fp8": FP8, "bitsandbytes": Quantization("bitsandbytes", 4.5)}


@dataclass(frozen=True)
class VllmSettings:
    dtype: str | None
    cache_dtype: str
    utilisation: float | None
    kv_bytes: int | None
    sequences: int | None
    batch_tokens: int | None
    offload_bytes: int
    eager: bool
    whole_experts: bool
    hybrid: bool

    @classmethod
    def read(cls, flags: Flags) -> "VllmSettings":
        dtype = flags.choice("--dtype", among=_DTYPES)
        compilation = flags.text("--compilation-config", "-cc") or ""
        return cls(
            dtype={"auto": None, "half": "float16", "float": "float32"}.get(dtype or "", dtype),
            cache_dtype=flags.text("--kv-cache-dtype") or "auto",
            utilisation=flags.number("--gpu-memory-utilization", least=0.001, most=1),
            kv_bytes=flags.count("--kv-cache-memory-bytes", "--kv-cache-memory", most=2**50),
            sequences=flags.count("--max-num-seqs"),
            batch_tokens=flags.count("--max-num-batched-tokens"),
            offload_bytes=int((flags.number("--cpu-offload-gb", most=2**20) or 0) * GIB),
            eager=_is_on(flags, "--enforce-eager") or _turns_graphs_off(compilation),
            whole_experts=_is_on(flags, "--enable-expert-parallel", "-ep"),
            hybrid=not _is_on(flags, "--disable-hybrid-kv-cache-manager"),
        )


def as_loaded(shape: ModelShape, flags: Flags) -> ModelShape:
    method = flags.text("--quantization", "-q")
    if method and not shape.quantization:
        if method.startswith(("awq", "gptq")):
            raise InputError(
                f"--quantization {method} needs a checkpoint that is stored that way, and this "
                "one is not. vLLM makes fp8 and bitsandbytes as it loads."
            )
        shape = replace(shape, quantization=_AT_LOAD.get(method))
    return replace(shape, encoder_params=0) if _is_on(flags, "--language-model-only") else shape


def _is_on(flags: Flags, name: str, *aliases: str) -> bool:
    last = flags.find(name, *aliases, f"--no-{name[2:]}")
    return last is not None and not last.key.startswith("--no-")


def _turns_graphs_off(compilation: str) -> bool:
    try:
        return bool(json.loads(compilation)["cudagraph_mode"] == "NONE")
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
