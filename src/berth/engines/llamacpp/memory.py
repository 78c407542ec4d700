"""Estimates llama-server's memory, and chooses the flags that make it fit.

llama-server allocates exactly what its flags ask for, and gives each device whole layers. A slot is
its name for a running sequence, and a cell is one token's place in the KV cache.
"""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from berth.checkpoints.shape import LayerShape, ModelShape
from berth.config.flags import Flags
from berth.engines import base
from berth.engines.base import CapacityRequest, DeviceBudget, MemoryUsage, ParallelConfig
from berth.engines.base.memory import count_shortfall, partition_layers
from berth.engines.llamacpp.flags import MAX_SLOTS, read_slots
from berth.errors import InputError
from berth.utils.units import MIB, format_size, round_up

_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_ROPE_FLAGS = ("--rope-scaling", "--rope-scale", "--rope-freq-scale")
_BATCH, _MICRO_BATCH = ("-b", "--batch-size"), ("-ub", "--ubatch-size")
_KV_TYPE_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5}
_KV_TYPE_BITS |= {"q4_0": 4.5, "iq4_nl": 4.5}
_KV_TYPE_FLAGS = (("-ctk", "--cache-type-k"), ("-ctv", "--cache-type-v"))
_KV_PRECISION_TYPES = {"float16": "f16", "int8": "q8_0"}
_Q8_BLOCK_VALUES = 32
_CELL_PADDING = 256
_DEFAULT_SLOTS = 4
_MAX_DEVICES = 16
_MAX_EMBEDDING_BATCH_TOKENS = 8192
_PIPELINE_COPIES = 4  # With several devices, llama.cpp keeps this many copies of a step's inputs.
# The driver's context and the backend's own pool, which llama.cpp's log does not show.
_RUNTIME_BYTES = {"cuda": 600 * MIB, "rocm": 600 * MIB, "cpu": 200 * MIB}
_DEFAULT_RUNTIME_BYTES = 300 * MIB
_PROJECTOR_COMPUTE_BYTES = 800 * MIB
_DRAFT_MODEL = ("-md", "--model-draft", "--spec-draft-model")


