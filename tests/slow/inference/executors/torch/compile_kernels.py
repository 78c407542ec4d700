"""Compiles the Triton kernels for GPUs that need not be present, and prints their shared memory.

This is a script, since a process that has imported Triton as an interpreter cannot compile. It
intercepts the executor's own launches, so the arguments and options are those that a GPU gets.
With `--all`, it compiles every case for every GPU.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.torch import triton_attention, triton_recurrent
from berth.inference.executors.torch.attention import AttentionLayer
from berth.inference.executors.torch.kv_cache import CacheShape, LayerKVCache
from berth.inference.executors.torch.recurrent import RecurrentLayer
from berth.models.layers import Activation
from berth.models.recurrent import CausalConvSpec, DeltaRuleSpec, SelectiveScanSpec

TARGETS = {
    "sm_86": GPUTarget("cuda", 86, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
INDICES = torch.zeros(1, 4, dtype=torch.int64)


def attend(dtype, num_heads, num_kv_heads, head_size, latent_size=None, has_sinks=False):
    x = torch.empty(1, num_heads, head_size, dtype=dtype)
    cache = LayerKVCache(CacheShape(KVCacheSpec(), num_kv_heads, head_size, latent_size), x, x)
    layer = AttentionLayer(cache, num_heads, 0.1, torch.empty(num_heads) if has_sinks else None)
    fields = dict.fromkeys(["decode_groups", "positions", "table_starts", "block_tables"], INDICES)
    group_size = triton_attention.choose_group_size([layer])
    triton_attention.decode_attention(group_size, x, x, layer, SimpleNamespace(**fields))


def recur(dtype, spec):
    floats = torch.empty(1)
    layer = RecurrentLayer(spec, [floats] * (3 if type(spec) is SelectiveScanSpec else 2), floats)
    inputs = [torch.empty(1, width, dtype=dtype) for width in layer.input_widths]
    triton_recurrent.recurrence(layer, SimpleNamespace(runs=INDICES, groups=INDICES), inputs)


CONV = CausalConvSpec("conv", 8192, 4, activation=Activation.SILU)
# The shapes of real models, and the GPUs that each is compiled for by default.
CASES = {
    "Llama 3": (partial(attend, torch.bfloat16, 32, 8, 128), ["sm_86"]),
    "Qwen3.5": (partial(attend, torch.float16, 16, 2, 256), ["sm_86"]),
    "Whisper": (partial(attend, torch.float16, 20, 20, 64), ["gfx942"]),
    "gpt-oss": (partial(attend, torch.bfloat16, 64, 8, 64, has_sinks=True), ["sm_90"]),
    "Gemma 4": (partial(attend, torch.bfloat16, 32, 4, 512), ["gfx942"]),
    "Gemma 4 in float32": (partial(attend, torch.float32, 32, 4, 512), []),
    "DeepSeek-V3": (partial(attend, torch.bfloat16, 128, 1, 576, 512), ["sm_86"]),
    "convolution": (partial(recur, torch.bfloat16, CONV), ["sm_86"]),
    "delta rule": (
        partial(recur, torch.bfloat16, DeltaRuleSpec(16, 32, 128, 128, None, None)),
        ["sm_90"],
    ),
    "scan": (
        partial(recur, torch.float16, SelectiveScanSpec(64, 8, 64, 128, None, None, None)),
        ["gfx942"],
    ),
}


def compile_launches(launch, target):
    """Call `launch`, and return the kernels that it would have run, compiled for `target`."""
    backend, compiled = make_backend(target), []

    def compile_kernel(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *description = kernel._pack_args(backend, kwargs, *bind(*args, **kwargs))
        source = triton.compiler.ASTSource(kernel, *description)
        compiled.append(triton.compile(source, target, options.__dict__))

    JITFunction.run = compile_kernel
    launch()
    return compiled


if __name__ == "__main__":
    for name, (launch, targets) in CASES.items():
        for target in TARGETS if "--all" in sys.argv else targets:
            for kernel in compile_launches(launch, TARGETS[target]):
                print(json.dumps([name, kernel.name, target, kernel.metadata.shared]), flush=True)
