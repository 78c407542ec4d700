"""The flags of `vllm serve`, and the values of those that change its memory use."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from berth.checkpoints.quantization import FP8
from berth.checkpoints.shape import ModelShape, Quantization
from berth.config.flags import Flag, Flags
from berth.engines.base import EngineInstall, FlagTable
from berth.engines.base.flags import EngineOption, parse_help, run_help
from berth.errors import InputError
from berth.utils.files import default_cache_dir
from berth.utils.units import GIB

_DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")
_DTYPE_ALIASES = {"auto": None, "half": "float16", "float": "float32"}
_LOAD_TIME_QUANTIZATIONS = {"fp8": FP8, "bitsandbytes": Quantization("bitsandbytes", 4.5)}
# For the safe flags whose value is a JSON object, the keys that only tune the engine.
_SAFE_JSON_KEYS = {
    "hf-overrides": "rope_scaling rope_parameters rope_theta max_position_embeddings",
    "speculative-config": "method num_speculative_tokens prompt_lookup_max prompt_lookup_min",
}


class VllmFlagTable(FlagTable):
    """vLLM's flags. A JSON flag may also be set one key at a time, as `--flag.key value`."""

    engine = "vllm"
    common_spellings = """-tp,--tensor-parallel-size -pp,--pipeline-parallel-size -q,--quantization
    -ep,--enable-expert-parallel -cc,--compilation-config -sc,--speculative-config"""
    safe_flags = """max-(model-len|num-.*|logprobs|seq-len-to-capture|cudagraph-capture-size)
    block-size seed dtype kv-cache-(dtype|memory.*) quantization gpu-memory-utilization
    cpu-offload-gb swap-space (tensor|pipeline|decode-context)-parallel-size enforce-eager
    enable-(prefix-caching|chunked-prefill|expert-parallel|auto-tool-choice|prompt-tokens-details)
    disable-(log-.*|custom-all-reduce|hybrid-kv-cache-manager|sliding-window|cascade-attn)
    (tool-call|reasoning)-parser default-chat-template-kwargs override-generation-config rope-.*
    hf-overrides speculative-config limit-mm-per-prompt language-model-only mm-encoder-tp-mode
    mamba-.* calculate-kv-scales long-prefill-token-threshold stream-interval async-scheduling
    scheduling-policy"""
    option_flags: ClassVar = {
        ("--tensor-parallel-size", "-tp"): "tensor_parallel",
        ("--pipeline-parallel-size", "-pp"): "pipeline_parallel",
        ("--max-model-len",): "context",
    }
    reserved_flags: ClassVar = {
        ("--host", "--port", "--uds", "--api-key"): "Use Berth's --host, --port and --api-key",
        ("--model", "--served-model-name"): "Use MODEL and --name",
        ("--device", "--device-ids"): "Use Berth's --device",
        ("--data-parallel-size", "-dp"): "Use --replicas",
        ("--config",): "Give that file's settings as flags, so that Berth can plan for them",
    }
    template_flags = ("--chat-template", "--tool-call-parser")
    repeatable_flags = ("--middleware",)

    @classmethod
    def read_options(cls, install: EngineInstall, environ: Mapping[str, str]) -> list[EngineOption]:
        """Parse `vllm serve --help`. It takes many seconds, so its output is cached on disk."""
        key = f"{install.program} {install.version} {Path(install.program).stat().st_mtime_ns}"
        path = default_cache_dir(environ) / "help" / hashlib.sha256(os.fsencode(key)).hexdigest()
        with contextlib.suppress(OSError, UnicodeError):
            return parse_help(path.read_text("utf-8"))
        text = run_help(install, environ, "serve", "--help=all")
        if not parse_help(text) or "--max-model-len" not in text:  # Old releases have no `=all`.
            text = run_help(install, environ, "serve", "--help")
        if "--max-model-len" not in text:
            return []
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial_path = path.with_suffix(f".{os.getpid()}")
            partial_path.write_text(text, "utf-8")
            partial_path.replace(path)
        return parse_help(text)

    def unsupported_reason(self, flag: Flag) -> str | None:
        if flag.key.startswith("-O"):  # The help does not list optimization levels such as `-O3`.
            return None
        return super().unsupported_reason(flag)

    def is_safe(self, flag: Flag) -> bool:
        name, dot, key_path = self.canonical_name(flag).lstrip("-").partition(".")
        if name not in _SAFE_JSON_KEYS:
            return super().is_safe(flag)
        try:
            keys = [key_path.partition(".")[0]] if dot else json.loads("".join(flag.values)).keys()
        except (ValueError, AttributeError, RecursionError):
            return False
        return super().is_safe(flag) and set(keys) <= set(_SAFE_JSON_KEYS[name].split())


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
