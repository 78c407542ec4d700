"""Estimates vLLM's memory, and chooses the flags that make it fit.

vLLM takes a fraction of each GPU (`--gpu-memory-utilization`), loads the weights, profiles one
step, and gives the rest of that fraction to the KV cache. Utilizations here are in thousandths.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from berth.checkpoints.checkpoint import Checkpoint
from berth.checkpoints.quantization import AWQ, FP8
from berth.config.flags import Flags
from berth.engines import base
from berth.engines.base import CapacityRequest, DeviceBudget, MemoryUsage, ParallelConfig
from berth.engines.base.memory import DEFAULT_HOST_KV_TOKENS, count_shortfall, partition_layers
from berth.engines.vllm import overhead, versions, weights
from berth.engines.vllm.flags import VllmSettings
from berth.engines.vllm.kv_cache import KVCacheConfig, KVCacheLayout
from berth.engines.vllm.overhead import BatchConfig, estimate_overhead, sampler_bytes
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.utils.units import GIB, ceil_div, format_size, round_up

_MAX_DEFAULT_TP_SIZE = 8  # NVLink usually connects no more GPUs than this.
_MAX_DEFAULT_PP_SIZE = 16
_MAX_EFFICIENT_PP_SIZE = 4  # A longer pipeline idles so much that using more GPUs is better.
_MAX_UTILIZATION_PER_MILLE = 950  # Above this, vLLM runs out of memory while it warms up.
_SHARED_MEMORY_UTILIZATION_PER_MILLE = 800  # The default for a GPU that uses the host's memory.
_MAX_NUM_SEQS_CHOICES = (256, 128, 64, 32)
_MAX_SAMPLER_FRACTION = 0.02
_CPU_PROCESS_BYTES = 2 * GIB
_FLOAT16_OVERFLOW_FAMILIES = ("gemma2", "gemma3")


@dataclass(frozen=True)
class _Rank:
    """One worker of a replica, before the size of its KV cache is chosen."""

    budget: DeviceBudget
    weights_bytes: int
    overhead: overhead.Overhead
    layout: KVCacheLayout
    min_kv_bytes: int

    @property
    def non_kv_bytes(self) -> int:
        """The part of vLLM's share of the GPU that the KV cache cannot have."""
        return self.weights_bytes + self.overhead.profiled_bytes


