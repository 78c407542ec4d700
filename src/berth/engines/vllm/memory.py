"""vLLM, by version. It is given a share of each card, and its cache is what the rest leaves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from berth.checkpoints.shape import ModelShape
from berth.config.flags import Flags
from berth.config.settings import DeploymentConfig
from berth.engines.base.memory import (
    DEFAULT_HOST_KV_TOKENS,
    CapacityRequest,
    DeviceBudget,
    MemoryEstimate,
    MemoryEstimator,
    balanced,
    shortfall,
)
from berth.engines.vllm import overhead as costs
from berth.engines.vllm import weights
from berth.engines.vllm.kv_cache import CacheSettings, Paging, paging
from berth.engines.vllm.settings import VllmSettings, as_loaded
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.planner.inputs import EngineInstall
from berth.planner.plan import MemoryUsage, ParallelConfig
from berth.utils.units import GIB, ceil_div, format_size, round_up

CURRENT_VERSION = (0, 35, 0)
_MOST_TENSOR = 8  # unless asked for; NVLink usually ends there
_MOST_STAGES = 16
_FEW_STAGES = 4  # a longer pipeline idles so much that more cards are the better price
# Shares of a card, in thousandths. Above the first, starts run out of memory in warm-up.
_MOST_SHARE = 950
_MOST_SHARE_OF_HOST = 800  # where the GPU's memory is the host's
_SEQUENCES = (256, 128, 64, 32)
_SAMPLER_SHARE = 0.02
_MARGIN_BYTES = GIB // 4  # and half a percent of the card
_CPU_PROCESS_BYTES = 2 * GIB
_LEAST_CAPABILITY = {"fp8": 80, "awq": 75, "mxfp4": 80, "fp4": 80, "compressed-tensors": 75}
_NO_FLOAT16 = ("gemma2", "gemma3")  # they overflow it


@dataclass(frozen=True)
class _Rank:
    room: DeviceBudget
    weights_bytes: int
    overhead: costs.Overhead
    paging: Paging

    @property
    def fixed_bytes(self) -> int:
        return self.weights_bytes + self.overhead.inside_bytes

    def budget_bytes(self, share: float) -> int:
        return int(self.room.device.memory_bytes * share / 1000)


class VllmMemoryEstimator(MemoryEstimator):
    twin_flags: ClassVar = {
        ("--tensor-parallel-size", "-tp"): "tensor_parallel",
        ("--pipeline-parallel-size", "-pp"): "pipeline_parallel",
        ("--max-model-len",): "context",
    }
    reserved_flags: ClassVar = {
        ("--host", "--port", "--uds", "--api-key"): "Use Berth's --host, --port and --api-key",
        ("--model", "--served-model-name"): "Use MODEL and --name",
        ("--device", "--device-ids"): "Use Berth's --device",
        ("--data-parallel-size", "-dp"): "Use --replicas",
        ("--config",): "Give that file's settings as flags, so that they can be planned for",
    }
    context_extension_flags = ("--hf-overrides", "--rope-scaling")
    uncounted_flags = (
        *("--speculative-config", "-sc", "--enable-lora", "--num-gpu-blocks-override"),
        *("--decode-context-parallel-size", "-dcp", "--kv-transfer-config"),
    )
    quantized_kv_flags = "--kv-cache-dtype fp8"
    measured = costs.MEASURED

    def __init__(self, shape: ModelShape, runtime: DeploymentConfig, build: EngineInstall) -> None:
        super().__init__(as_loaded(shape, runtime.engine_args), runtime, build)
        self._refuse_builtin_options(("float32", "bfloat16", "float16"))
        self._version = build.version or CURRENT_VERSION
        self._given = VllmSettings.read(self.flags)
        if runtime.precision and self._given.dtype not in (None, runtime.precision):
            raise InputError(
                f"The engine flag --dtype contradicts --precision {runtime.precision}."
            )
        if (runtime.concurrency or 0) > (self._given.sequences or 2**31) * (runtime.replicas or 1):
            self.warnings.append(
                f"--max-num-seqs {self._given.sequences} lets each replica work on only so many "
                "requests, whatever its cache holds."
            )
        self._obstacles: dict[int, str | None] = {}
        self._layer_bytes: dict[weights.Sharding, list[int]] = {}
        self._pagings: dict[tuple[int, int, CacheSettings], Paging] = {}

    def parallel_configs(self) -> list[ParallelConfig]:
        tensor, stages = self.runtime.tensor_parallel, self.runtime.pipeline_parallel
        layers = len(self.shape.layers)
        if tensor and (problem := self.invalid_tp_reason(tensor)):
            valid = ", ".join(str(n) for n in range(1, 17) if not self.invalid_tp_reason(n))
            raise InputError(f"--tensor-parallel {tensor} cannot work: {problem}. Give {valid}.")
        if stages and stages > layers:
            raise InputError(f"--pipeline-parallel {stages} is above the model's {layers} layers.")
        tensors = [n for n in range(1, _MOST_TENSOR + 1) if not self.invalid_tp_reason(n)]
        splits = [
            ParallelConfig(width, depth)
            for width in ([tensor] if tensor else tensors)
            for depth in ([stages] if stages else range(1, min(layers, _MOST_STAGES) + 1))
        ]
        return sorted(
            splits, key=lambda s: (s.pipeline > 1, s.pipeline > _FEW_STAGES, s.size, s.pipeline)
        )

    def invalid_tp_reason(self, tensor: int) -> str | None:
        if tensor not in self._obstacles:
            found = weights.obstacles(self.shape, tensor, self._given.whole_experts)
            self._obstacles[tensor] = next(found, None)
        return self._obstacles[tensor]

    def is_redundant(self, split: ParallelConfig) -> bool:
        if self.runtime.tensor_parallel or self.runtime.pipeline_parallel:
            return False
        kv_heads = (x.attention.kv_heads for x in self.shape.layers if x.attention)
        widest = min(_MOST_TENSOR, *filter(None, kv_heads), split.size)  # no cache is copied
        wider = (n for n in range(split.tensor + 1, widest + 1) if split.size % n == 0)
        return any(not self.invalid_tp_reason(tensor) for tensor in wider)

    def objection(self, device: Device) -> str | None:
        capability = device.compute_capability or 1000
        if device.is_slice and self._version < (0, 20):
            return "vLLM before 0.20 cannot be pointed at a MIG slice"
        needs = {"vLLM": 75 if self._version >= (0, 20) else 70}
        if scheme := self.shape.quantization:
            needs[scheme.method.upper()] = _LEAST_CAPABILITY.get(scheme.method, 0)
        if "bfloat16" in (self._given.dtype, self.runtime.precision):
            needs["bfloat16"] = 80
        if self._cache_dtype().startswith("fp8"):
            needs["an FP8 cache"] = 80
        for what, least in needs.items():
            if capability < least:
                return f"{what} needs compute capability {least / 10}, and it has {capability / 10}"
        return None

    def estimate(self, rooms: Sequence[DeviceBudget], demand: CapacityRequest) -> MemoryEstimate:
        device = rooms[0].device
        dtype, flags, reasons = self._dtype(rooms)
        dtype_bytes = 4 if dtype == "float32" else 2
        tokens, most_sequences = costs.default_batch(self._version, device, demand.context)
        smallest_bytes = min(room.device.memory_bytes for room in rooms)
        sequences = self._given.sequences or min(
            max(self._sequences(smallest_bytes, dtype_bytes), demand.contexts), most_sequences
        )
        tokens = self._given.batch_tokens or tokens
        sequences = sequences if self._given.sequences else min(sequences, tokens)
        eager = self._given.eager or device.backend == "cpu"
        batch = costs.Batch(tokens, sequences, dtype_bytes, demand.parallel.tensor, eager)
        ranks, tuning = self._ranks(rooms, demand, batch)
        if demand.context > self.shape.stated_context:
            tuning["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"

        needs = [self._need(rank, demand) for rank in ranks]
        warnings: list[str] = []
        shares: tuple[MemoryUsage, ...]
        if device.backend == "cpu":
            shares = (self._cpu_share(ranks[0], needs[0], demand),)
            tuning["VLLM_CPU_KVCACHE_SPACE"] = str(ceil_div(shares[0].kv_bytes, GIB))
            short_bytes = shortfall(shares, rooms)
        else:
            share = self._share(ranks, needs, demand.fill)
            shares, short_bytes = self._gpu_shares(ranks, needs, share, warnings)
            if not self._given.utilisation:
                flags = flags.plus("--gpu-memory-utilization", f"{share / 1000:g}")
                reasons.append(self._share_reason(ranks[0], share))

        # Every rank gets the same number of blocks.
        blocks = min(s.kv_bytes // r.paging.block_bytes for s, r in zip(shares, ranks, strict=True))
        tightest = max((r.paging for r in ranks), key=lambda p: p.context_blocks(demand.context))
        context_blocks = tightest.context_blocks(demand.context)
        lacking = max(0, demand.contexts * context_blocks + 1 - blocks) * tightest.block_bytes
        kv_tokens = blocks * demand.context // context_blocks
        if self._version < (0, 21) or tightest.group_count == 1:  # as that version logs it
            kv_tokens = blocks // max(1, tightest.group_count) * tightest.block_tokens
        if kv_tokens < demand.context <= blocks * demand.context // context_blocks:
            reasons.append(
                "This vLLM logs fewer cache tokens than fit, as if no layer had a window."
            )
        if not self._given.sequences:
            sequences = max(1, min(sequences, blocks - 1)) if tightest.states else sequences
            flags = flags.plus("--max-num-seqs", sequences)
            reasons.append(self._sequences_reason(sequences, dtype_bytes))
        return MemoryEstimate(
            shares,
            short_bytes or lacking,
            kv_tokens,
            max(0, blocks - 1) / context_blocks,
            sequences,
            flags,
            tuning,
            self._given.offload_bytes * len(rooms),
            tuple(reasons),
            tuple(warnings),
        )

    def _dtype(self, rooms: Sequence[DeviceBudget]) -> tuple[str, Flags, list[str]]:
        if self._given.dtype:
            return self._given.dtype, self.flags, []
        flags = self.flags.without("--dtype")
        if precision := self.runtime.precision:
            return precision, flags.plus("--dtype", precision), []
        old = any((room.device.compute_capability or 80) < 80 for room in rooms)
        if not old or self.shape.dtype == "float16":
            return "bfloat16", self.flags, []  # vLLM halves a float32 checkpoint
        dtype = "float32" if self.shape.family in _NO_FLOAT16 else "float16"
        return (
            dtype,
            flags.plus("--dtype", dtype),
            [f"It runs in {dtype}: the card has no bfloat16."],
        )

    def _cache_dtype(self) -> str:
        given = self._given.cache_dtype
        return self.shape.cache_dtype or given if given == "auto" else given

    def _sequences(self, card_bytes: int, dtype_bytes: int) -> int:
        each_bytes = costs.sampler_bytes(self.shape, self._version, 1, dtype_bytes)
        small_enough = (n for n in _SEQUENCES if n * each_bytes <= _SAMPLER_SHARE * card_bytes)
        return next(small_enough, _SEQUENCES[-1])

    def _sequences_reason(self, sequences: int, dtype_bytes: int) -> str:
        size = format_size(costs.sampler_bytes(self.shape, self._version, sequences, dtype_bytes))
        return f"--max-num-seqs is {sequences}, which holds the sampler to {size}."

    def _share_reason(self, rank: _Rank, share: float) -> str:
        what = "the driver" if self._version >= (0, 21) else "the driver, CUDA graphs"
        return (
            f"--gpu-memory-utilization is {share / 1000:g}, leaving at least "
            f"{format_size(rank.overhead.outside_bytes)} for {what} and the sampler's warm-up."
        )

    def _ranks(
        self, rooms: Sequence[DeviceBudget], demand: CapacityRequest, batch: costs.Batch
    ) -> tuple[list[_Rank], dict[str, str]]:
        shape, version, device, split = self.shape, self._version, rooms[0].device, demand.parallel
        wide_tiles = device.backend == "rocm" or (device.compute_capability or 0) // 10 == 10
        sharding = weights.Sharding(
            split.tensor, batch.dtype_bytes, self._given.whole_experts, 256 if wide_tiles else 128
        )
        if sharding not in self._layer_bytes:
            sizes = [weights.layer_bytes(shape, layer, sharding) for layer in shape.layers]
            self._layer_bytes[sharding] = sizes
        sizes = self._layer_bytes[sharding]
        cache = CacheSettings(
            split.tensor,
            1 if self._cache_dtype().startswith("fp8") else batch.dtype_bytes,
            batch.dtype_bytes,
            batch.tokens * (split.pipeline + 1 if version >= (0, 35) else 1),
            self._given.hybrid and version >= (0, 9, 1) and not costs.is_v0(version, device),
        )
        leaders = rooms[:: split.tensor]
        overheads = [
            costs.overhead(shape, version, r.device, batch, self.measured) for r in leaders
        ]
        last = split.pipeline - 1
        outer = [
            weights.outer_bytes(shape, sharding, first=stage == 0, last=stage == last)
            for stage in range(split.pipeline)
        ]

        counts, tuning = weights.default_stages(len(sizes), split.pipeline), {}
        if len({room.device.memory_bytes // GIB for room in leaders}) > 1:
            whole = self._paging(0, len(sizes), cache).needed_bytes(demand.context, demand.contexts)
            capacities = [
                room.free_bytes - cost.inside_bytes - cost.outside_bytes - more
                for room, cost, more in zip(leaders, overheads, outer, strict=True)
            ]
            counts = balanced([size + whole // len(sizes) for size in sizes], capacities)
            tuning["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, counts))

        ranks, start = [], 0
        for stage, count in enumerate(counts):
            held = sum(sizes[start : start + count])
            held = outer[stage] + max(0, held - self._given.offload_bytes)
            pages = self._paging(start, count, cache)
            members = rooms[stage * split.tensor : (stage + 1) * split.tensor]
            ranks += [_Rank(room, held, overheads[stage], pages) for room in members]
            start += count
        return ranks, tuning

    def _paging(self, start: int, count: int, cache: CacheSettings) -> Paging:
        if (key := (start, count, cache)) not in self._pagings:
            self._pagings[key] = paging(self.shape.layers[start : start + count], cache)
        return self._pagings[key]

    def _need(self, rank: _Rank, demand: CapacityRequest) -> int:
        """vLLM will not start without one full context, so that is not left to an estimate."""
        device, pages = rank.room.device, rank.paging
        margin_bytes = _MARGIN_BYTES + device.memory_bytes // 200
        if self._given.utilisation or self._given.kv_bytes or device.backend == "cpu":
            margin_bytes = 0
        one_bytes = pages.needed_bytes(demand.context, 1) + margin_bytes
        return max(one_bytes, pages.needed_bytes(demand.context, demand.contexts))

    def _share(self, ranks: Sequence[_Rank], needs: Sequence[int], fill: bool) -> float:
        """In thousandths of a card. All ranks get the same."""
        if self._given.utilisation:
            return self._given.utilisation * 1000
        least, most, comfortable = 1, _MOST_SHARE, _MOST_SHARE
        for rank, need in zip(ranks, needs, strict=True):
            device = rank.room.device
            wanted_bytes = rank.fixed_bytes + (self._given.kv_bytes or need)
            least = max(least, ceil_div(1000 * (wanted_bytes + 1), device.memory_bytes))
            usable_bytes = rank.room.free_bytes - rank.overhead.outside_bytes
            most = min(most, 1000 * usable_bytes // device.memory_bytes)
            comfortable = _MOST_SHARE_OF_HOST if device.shared_memory else comfortable
        grows = fill and not self._given.kv_bytes
        return max(0, min(most, max(least, comfortable) if grows else least))

    def _gpu_shares(
        self, ranks: Sequence[_Rank], needs: Sequence[int], share: float, warnings: list[str]
    ) -> tuple[tuple[MemoryUsage, ...], int]:
        shares, short_bytes = [], 0
        for rank, need in zip(ranks, needs, strict=True):
            budget_bytes, outside_bytes = rank.budget_bytes(share), rank.overhead.outside_bytes
            kv_bytes = self._given.kv_bytes or budget_bytes - rank.fixed_bytes
            short_bytes += max(0, need - kv_bytes)
            left_bytes = rank.room.free_bytes - max(budget_bytes, rank.fixed_bytes + kv_bytes)
            short_bytes += max(0, -left_bytes)
            if self._given.kv_bytes and not self._given.utilisation:
                short_bytes += max(0, rank.fixed_bytes + kv_bytes - budget_bytes)
            if self._given.utilisation and 0 <= left_bytes < outside_bytes:
                warnings[:] = [
                    f"--gpu-memory-utilization {share / 1000:g} leaves {format_size(left_bytes)} "
                    f"of a card, and vLLM may need {format_size(outside_bytes)} beyond its share. "
                    "If it runs out of memory in warm-up, leave that flag to Berth."
                ]
                outside_bytes = left_bytes
            overhead_bytes = rank.overhead.inside_bytes + outside_bytes
            shares.append(MemoryUsage(rank.weights_bytes, overhead_bytes, max(kv_bytes, need)))
        return tuple(shares), short_bytes

    def _cpu_share(self, rank: _Rank, need: int, demand: CapacityRequest) -> MemoryUsage:
        overhead_bytes = rank.overhead.inside_bytes + _CPU_PROCESS_BYTES
        kv_bytes = round_up(max(need, self._given.kv_bytes or 0), GIB)
        if demand.fill and not self._given.kv_bytes:
            spare_bytes = (rank.room.free_bytes - rank.weights_bytes - overhead_bytes) // 2
            usual_bytes = round_up(rank.paging.needed_bytes(DEFAULT_HOST_KV_TOKENS, 1), GIB)
            kv_bytes = max(kv_bytes, min(usual_bytes, spare_bytes // GIB * GIB))
        return MemoryUsage(rank.weights_bytes, overhead_bytes, kv_bytes)
