"""The flags of `vllm serve`."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from berth.config.flags import Flag
from berth.engines.base import EngineInstall, FlagTable
from berth.engines.base.flag_help import EngineOption, parse_help, run_help
from berth.utils.files import default_cache_dir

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