class LlamaCppMemoryEstimator(base.MemoryEstimator):
    """Adds up llama-server's weights, KV cache and compute buffers from a GGUF's header."""

    context_extension_flags = (*_ROPE_FLAGS, "--override-kv")
    uncounted_flags = (
        *("-ot", "--override-tensor", *_DRAFT_MODEL),
        *("--lora", "--lora-scaled", "--rpc"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reject_builtin_options("llama.cpp")
        shape = self.shape
        if shape.is_embedding:  # llama-server refuses to embed a text longer than a micro-batch.
            max_tokens = min(self.config.context or shape.context, _MAX_EMBEDDING_BATCH_TOKENS)
            for spellings in (_BATCH, _MICRO_BATCH):
                if not self.flags.find(*spellings):
                    self.flags = self.flags.plus(spellings[0], max(max_tokens, 512))
        flash_attention = (self.flags.text("-fa", "--flash-attn") or "auto").lower()
        self._uses_flash_attention = flash_attention not in ("off", "0", "false", "disabled")
        if self.config.kv_precision:
            self._add_kv_type_flags(self.config.kv_precision)
        flags, num_layers = self.flags, len(shape.layers)
        self._num_slots, self._is_unified = read_slots(flags)
        self._key_bits, self._value_bits = (
            _KV_TYPE_BITS[flags.choice(*spellings, choices=list(_KV_TYPE_BITS)) or "f16"]
            for spellings in _KV_TYPE_FLAGS
        )
        self._step_tokens = min(flags.count(*_BATCH) or 2048, flags.count(*_MICRO_BATCH) or 512)
        split_modes = ("none", "layer", "row", "tensor")
        self._split_mode = flags.choice("-sm", "--split-mode", choices=split_modes)
        self._is_kv_on_host = bool(flags.find("-nkvo", "--no-kv-offload"))
        self._ignores_windows = bool(flags.find("--swa-full"))
        self._num_cpu_moe_layers = flags.count("-ncmoe", "--n-cpu-moe", minimum=0) or 0
        if flags.find("-cmoe", "--cpu-moe"):
            self._num_cpu_moe_layers = num_layers
        self._projector_bytes = 0 if flags.find("--no-mmproj") else shape.projector_bytes
        self._num_gpu_layers = _read_gpu_layers(flags, num_layers + 1)  # The LM head counts too.
        self._tensor_split = _read_tensor_split(flags)
        if self.draft and (self.draft.format != "gguf" or flags.find(*_DRAFT_MODEL)):
            raise InputError(
                "This model would run on llama.cpp, which takes one draft model, as a GGUF file. "
                "Give --draft a GGUF and no engine flag -md, or choose --engine builtin.",
                code="unsupported_option",
            )

    def _add_kv_type_flags(self, kv_precision: str) -> None:
        if kv_precision == "int8" and (obstacle := self._find_int8_kv_obstacle()):
            message = f"--kv-precision int8 does not work here, because {obstacle}."
            raise InputError(message, code="unsupported_option")
        kv_type = _KV_PRECISION_TYPES[kv_precision]
        for spellings in _KV_TYPE_FLAGS:
            if not (flag := self.flags.find(*spellings)):
                self.flags = self.flags.plus(spellings[0], kv_type)
            elif self.flags.text(*spellings) != kv_type:
                message = f"The engine flag {flag.name} contradicts --kv-precision {kv_precision}."
                raise InputError(f"{message} Give only one of them.", code="conflicting_options")

    def _find_int8_kv_obstacle(self) -> str | None:
        """Return why llama.cpp would refuse a q8_0 cache, and the fix."""
        if not self._uses_flash_attention:
            return "llama.cpp needs flash attention for it. Leave out the engine flag --flash-attn"
        heads = (layer.attention for layer in self.shape.layers if layer.attention)
        if any(x.key_size % _Q8_BLOCK_VALUES or x.value_size % _Q8_BLOCK_VALUES for x in heads):
            return (
                f"llama.cpp needs a head size that is a multiple of {_Q8_BLOCK_VALUES} for it. "
                "Leave the option out, or choose --engine builtin"
            )
        return None

    def can_use_int8_kv(self) -> bool:
        has_own_types = any(self.config.engine_args.find(*names) for names in _KV_TYPE_FLAGS)
        is_chosen = has_own_types or self.config.kv_precision == "int8"
        return not (is_chosen or self.shape.is_embedding or self._find_int8_kv_obstacle())

    def parallel_configs(self) -> list[ParallelConfig]:
        if (self.config.tensor_parallel or 1) > 1:
            raise InputError(
                "llama.cpp splits a model by layers. Use --pipeline-parallel in place of "
                "--tensor-parallel, and add --engine-args '-sm row' to split each layer too.",
                code="invalid_parallelism",
            )
        max_devices = min(_MAX_DEVICES, max(1, self._num_gpu_layers))
        if self._split_mode == "none":
            max_devices = 1
        requested = {self.config.pipeline_parallel, len(self._tensor_split)} - {None, 0}
        sizes = [size for size in range(1, max_devices + 1) if requested <= {size}]
        if not sizes:
            counts = " and ".join(sorted(map(str, requested)))
            raise InputError(
                f"The device list, --pipeline-parallel or -ts asks for {counts} devices. With this "
                f"model and these flags, llama.cpp needs one number from 1 to {max_devices}.",
                code="invalid_parallelism",
            )
        return [ParallelConfig(pipeline=size) for size in sizes]

    def offload_options(self) -> list[str]:
        num_layers = len(self.shape.layers)
        if any(layer.expert_bytes for layer in self.shape.layers):
            return [f"--n-cpu-moe {count}" for count in range(num_layers, 0, -1)]
        return [f"-ngl {count}" for count in range(1, num_layers + 1)]

    def estimate(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest
    ) -> base.MemoryEstimate:
        shape, is_on_cpu = self.shape, budgets[0].device.backend == "cpu"
        if self._num_slots:
            num_slots, is_unified = self._num_slots, self._is_unified
        elif request.contexts == 1:  # This is llama-server's own default.
            num_slots, is_unified = _DEFAULT_SLOTS, True
        else:
            num_slots, is_unified = request.contexts, False
        # Unified slots share one cache. Otherwise each slot has a cache of one context.
        contexts = request.contexts if is_unified else num_slots
        total_cells = contexts * round_up(request.context, _CELL_PADDING)
        num_caches = 1 if is_unified else num_slots
        cache_cells = total_cells // num_caches
        kv_bytes = [self._kv_bytes(x, cache_cells, num_caches, num_slots) for x in shape.layers]
        missing_bytes = max(0, request.contexts - min(num_slots, MAX_SLOTS)) * max(1, sum(kv_bytes))

        flags = self.flags.plus("-c", total_cells if contexts > 1 else request.context)
        if not self._num_slots and not is_unified:
            flags = flags.plus("-np", num_slots)
        overheads = self._overhead_bytes(budgets, cache_cells)
        reasons, warnings = [], []
        if self.draft:
            draft_bytes = self._count_draft_bytes(self.draft.shape, total_cells, num_slots)
            overheads[0] += draft_bytes
            flags = flags.plus("-md", str(self.draft.path))
            size = format_size(draft_bytes)
            reasons.append(f"The overhead includes {size} for the draft model {self.draft.name}.")
        if is_on_cpu:
            weights_bytes = shape.stored_bytes - shape.projector_bytes + self._projector_bytes
            usages, host_bytes = [MemoryUsage(weights_bytes, overheads[0], sum(kv_bytes))], 0
        else:
            usages, host_bytes, layer_counts = self._place_layers(budgets, kv_bytes, overheads)
            if self.flags.text(*_GPU_LAYERS) in (None, "auto"):  # `auto` would override the plan.
                flags = flags.without(*_GPU_LAYERS).plus("-ngl", 999)
            if len(budgets) > 1 and not self._tensor_split:
                flags = flags.plus("-ts", ",".join(map(str, layer_counts)))

        if is_unified and contexts == 1 and num_slots > 1:
            sharing = f"{num_slots} slots share a KV cache of one context"
            reasons.append(f"llama.cpp's {sharing}. Raise --concurrency for more contexts.")
        has_cpu_layers = self._num_cpu_moe_layers > 0 or self._num_gpu_layers <= len(shape.layers)
        if has_cpu_layers and not is_on_cpu:
            reasons.append("Part of the model stays on the CPU, as the engine flags ask.")
        if len(budgets) > 1 and self._split_mode in ("row", "tensor"):
            warnings.append(f"The memory of -sm {self._split_mode} is estimated as a layer split.")
        return base.MemoryEstimate(
            device_memory=tuple(usages),
            shortfall_bytes=count_shortfall(usages, budgets) + missing_bytes,
            kv_tokens=total_cells,
            full_contexts=contexts,
            max_num_seqs=num_slots,
            flags=flags,
            host_bytes=host_bytes,
            reasons=tuple(reasons),
            warnings=tuple(warnings),
            computes_on_host=has_cpu_layers and not is_on_cpu,
        )

    def _kv_bytes(self, layer: LayerShape, cells: int, num_caches: int, num_slots: int) -> int:
        """Return one layer's KV cache, or its float32 recurrent state, over all slots."""
        if state := layer.recurrence:
            return 4 * num_slots * (state.conv_values + state.state_values)
        if not (attention := layer.attention):
            return 0
        if attention.window and not self._ignores_windows:
            window_cells = attention.window * (num_slots // num_caches) + self._step_tokens
            cells = round_up(min(cells, window_cells), _CELL_PADDING)
        head_bits = attention.key_size * self._key_bits + attention.value_size * self._value_bits
        return int(cells * num_caches * attention.kv_heads * head_bits / 8)

    def _count_draft_bytes(self, draft: ModelShape, cells: int, num_slots: int) -> int:
        """Return a draft model's weights, its float16 cache of `cells` tokens, and its logits."""
        total = (
            draft.stored_bytes - draft.projector_bytes + 4 * self._step_tokens * draft.vocab_size
        )
        for layer in draft.layers:
            if state := layer.recurrence:
                total += 4 * num_slots * (state.conv_values + state.state_values)
            if attention := layer.attention:
                total += (
                    2 * cells * attention.kv_heads * (attention.key_size + attention.value_size)
                )
        return total

    def _overhead_bytes(self, budgets: Sequence[DeviceBudget], cells: int) -> list[int]:
        """Return each device's runtime and compute buffer.

        The buffer holds one step's attention mask and its widest float32 activations. On the last
        device those may be the logits.
        """
        shape, num_tokens = self.shape, self._step_tokens
        moe_width = shape.active_experts * (3 * shape.expert_width + 2 * shape.hidden_size)
        width = max(3 * shape.mlp_width, moe_width) + 4 * shape.hidden_size
        if not self._uses_flash_attention:  # The attention scores are materialized.
            heads = (layer.attention.heads for layer in shape.layers if layer.attention)
            width += cells * max(heads, default=0)
        widths = [width] * (len(budgets) - 1) + [max(width, shape.vocab_size + shape.hidden_size)]
        mask_copies = _PIPELINE_COPIES if len(budgets) > 1 else 1
        mask_bytes = cells * num_tokens * (4 * mask_copies + 2)
        overheads = []
        for budget, width in zip(budgets, widths, strict=True):
            runtime_bytes = _RUNTIME_BYTES.get(budget.device.backend, _DEFAULT_RUNTIME_BYTES)
            overheads.append(runtime_bytes + mask_bytes + 4 * num_tokens * width)
        if self._projector_bytes:
            overheads[0] += _PROJECTOR_COMPUTE_BYTES
        return overheads

    def _place_layers(
        self, budgets: Sequence[DeviceBudget], kv_bytes: Sequence[int], overheads: Sequence[int]
    ) -> tuple[list[MemoryUsage], int, list[int]]:
        """Return each GPU's memory, the bytes that stay on the host, and each GPU's layer count."""
        shape = self.shape
        layers = []  # What each layer would put on a GPU: its weights and its KV cache.
        for index, layer in enumerate(shape.layers):
            host_weights_bytes = layer.expert_bytes if index < self._num_cpu_moe_layers else 0
            gpu_kv_bytes = 0 if self._is_kv_on_host else kv_bytes[index]
            layers.append((layer.stored_bytes - host_weights_bytes, gpu_kv_bytes))
        layers.append((shape.output_bytes, 0))
        layers = layers[len(layers) - self._num_gpu_layers :]  # The last layers go first.
        total_bytes = shape.embedding_bytes + shape.output_bytes + sum(kv_bytes)
        total_bytes += sum(layer.stored_bytes for layer in shape.layers)

        if self._tensor_split:
            bounds = [part / sum(self._tensor_split) for part in accumulate(self._tensor_split)]
            owners = [bisect_right(bounds, index / len(layers)) for index in range(len(layers))]
            counts = [owners.count(index) for index in range(len(budgets))]
        elif len(budgets) > 1:
            capacities = [b.free_bytes - used for b, used in zip(budgets, overheads, strict=True)]
            capacities[0] -= self._projector_bytes
            counts = partition_layers([sum(layer) for layer in layers], capacities)
        else:
            counts = [len(layers)]

        usages, start = [], 0
        for index, count in enumerate(counts):
            device_layers = layers[start : start + count]
            weights_bytes = self._projector_bytes if index == 0 else 0
            weights_bytes += sum(size for size, _ in device_layers)
            device_kv_bytes = sum(size for _, size in device_layers)
            usages.append(MemoryUsage(weights_bytes, overheads[index], device_kv_bytes))
            start += count
        return usages, total_bytes - sum(map(sum, layers)), counts


def _read_gpu_layers(flags: Flags, num_layers: int) -> int:
    """Return how many of the layers `-ngl` puts on GPUs. A negative number means all."""
    if flags.text(*_GPU_LAYERS) in (None, "auto", "all"):
        return num_layers
    requested = flags.count(*_GPU_LAYERS, minimum=-2) or 0
    return min(requested, num_layers) if requested >= 0 else num_layers


def _read_tensor_split(flags: Flags) -> list[float]:
    """Return each device's proportion of the layers from `-ts`, or nothing if it is absent."""
    if (text := flags.text("-ts", "--tensor-split")) is None:
        return []
    parts = re.split("[,/]", text)
    if all(re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", p) for p in parts) and any(map(float, parts)):
        return list(map(float, parts))
    message = f"The engine flag -ts is {text!r}. Give proportions such as 3,1."
    raise InputError(message, code="invalid_engine_flags")
