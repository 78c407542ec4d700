"""The flags that a file may set without being trusted.

They only tune an engine. It is a list of what is allowed, as engines keep gaining flags that open
ports, write files, fetch from the network or import code.
"""

import json
import re

from berth.config.flags import Flag
from berth.config.settings import EngineName
from berth.engines.base.flags import FlagTable

_LLAMA = """temp(erature)? top-.* min-p typical(-p)? xtc-.* dry-.* dynatemp-.* mirostat.*
adaptive-.* repeat-.* (presence|frequency)-penalty
seed samplers sampl(er|ing)-seq logit-bias ignore-eos
backend-sampling grammar json-schema reverse-prompt special escape (n-)?predict keep
ctx-size u?batch-size parallel threads(-batch|-http)? cont-batching context-shift flash-attn
cache-(type-[kv]|ram|reuse|prompt|idle-slots) kv-(unified|offload) swa-.* ctx-checkpoints
checkpoint-.* defrag-thold slot-prompt-similarity rope-.* yarn-.* override-(kv|tensor) (n-)?cpu-moe
(n-)?gpu-layers device split-mode tensor-split main-gpu fit(-target|-ctx)? op-offload repack mmap
mlock load-mode direct-io numa poll warmup check-tensors perf metrics slots timeout
jinja chat-template(-kwargs)? reasoning(-format|-budget|-budget-message|-effort|-preserve)?
prefill-assistant skip-chat-parsing mmproj-(auto|offload) image-(min|max)-tokens
embeddings? pooling rerank(ing)? verbos(e|ity) log-(colors|prefix|timestamps|disable)
spec-(type|default|ngram-.*|draft-(n|p|type)-.*) draft(-(n|p|min|max).*)?"""
_VLLM = """max-(model-len|num-.*|logprobs|seq-len-to-capture|cudagraph-capture-size) block-size seed
dtype kv-cache-(dtype|memory.*) quantization gpu-memory-utilization cpu-offload-gb swap-space
(tensor|pipeline|decode-context)-parallel-size enforce-eager async-scheduling scheduling-policy
enable-(prefix-caching|chunked-prefill|expert-parallel|auto-tool-choice|prompt-tokens-details)
disable-(log-.*|custom-all-reduce|hybrid-kv-cache-manager|sliding-window|cascade-attn)
(tool-call|reasoning)-parser default-chat-template-kwargs override-generation-config rope-.*
hf-overrides speculative-config limit-mm-per-prompt language-model-only mm-encoder-tp-mode
mamba-.* calculate-kv-scales long-prefill-token-threshold stream-interval"""
_ALLOWED = {"llamacpp": _LLAMA, "vllm": _VLLM}
# Of flags that hold JSON, the keys that are as harmless.
_ALLOWED_KEYS = {
    "hf-overrides": {"rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings"},
    "speculative-config": {
        "method",
        "num_speculative_tokens",
        "prompt_lookup_max",
        "prompt_lookup_min",
    },
}
_RISKY_WORDS = re.compile("file|path|dir|url|repo|plugin|cls")


def is_harmless(flag: Flag, engine: EngineName, table: FlagTable) -> bool:
    name, dot, key = table.identity(flag).lstrip("-").partition(".")
    if not re.fullmatch("|".join(_ALLOWED[engine].split()), name):
        return False
    # After `--switch=`, a value would reach the engine as a flag of its own.
    if any(re.match(r"-(?![0-9.]|inf$)", value) for value in flag.values):
        return False
    if name != "direct-io" and _RISKY_WORDS.search(name):
        return False
    if name not in _ALLOWED_KEYS:
        return True
    try:
        keys = [key.partition(".")[0]] if dot else list(json.loads("".join(flag.values)).keys())
    except (ValueError, AttributeError, RecursionError):
        return False
    return _ALLOWED_KEYS[name].issuperset(keys)
