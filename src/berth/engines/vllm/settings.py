"""Reads the flags of `vllm serve` that change its memory use or its layout."""

import json

from berth.checkpoints.quantization import FP8
from berth.checkpoints.shape import ModelShape, Quantization
from berth.config.flags import Flags
from berth.errors import InputError
from berth.utils.units import GIB

_DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")
_DTYPE_ALIASES = {"auto": None, "half": "float16", "float": "float32"}
_LOAD_TIME_QUANTIZATIONS = {"fp8": FP8, "bitsandbytes": Quantization("bitsandbytes", 4.5)}


class VllmSettings:
    """The settings that the flags and the checkpoint fix. None leaves one to the estimator.

    The constructor raises InputError for a value that vLLM would refuse.
    """

    def __init__(self, flags: Flags, shape: ModelShape) -> None:
        self.dtype = read_dtype(flags)
        self.quantization = _read_quantization(flags, shape)
        kv_dtype = flags.text("--kv-cache-dtype") or "auto"
        kv_dtype = (shape.cache_dtype or "auto") if kv_dtype == "auto" else kv_dtype
        self.has_fp8_kv_cache = kv_dtype.startswith("fp8")
        self.utilization = flags.number("--gpu-memory-utilization", minimum=0.001, maximum=1)
        self.kv_bytes = flags.count("--kv-cache-memory-bytes", "--kv-cache-memory", maximum=2**50)
        self.max_num_seqs = flags.count("--max-num-seqs")
        self.max_num_batched_tokens = flags.count("--max-num-batched-tokens")
        self.cpu_offload_bytes = int((flags.number("--cpu-offload-gb", maximum=2**20) or 0) * GIB)
        self.enforce_eager = _is_on(flags, "--enforce-eager") or _disables_cuda_graphs(flags)
        self.expert_parallel = _is_on(flags, "--enable-expert-parallel", "-ep")
        self.hybrid_kv_cache = not _is_on(flags, "--disable-hybrid-kv-cache-manager")
        self.language_model_only = _is_on(flags, "--language-model-only")


def read_dtype(flags: Flags) -> str | None:
    """Return `--dtype` under its full name, or None if it is absent or `auto`."""
    dtype = flags.choice("--dtype", choices=_DTYPES) or "auto"
    return _DTYPE_ALIASES.get(dtype, dtype)


def _read_quantization(flags: Flags, shape: ModelShape) -> Quantization | None:
    """Return the checkpoint's quantization, or else the one that vLLM applies while loading."""
    method = flags.text("--quantization", "-q")
    if shape.quantization or not method:
        return shape.quantization
    if method.startswith(("awq", "gptq")):
        raise InputError(
            f"--quantization {method} needs a checkpoint that is already quantized that way, and "
            "this one is not. vLLM can quantize to fp8 or bitsandbytes while it loads.",
            code="unsupported_option",
        )
    return _LOAD_TIME_QUANTIZATIONS.get(method)


def _is_on(flags: Flags, name: str, *aliases: str) -> bool:
    last = flags.find(name, *aliases, f"--no-{name[2:]}")
    return last is not None and not last.key.startswith("--no-")


def _disables_cuda_graphs(flags: Flags) -> bool:
    compilation_config = flags.text("--compilation-config", "-cc") or ""
    try:
        return bool(json.loads(compilation_config)["cudagraph_mode"] == "NONE")
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
