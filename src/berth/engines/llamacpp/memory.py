"""llama-server. It takes what its flags ask for, and deals whole layers out to its devices."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import ClassVar

from berth.checkpoints.shape import LayerShape, ModelShape
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.memory import (
    CapacityRequest,
    DeviceBudget,
    MemoryEstimate,
    MemoryEstimator,
    balanced,
    shortfall,
)
from berth.errors import InputError
from berth.planner.inputs import EngineInstall
from berth.planner.plan import MemoryUsage, ParallelConfig
from berth.utils.units import MIB, round_up

_CONTEXT = ("-c", "--ctx-size")
_SLOTS = ("-np", "--parallel")
_GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
_PROPORTIONS = ("-ts", "--tensor-split")
_UNIFIED = ("-kvu", "--kv-unified")
_CACHE_BITS = {"f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5}
_CACHE_BITS |= {"q4_0": 4.5, "iq4_nl": 4.5}
_CELL_STEP = 256
_DEFAULT_SLOTS = 4
_MOST_SLOTS = 256
_MOST_DEVICES = 16
_MOST_EMBEDDING_STEP = 8192
_PIPELINE_COPIES = 4  # of a step's inputs, when several devices work in turn
# The driver's context and the back end's own pool, which the engine's figures leave out.
_RUNTIME_BYTES = {"cuda": 600 * MIB, "rocm": 600 * MIB, "cpu": 200 * MIB}
_OTHER_RUNTIME_BYTES = 300 * MIB
_PROJECTOR_COMPUTE_BYTES = 800 * MIB


def _slots(flags: Flags) -> tuple[int | None, bool]:
    """How many were asked for, and whether they share one cache."""
    slots = flags.count(*_SLOTS, least=-1, most=_MOST_SLOTS)
    if not slots or slots < 0:
        return None, True
    last = flags.find(*_UNIFIED, "-no-kvu", "--no-kv-unified")
    return slots, last is not None and last.key in _UNIFIED


class LlamaCppMemoryEstimator(MemoryEstimator):
    spreads_freely = True
    twin_flags: ClassVar = {("-t", "--threads"): "threads", _CONTEXT: "context"}
    reserved_flags: ClassVar = {
        ("--host", "--port", "--api-key", "--api-key-file", "--api-prefix"): (
            "Use Berth's --host, --port and --api-key"
        ),
        ("-m", "--model", "-mu", "--model-url", "-hf", "-hfr", "--hf-repo"): "Use MODEL",
        ("-a", "--alias"): "Use --name",
        ("-dev", "--device"): "Name the devices once, with --device or --llamacpp-device",
    }
    context_extension_flags = (
        "--rope-scaling",
        "--rope-scale",
        "--rope-freq-scale",
        "--override-kv",
    )
    uncounted_flags = (
        *("-ot", "--override-tensor", "-md", "--model-draft", "--spec-draft-model"),
        *("--lora", "--lora-scaled", "--rpc"),
    )
    quantized_kv_flags = "-ctk q8_0 -ctv q8_0"

    @classmethod
    def settle(cls, runtime: DeploymentConfig) -> DeploymentConfig:
        """`-c` is the total over all slots, and 0 there is the model's own."""
        flags = runtime.engine_args
        total = flags.count(*_CONTEXT, least=0)
        slots, unified = _slots(flags)
        if total and slots and not unified:
            flags = flags.without(*_CONTEXT).plus("-c", max(1, total // slots))
        own_context = runtime.own_context or (total == 0 and not runtime.context)
        return super().settle(replace(runtime, engine_args=flags, own_context=own_context))

    def __init__(self, shape: ModelShape, runtime: DeploymentConfig, build: EngineInstall) -> None:
        super().__init__(shape, runtime, build)
        self._refuse_builtin_options()
        if shape.is_embedding:  # it refuses a text that is longer than one step
            longest = min(runtime.context or shape.context, _MOST_EMBEDDING_STEP)
            for spellings in (("-b", "--batch-size"), ("-ub", "--ubatch-size")):
                if not self.flags.find(*spellings):
                    self.flags = self.flags.plus(spellings[0], max(longest, 512))
        flags, count = self.flags, len(shape.layers)
        self._slots, self._unified = _slots(flags)
        self._key_bits, self._value_bits = (
            _CACHE_BITS[flags.choice(*spellings, among=list(_CACHE_BITS)) or "f16"]
            for spellings in (("-ctk", "--cache-type-k"), ("-ctv", "--cache-type-v"))
        )
        batch = flags.count("-b", "--batch-size") or 2048
        self._step_tokens = min(batch, flags.count("-ub", "--ubatch-size") or 512)
        flash = flags.text("-fa", "--flash-attn") or "auto"
        self._flash = flash.lower() not in ("off", "0", "false", "disabled")
        self._mode = flags.choice("-sm", "--split-mode", among=("none", "layer", "row", "tensor"))
        self._cache_on_host = bool(flags.find("-nkvo", "--no-kv-offload"))
        self._whole_windows = bool(flags.find("--swa-full"))
        self._host_experts = flags.count("-ncmoe", "--n-cpu-moe", least=0) or 0
        if flags.find("-cmoe", "--cpu-moe"):
            self._host_experts = count
        self._projector_bytes = 0 if flags.find("--no-mmproj") else shape.projector_bytes

        # The output counts as a layer, and is the first to go to a GPU.
        self._gpu_layers = count + 1
        if flags.text(*_GPU_LAYERS) not in (None, "auto", "all"):
            asked = flags.count(*_GPU_LAYERS, least=-2) or 0
            self._gpu_layers = min(asked, count + 1) if asked >= 0 else count + 1
        self._proportions = _proportions(flags)

    def parallel_configs(self) -> list[ParallelConfig]:
        if (self.runtime.tensor_parallel or 1) > 1:
            raise InputError(
                "llama.cpp divides a model by layers. Use --pipeline-parallel in place of "
                "--tensor-parallel, and add --engine-args '-sm row' to divide each layer too."
            )
        most = min(_MOST_DEVICES, max(1, self._gpu_layers), 1 if self._mode == "none" else 99)
        asked = {self.runtime.pipeline_parallel, len(self._proportions)} - {None, 0}
        sizes = [size for size in range(1, most + 1) if asked <= {size}]
        if not sizes:
            counts = " and ".join(sorted(map(str, asked)))
            raise InputError(
                f"The devices named, --pipeline-parallel or -ts ask for {counts} devices. With "
                f"this model and these flags llama.cpp takes one number, from 1 to {most}."
            )
        return [ParallelConfig(1, size) for size in sizes]

    def offload_options(self) -> list[str]:
        count = len(self.shape.layers)
        if any(layer.expert_bytes for layer in self.shape.layers):
            return [f"--n-cpu-moe {layers}" for layers in range(count, 0, -1)]
        return [f"-ngl {layers}" for layers in range(1, count + 1)]

    def estimate(self, rooms: Sequence[DeviceBudget], demand: CapacityRequest) -> MemoryEstimate:
        shape, on_cpu = self.shape, rooms[0].device.backend == "cpu"
        slots, unified = self._slots or demand.contexts, self._unified
        if not self._slots:
            slots, unified = (_DEFAULT_SLOTS, True) if slots == 1 else (slots, False)
        contexts = demand.contexts if unified else slots
        # The engine rounds each slot's cache up, and Berth gives it the rounded figure.
        slot_cells = round_up(demand.context, _CELL_STEP) * (contexts if unified else 1)
        cells = slot_cells * (1 if unified else slots)
        caches = [self._cache_bytes(layer, slot_cells, slots, unified) for layer in shape.layers]
        too_few_slots = max(0, demand.contexts - min(slots, _MOST_SLOTS)) * max(1, sum(caches))

        flags = self.flags.plus("-c", cells if contexts > 1 else demand.context)
        if not self._slots and not unified:
            flags = flags.plus("-np", slots)
        overheads = self._overheads(rooms, slot_cells)
        if on_cpu:
            held = shape.stored_bytes - shape.projector_bytes + self._projector_bytes
            shares, host_bytes = [MemoryUsage(held, overheads[0], sum(caches))], 0
        else:
            shares, host_bytes, counts = self._deal(rooms, caches, overheads)
            if self.flags.text(*_GPU_LAYERS) in (None, "auto"):  # else the engine would refit
                flags = flags.without(*_GPU_LAYERS).plus("-ngl", 999)
            if len(rooms) > 1 and not self._proportions:
                flags = flags.plus("-ts", ",".join(map(str, counts)))

        reasons, warnings = [], []
        if unified and contexts == 1 and slots > 1:
            reasons.append(f"{slots} slots share one context's cache; --concurrency adds more.")
        divided = not on_cpu and bool(self._host_experts or self._gpu_layers <= len(shape.layers))
        if divided:
            reasons.append("Part of the model stays on the CPU, as the engine flags ask.")
        if len(rooms) > 1 and self._mode in ("row", "tensor"):
            warnings.append(f"-sm {self._mode} is sized as a split by layers, which is near.")
        return MemoryEstimate(
            tuple(shares),
            shortfall(shares, rooms) + too_few_slots,
            cells,
            contexts,
            slots,
            flags,
            host_bytes=host_bytes,
            reasons=tuple(reasons),
            warnings=tuple(warnings),
            computes_on_host=divided,
        )

    def _cache_bytes(self, layer: LayerShape, slot_cells: int, slots: int, unified: bool) -> int:
        if state := layer.recurrence:
            return 4 * slots * (state.conv_values + state.state_values)
        if not (attention := layer.attention):
            return 0
        if attention.window and not self._whole_windows:
            kept = attention.window * (slots if unified else 1) + self._step_tokens
            slot_cells = round_up(min(slot_cells, kept), _CELL_STEP)
        bits = attention.key_size * self._key_bits + attention.value_size * self._value_bits
        return int(slot_cells * (1 if unified else slots) * attention.kv_heads * bits / 8)

    def _overheads(self, rooms: Sequence[DeviceBudget], slot_cells: int) -> list[int]:
        """A compute buffer holds the mask and the widest activations of one step, in float32."""
        shape, tokens = self.shape, self._step_tokens
        routed = shape.active_experts * (3 * shape.expert_width + 2 * shape.hidden_size)
        activations = 4 * tokens * (max(3 * shape.mlp_width, routed) + 4 * shape.hidden_size)
        copies = _PIPELINE_COPIES if len(rooms) > 1 else 1
        mask = slot_cells * tokens * (4 * copies + 2)
        if not self._flash:
            heads = max((x.attention.heads for x in shape.layers if x.attention), default=0)
            activations += 4 * slot_cells * tokens * heads
        logits = 4 * tokens * (shape.vocab_size + shape.hidden_size)
        overheads = [
            _RUNTIME_BYTES.get(room.device.backend, _OTHER_RUNTIME_BYTES)
            + mask
            + max(activations, logits if room is rooms[-1] else 0)
            for room in rooms
        ]
        overheads[0] += _PROJECTOR_COMPUTE_BYTES * bool(self._projector_bytes)
        return overheads

    def _deal(
        self, rooms: Sequence[DeviceBudget], caches: Sequence[int], overheads: Sequence[int]
    ) -> tuple[list[MemoryUsage], int, list[int]]:
        """Each device's share, what stays on the host, and how many layers each device has."""
        shape = self.shape
        layers = [
            (layer.stored_bytes - layer.expert_bytes * (index < self._host_experts), cache)
            for index, (layer, cache) in enumerate(zip(shape.layers, caches, strict=True))
        ]
        layers = [(held, 0 if self._cache_on_host else cache) for held, cache in layers]
        layers = [*layers, (shape.output_bytes, 0)][len(layers) + 1 - self._gpu_layers :]
        everything = shape.embedding_bytes + shape.output_bytes + sum(caches)
        everything += sum(layer.stored_bytes for layer in shape.layers)
        host_bytes = everything - sum(map(sum, layers))

        extras = [self._projector_bytes, *[0] * (len(rooms) - 1)]
        if self._proportions:
            bounds = [part / sum(self._proportions) for part in accumulate(self._proportions)]
            owners = [bisect_right(bounds, index / len(layers)) for index in range(len(layers))]
            counts = [owners.count(index) for index in range(len(rooms))]
        elif len(rooms) > 1:
            taken = zip(rooms, overheads, extras, strict=True)
            capacities = [room.free_bytes - overhead - extra for room, overhead, extra in taken]
            counts = balanced([sum(layer) for layer in layers], capacities)
        else:
            counts = [len(layers)]

        shares, start = [], 0
        for count, overhead, extra in zip(counts, overheads, extras, strict=True):
            own = layers[start : start + count]
            shares.append(
                MemoryUsage(extra + sum(w for w, _ in own), overhead, sum(c for _, c in own))
            )
            start += count
        return shares, host_bytes, counts


def _proportions(flags: Flags) -> list[float]:
    text = flags.text(*_PROPORTIONS)
    if text is None:
        return []
    parts = re.split("[,/]", text)
    if all(re.fullmatch(r"[0-9]{0,12}\.?[0-9]{1,12}", p) for p in parts) and any(map(float, parts)):
        return list(map(float, parts))
    raise InputError(f"The engine flag -ts is {text!r}; give proportions such as 3,1.")