class VllmMemoryEstimator(base.MemoryEstimator):
    """Follows vLLM's own memory profiling, for the installed release."""

    context_extension_flags = ("--hf-overrides", "--rope-scaling")
    uncounted_flags = (
        *("--speculative-config", "-sc", "--enable-lora", "--num-gpu-blocks-override"),
        *("--decode-context-parallel-size", "-dcp", "--kv-transfer-config"),
    )
    quantized_kv_flags = "--kv-cache-dtype fp8"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.config.precision == "stored":  # That is what vLLM does by default.
            self.config = replace(self.config, precision=None)
        config, shape = self.config, self.shape
        self._reject_builtin_options("vLLM", precisions=("float32", "bfloat16", "float16"))
        if config.kv_precision:
            raise InputError(
                f"--kv-precision {config.kv_precision} is for the built-in engine and llama.cpp, "
                "and this model would run on vLLM. Leave the option out, or choose --engine "
                "builtin. vLLM's KV cache has the type of --precision, or 8 bits with "
                f"--engine-args '{self.quantized_kv_flags}'.",
                code="unsupported_option",
            )
        if self.draft:
            settings_json = json.dumps({"model": self.draft.name, "num_speculative_tokens": 3})
            raise InputError(
                "This model would run on vLLM, and Berth cannot plan the memory of a draft model "
                "there. In place of --draft, give --engine-args with vLLM's own flag, "
                f"--speculative-config '{settings_json}'.",
                code="unsupported_option",
            )
        self._version = self.install.version or versions.LATEST
        self._settings = settings = VllmSettings(self.flags, shape)
        num_params = 0 if settings.language_model_only else shape.encoder_params
        self.shape = replace(shape, quantization=settings.quantization, encoder_params=num_params)
        if config.precision and settings.dtype not in (None, config.precision):
            message = f"The engine flag --dtype contradicts --precision {config.precision}."
            raise InputError(f"{message} Give only one of them.", code="conflicting_options")
        max_num_seqs = settings.max_num_seqs
        if max_num_seqs and (config.concurrency or 0) > max_num_seqs * (config.replicas or 1):
            self.warnings.append(
                f"--max-num-seqs {max_num_seqs} limits each replica to that many requests at once, "
                "however many its KV cache holds."
            )
        # The planner asks for thousands of estimates, and these results recur among them.
        self._invalid_tp_reason = cache(partial(weights.invalid_tp_reason, self.shape))
        self._layer_bytes = cache(partial(weights.layer_bytes, self.shape))
        self._layout = cache(lambda start, end, kv: KVCacheLayout(shape.layers[start:end], kv))

    def parallel_configs(self) -> list[ParallelConfig]:
        tp_size, pp_size = self.config.tensor_parallel, self.config.pipeline_parallel
        num_layers = len(self.shape.layers)
        if tp_size and (reason := self.invalid_tp_reason(tp_size)):
            valid = ", ".join(str(n) for n in range(1, 17) if not self.invalid_tp_reason(n))
            message = f"--tensor-parallel {tp_size} does not suit the model: {reason}."
            raise InputError(f"{message} Give {valid}.", code="invalid_parallelism")
        if pp_size and pp_size > num_layers:
            message = f"--pipeline-parallel {pp_size} is above the model's {num_layers} layers."
            raise InputError(f"{message} Lower it.", code="invalid_parallelism")
        tp_sizes = [tp_size] if tp_size else range(1, _MAX_DEFAULT_TP_SIZE + 1)
        pp_sizes = [pp_size] if pp_size else range(1, min(num_layers, _MAX_DEFAULT_PP_SIZE) + 1)
        valid_tp_sizes = [tp for tp in tp_sizes if not self.invalid_tp_reason(tp)]
        return sorted(
            (ParallelConfig(tp, pp) for tp in valid_tp_sizes for pp in pp_sizes),
            key=lambda p: (p.pipeline > 1, p.pipeline > _MAX_EFFICIENT_PP_SIZE, p.size, p.pipeline),
        )

    def invalid_tp_reason(self, tp_size: int) -> str | None:
        return self._invalid_tp_reason(tp_size, self._settings.expert_parallel)

    def is_redundant(self, parallel: ParallelConfig) -> bool:
        if self.config.tensor_parallel or self.config.pipeline_parallel:
            return False
        # With more ranks than KV heads, the KV cache would be replicated, and so hold less.
        kv_heads = (layer.attention.kv_heads for layer in self.shape.layers if layer.attention)
        max_tp_size = min(_MAX_DEFAULT_TP_SIZE, *filter(None, kv_heads), parallel.size)
        wider = range(parallel.tensor + 1, max_tp_size + 1)
        return any(parallel.size % tp == 0 and not self.invalid_tp_reason(tp) for tp in wider)

    def quantized_variants(self) -> list[tuple[str, Checkpoint]]:
        shape = self.checkpoint.shape
        bits = shape.quantization.bits if shape.quantization else 16
        return [
            (name, replace(self.checkpoint, shape=replace(shape, quantization=quantization)))
            for name, quantization in (("FP8", FP8), ("4-bit AWQ or GPTQ", AWQ))
            if quantization.bits < 0.9 * bits
        ]

    def estimate(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest
    ) -> base.MemoryEstimate:
        settings, context = self._settings, request.context
        dtype, flags, reasons = self._choose_dtype(budgets)
        dtype_bytes = 4 if dtype == "float32" else 2
        batch = self._choose_batch(budgets, request, dtype_bytes)
        ranks, env = self._build_ranks(budgets, request, batch)
        if context > self.shape.stated_context:
            env["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"

        warnings: list[str] = []
        if budgets[0].device.backend == "cpu":
            usages = [self._size_on_cpu(ranks[0], request.fill)]
            env["VLLM_CPU_KVCACHE_SPACE"] = str(ceil_div(usages[0].kv_bytes, GIB))
            shortfall_bytes = count_shortfall(usages, budgets)
        else:
            per_mille = self._choose_utilization(ranks, request.fill)
            usages, shortfall_bytes, warnings = self._size_on_gpus(ranks, per_mille)
            if not settings.utilization:
                flags = flags.plus("--gpu-memory-utilization", f"{per_mille / 1000:g}")
                graphs = "" if self._version >= versions.CUDA_GRAPHS_PROFILED else ", CUDA graphs"
                reasons.append(
                    f"--gpu-memory-utilization is {per_mille / 1000:g}, which leaves at least "
                    f"{format_size(ranks[0].overhead.unprofiled_bytes)} for the driver{graphs} and "
                    "the sampler's warm-up."
                )

        # vLLM gives every rank the same number of blocks.
        layouts = [rank.layout for rank in ranks]
        num_blocks = min(u.kv_bytes // x.block_bytes for u, x in zip(usages, layouts, strict=True))
        layout = max(layouts, key=lambda layout: layout.blocks_per_sequence(context))
        sequence_blocks = layout.blocks_per_sequence(context)
        missing_blocks = max(0, request.contexts * sequence_blocks + 1 - num_blocks)
        # The plan reports the number of tokens that this release would log.
        kv_tokens = usable_tokens = num_blocks * context // sequence_blocks
        if self._version < versions.WINDOWED_TOKEN_COUNT or layout.num_groups == 1:
            kv_tokens = num_blocks // max(1, layout.num_groups) * layout.block_size
        if kv_tokens < context <= usable_tokens:
            reasons.append("This vLLM logs fewer KV cache tokens than fit, as it ignores windows.")

        max_num_seqs = batch.max_num_seqs
        if not settings.max_num_seqs:
            if layout.num_state_groups:  # Each running sequence needs a block for its state.
                max_num_seqs = max(1, min(max_num_seqs, num_blocks - 1))
            flags = flags.plus("--max-num-seqs", max_num_seqs)
            size = format_size(max_num_seqs * sampler_bytes(self.shape, self._version, dtype_bytes))
            reasons.append(f"--max-num-seqs is {max_num_seqs}, which keeps the sampler to {size}.")
        return base.MemoryEstimate(
            device_memory=tuple(usages),
            shortfall_bytes=shortfall_bytes or missing_blocks * layout.block_bytes,
            kv_tokens=kv_tokens,
            full_contexts=max(0, num_blocks - 1) / sequence_blocks,
            max_num_seqs=max_num_seqs,
            flags=flags,
            tuning_env=env,
            host_bytes=settings.cpu_offload_bytes * len(budgets),
            reasons=tuple(reasons),
            warnings=tuple(warnings),
        )

    def _choose_dtype(self, budgets: Sequence[DeviceBudget]) -> tuple[str, Flags, list[str]]:
        """Return the dtype to size for, the flags with any `--dtype` added, and the reasons."""
        if self._settings.dtype:
            return self._settings.dtype, self.flags, []
        flags = self.flags.without("--dtype")
        if precision := self.config.precision:
            return precision, flags.plus("--dtype", precision), []
        has_bfloat16 = all((budget.device.compute_capability or 80) >= 80 for budget in budgets)
        if has_bfloat16 or self.shape.dtype == "float16":
            return "bfloat16", self.flags, []  # vLLM's `auto` is 16 bits even for float32 weights.
        dtype = "float32" if self.shape.family in _FLOAT16_OVERFLOW_FAMILIES else "float16"
        reason = f"The model runs in {dtype}, because the GPU does not support bfloat16."
        return dtype, flags.plus("--dtype", dtype), [reason]

    def _choose_batch(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest, dtype_bytes: int
    ) -> BatchConfig:
        """Keep vLLM's token budget, and lower its `max_num_seqs` to keep the sampler small."""
        settings, device = self._settings, budgets[0].device
        num_tokens, max_seqs = overhead.default_batch_limits(self._version, device, request.context)
        num_tokens = settings.max_num_batched_tokens or num_tokens
        if not (num_seqs := settings.max_num_seqs):
            limit_bytes = _MAX_SAMPLER_FRACTION * min(b.device.memory_bytes for b in budgets)
            seq_bytes = sampler_bytes(self.shape, self._version, dtype_bytes)
            fitting = (n for n in _MAX_NUM_SEQS_CHOICES if n * seq_bytes <= limit_bytes)
            num_seqs = next(fitting, _MAX_NUM_SEQS_CHOICES[-1])
            num_seqs = min(max(num_seqs, request.contexts), max_seqs, num_tokens)
        is_eager = settings.enforce_eager or device.backend == "cpu"
        return BatchConfig(num_tokens, num_seqs, dtype_bytes, request.parallel.tensor, is_eager)

    def _build_ranks(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest, batch: BatchConfig
    ) -> tuple[list[_Rank], dict[str, str]]:
        """Divide the layers among the stages. Return the ranks, and any variable that says how."""
        shape, device = self.shape, budgets[0].device
        tp_size, pp_size = request.parallel.tensor, request.parallel.pipeline
        has_wide_tiles = device.backend == "rocm" or (device.compute_capability or 0) // 10 == 10
        expert_parallel, tile = self._settings.expert_parallel, 256 if has_wide_tiles else 128
        sharding = weights.Sharding(tp_size, batch.dtype_bytes, expert_parallel, tile)
        layer_bytes, num_layers = self._layer_bytes(sharding), len(shape.layers)
        cache_config = self._kv_cache_config(device, batch, pp_size)

        stages = [budgets[stage * tp_size : (stage + 1) * tp_size] for stage in range(pp_size)]
        overheads = [estimate_overhead(shape, self._version, s[0].device, batch) for s in stages]
        non_layer_bytes = [
            weights.non_layer_bytes(shape, sharding, is_first=i == 0, is_last=i == pp_size - 1)
            for i in range(pp_size)
        ]
        counts, env = weights.default_partition(num_layers, pp_size), {}
        if len({stage[0].device.memory_bytes // GIB for stage in stages}) > 1:
            # The stages differ in size, so the larger ones take more layers.
            layout = self._layout(0, num_layers, cache_config)
            kv_bytes = layout.required_bytes(request.context, request.contexts) // num_layers
            capacities = [
                stage[0].free_bytes - cost.profiled_bytes - cost.unprofiled_bytes - other_bytes
                for stage, cost, other_bytes in zip(stages, overheads, non_layer_bytes, strict=True)
            ]
            counts = partition_layers([size + kv_bytes for size in layer_bytes], capacities)
            env["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, counts))

        ranks, start = [], 0
        for index, count in enumerate(counts):
            stage_bytes = sum(layer_bytes[start : start + count]) - self._settings.cpu_offload_bytes
            weights_bytes = non_layer_bytes[index] + max(0, stage_bytes)
            layout = self._layout(start, start + count, cache_config)
            for budget in stages[index]:
                min_kv_bytes = self._min_kv_bytes(budget.device, layout, request)
                ranks.append(_Rank(budget, weights_bytes, overheads[index], layout, min_kv_bytes))
            start += count
        return ranks, env

    def _kv_cache_config(self, device: Device, batch: BatchConfig, pp_size: int) -> KVCacheConfig:
        num_batches = pp_size + 1 if self._version >= versions.OVERLAPPED_BATCHES else 1
        is_v0 = overhead.uses_v0_engine(self._version, device)
        can_be_hybrid = self._version >= versions.HYBRID_KV_CACHE and not is_v0
        return KVCacheConfig(
            tp_size=batch.tp_size,
            kv_dtype_bytes=1 if self._settings.has_fp8_kv_cache else batch.dtype_bytes,
            dtype_bytes=batch.dtype_bytes,
            in_flight_tokens=num_batches * batch.max_num_batched_tokens,
            is_hybrid=self._settings.hybrid_kv_cache and can_be_hybrid,
        )

    def _min_kv_bytes(self, device: Device, layout: KVCacheLayout, request: CapacityRequest) -> int:
        """Return the smallest KV cache that meets the request.

        vLLM refuses to start without room for one full context. Where that room depends on this
        estimate, it gets a margin of 0.25 GiB and 0.5% of the GPU.
        """
        one_context_bytes = layout.required_bytes(request.context, 1)
        is_fixed = self._settings.utilization or self._settings.kv_bytes
        if not is_fixed and device.backend != "cpu":
            one_context_bytes += GIB // 4 + device.memory_bytes // 200
        return max(one_context_bytes, layout.required_bytes(request.context, request.contexts))

    def _choose_utilization(self, ranks: Sequence[_Rank], fill: bool) -> float:
        """Return the thousandths of each GPU that vLLM takes. All ranks get the same."""
        if self._settings.utilization:
            return self._settings.utilization * 1000
        needed, available, target = 1, _MAX_UTILIZATION_PER_MILLE, _MAX_UTILIZATION_PER_MILLE
        for rank in ranks:
            device = rank.budget.device
            needed_bytes = rank.non_kv_bytes + (self._settings.kv_bytes or rank.min_kv_bytes)
            needed = max(needed, ceil_div(1000 * (needed_bytes + 1), device.memory_bytes))
            available_bytes = rank.budget.free_bytes - rank.overhead.unprofiled_bytes
            available = min(available, 1000 * available_bytes // device.memory_bytes)
            if device.shared_memory:
                target = _SHARED_MEMORY_UTILIZATION_PER_MILLE
        grows = fill and not self._settings.kv_bytes
        return max(0, min(available, max(needed, target) if grows else needed))

    def _size_on_gpus(
        self, ranks: Sequence[_Rank], per_mille: float
    ) -> tuple[list[MemoryUsage], int, list[str]]:
        """Return each rank's memory at a utilization, the total shortfall, and any warning."""
        settings, usages, shortfall_bytes, warnings = self._settings, [], 0, []
        for rank in ranks:
            share_bytes = int(rank.budget.device.memory_bytes * per_mille / 1000)
            kv_bytes = settings.kv_bytes or share_bytes - rank.non_kv_bytes
            left_bytes = rank.budget.free_bytes - max(share_bytes, rank.non_kv_bytes + kv_bytes)
            shortfall_bytes += max(0, rank.min_kv_bytes - kv_bytes) + max(0, -left_bytes)
            if settings.kv_bytes and not settings.utilization:
                shortfall_bytes += max(0, rank.non_kv_bytes + kv_bytes - share_bytes)
            unprofiled_bytes = rank.overhead.unprofiled_bytes
            if settings.utilization and 0 <= left_bytes < unprofiled_bytes:
                warnings = [
                    f"--gpu-memory-utilization {per_mille / 1000:g} leaves "
                    f"{format_size(left_bytes)} of a GPU, and vLLM may need "
                    f"{format_size(unprofiled_bytes)} beyond its share. If it runs out of memory "
                    "while warming up, leave that flag to Berth."
                ]
                unprofiled_bytes = left_bytes
            overhead_bytes = rank.overhead.profiled_bytes + unprofiled_bytes
            kv_bytes = max(kv_bytes, rank.min_kv_bytes)
            usages.append(MemoryUsage(rank.weights_bytes, overhead_bytes, kv_bytes))
        return usages, shortfall_bytes, warnings

    def _size_on_cpu(self, rank: _Rank, fill: bool) -> MemoryUsage:
        """Size a replica on a CPU, where vLLM takes the KV cache's size in whole GiB."""
        overhead_bytes = rank.overhead.profiled_bytes + _CPU_PROCESS_BYTES
        kv_bytes = round_up(max(rank.min_kv_bytes, self._settings.kv_bytes or 0), GIB)
        if fill and not self._settings.kv_bytes:
            spare_bytes = (rank.budget.free_bytes - rank.weights_bytes - overhead_bytes) // 2
            default_bytes = round_up(rank.layout.required_bytes(DEFAULT_HOST_KV_TOKENS, 1), GIB)
            kv_bytes = max(kv_bytes, min(default_bytes, spare_bytes // GIB * GIB))
        return MemoryUsage(rank.weights_bytes, overhead_bytes, kv_bytes)
