"""Estimates the built-in engine's memory, on its CPU kernels or under PyTorch.

The sizes of the KV cache and the activations come from tracing the model (`ModelSizes`). The
allowances for PyTorch follow from the tensors of one step, and have not been measured on a GPU.

A window is the 30 s of audio that a speech model encodes and decodes as one request.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace

from berth.checkpoints.checkpoint import Checkpoint
from berth.config.flags import Flags
from berth.engines import base
from berth.engines.base import CachePool, CapacityRequest, DeviceBudget, MemoryUsage, ParallelConfig
from berth.engines.base.memory import count_shortfall
from berth.engines.builtin import pools, weights
from berth.engines.builtin.draft import DraftPlan
from berth.engines.builtin.draft_head import DraftHeadSizes, find_draft_head
from berth.engines.builtin.flags import read_kv_precision, read_precision
from berth.engines.builtin.install import TORCH, BuiltinFinder
from berth.errors import InputError
from berth.hardware.inventory import Device
from berth.protocol.engine_limits import (
    BLOCK_SIZE,
    CPU_MAX_NUM_BATCHED_TOKENS,
    DRAFT_MAX_NUM_SEQS,
    GPU_MAX_NUM_BATCHED_TOKENS,
    MAX_NUM_SEQS,
    choose_kv_precision,
)
from berth.protocol.speech import DEFAULT_SPEECH_BEAM_WIDTH
from berth.utils.units import GIB, MIB, format_size, pluralize, round_up

_DEFAULT_HOST_WINDOWS, _DEFAULT_GPU_WINDOWS = 16, 48  # Audio windows that are decoded at once.
_HOST_EMBEDDING_TOKENS, _GPU_EMBEDDING_TOKENS = 512, 8192  # Tokens in one batch.
_CPU_ENCODER_PROCESS_BYTES = 300 * MIB  # For a speech or an embedding model.
# These three are fitted to the measurements of benchmarks/builtin_memory.py.
_CPU_PROCESS_BYTES = 90 * MIB
_TOKENIZER_ENTRY_BYTES = 400
_CPU_BUFFERS_PER_WIDTH = 2
_CPU_HEAD_PADDING = 16  # The CPU kernels pad each cached head to a multiple of this.
_TORCH_HOST_BYTES = 2 * GIB  # PyTorch and the driver's libraries, in host memory.
_TORCH_RUNTIME_BYTES = 1 * GIB  # The driver's context, workspaces and CUDA graphs.
_TORCH_LOGITS_COPIES = 12  # Float32 copies, while the logits are filtered, sorted and sampled.
_TORCH_ATTENTION_VALUES = 4 * 2**26  # Gathered keys and values, and masks.


@dataclass(frozen=True)
class _Cache:
    """The part of a `MemoryEstimate` that depends on the model's task."""

    size_bytes: int
    missing_bytes: int  # What the settings deny to the request, however much memory is free.
    kv_tokens: int
    full_contexts: float
    max_num_seqs: int
    flags: Flags
    pools: tuple[CachePool, ...] = ()
    reasons: tuple[str, ...] = ()


class BuiltinMemoryEstimator(base.MemoryEstimator):
    """Sizes one replica on one device, and writes the engine's flags for precision and cache."""

    small_precisions = ("int8", "int4")

    def __post_init__(self) -> None:
        super().__post_init__()
        config, install = self.config, self.install
        self._uses_torch = config.executor == "torch" or "cpu" not in install.backends
        if self._uses_torch and TORCH in install.missing_components:
            message = f"--executor torch needs PyTorch. {BuiltinFinder().install_advice('cpu')}."
            raise InputError(message, code="engine_not_installed")
        self._precision, self.warnings = read_precision(self.checkpoint, config, self._uses_torch)
        self._kv_precision = None
        if not self.shape.is_embedding:
            self._kv_precision = read_kv_precision(config, self._precision, self._uses_torch)
        if config.kv_tokens and (config.context or 0) > config.kv_tokens:
            raise InputError(
                f"--kv-tokens {config.kv_tokens} cannot hold one --context of {config.context}. "
                "Raise --kv-tokens, or lower --context.",
                code="conflicting_options",
            )
        self._sizes = weights.trace_sizes(self.checkpoint)
        self._head_padding = 1 if self._uses_torch else _CPU_HEAD_PADDING
        self._is_prequantized = weights.is_prequantized(self.checkpoint)
        if self.draft and self._uses_torch:
            raise InputError(
                "The built-in engine uses --draft only on its CPU kernels, because under PyTorch a "
                "draft could change the output. Leave the option out, or run with --device cpu and "
                "without --executor torch.",
                code="unsupported_option",
            )
        self._draft = self.draft and DraftPlan.build(self.draft, config, _CPU_HEAD_PADDING)
        self._draft_head: DraftHeadSizes | None = None  # Set only in a copy that counts the head.

    def parallel_configs(self) -> list[ParallelConfig]:
        if (self.config.tensor_parallel or 1) * (self.config.pipeline_parallel or 1) > 1:
            raise InputError(
                "The built-in engine does not split a model. Leave out --tensor-parallel and "
                "--pipeline-parallel, and use --replicas for more copies.",
                code="invalid_parallelism",
            )
        return [ParallelConfig()]

    def can_use_int8_kv(self) -> bool:
        is_possible = not self._uses_torch and not self.shape.is_embedding
        return is_possible and self._kv_precision != "int8" and bool(self._sizes.kv_caches)

    def quantized_variants(self) -> list[tuple[str, Checkpoint]]:
        return [] if self._uses_torch else weights.list_smaller_ggufs(self.checkpoint)

    def estimate(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest
    ) -> base.MemoryEstimate:
        """Add a draft head only from spare memory, so that it costs no model or context a place."""
        estimate = self._estimate(budgets, request)
        wants_head = not (self._uses_torch or self.draft) and self.config.speculation != "off"
        if not (wants_head and request.fill and (head := find_draft_head(self.checkpoint))):
            return estimate
        counting = copy(self)
        counting._sizes, counting._draft_head = head.with_model, head
        with_head = counting._estimate(budgets, request)
        least = self._estimate(budgets, replace(request, fill=False))
        size = format_size(head.count_weights_bytes(self._choose_precision(budgets[0].device)))
        if with_head.shortfall_bytes or with_head.max_num_seqs < least.max_num_seqs:
            reason = (
                f"The checkpoint's draft head is not loaded, because its {size} of weights and its "
                "KV cache do not fit. A shorter --context may make room for it."
            )
            return replace(estimate, reasons=(*estimate.reasons, reason))
        reason = (
            f"Speculation uses the checkpoint's draft head, which adds {size} of weights and a "
            "layer of KV cache. --speculation off leaves it out."
        )
        flags = with_head.flags.plus("--draft-head")
        return replace(with_head, flags=flags, reasons=(*with_head.reasons, reason))

    def _estimate(
        self, budgets: Sequence[DeviceBudget], request: CapacityRequest
    ) -> base.MemoryEstimate:
        device = budgets[0].device
        precision = self._choose_precision(device)
        value_bytes = _count_value_bytes(precision)
        weights_bytes = weights.count_weights_bytes(self.checkpoint, precision)
        if self._draft_head:
            weights_bytes += self._draft_head.count_weights_bytes(precision)
        overhead_bytes = self._count_overhead_bytes(value_bytes, MAX_NUM_SEQS)
        draft_pools = (self._draft.pool,) if self._draft else ()
        draft_kv_bytes = sum(pool.size_bytes for pool in draft_pools)
        weights_bytes += self._draft.weights_bytes if self._draft else 0
        room_bytes = budgets[0].free_bytes - weights_bytes - overhead_bytes - draft_kv_bytes
        size_cache = {
            "text": self._size_text_cache,
            "speech": self._size_speech_cache,
            "embedding": self._size_embedding_batch,
        }[self.shape.task]
        cache = size_cache(request, device, room_bytes, precision)
        overhead_bytes = self._count_overhead_bytes(value_bytes, cache.max_num_seqs)
        if self._draft_head:
            overhead_bytes += self._draft_head.count_hidden_state_bytes(cache.kv_tokens)
        usages = (MemoryUsage(weights_bytes, overhead_bytes, cache.size_bytes + draft_kv_bytes),)

        flags = Flags().plus("--precision", precision) + cache.flags
        if self._kv_precision:
            flags = flags.plus("--kv-precision", self._kv_precision)
        if self._uses_torch:
            flags = flags.plus("--executor", "torch")
        elif self.config.speculation == "off":
            flags = flags.plus("--no-speculation")
        reasons = [*cache.reasons, *self._explain_precision(precision)]
        if self._draft:
            flags = flags.plus("--draft-precision", self._draft.precision)
            reasons.append(self._draft.explain())
        return base.MemoryEstimate(
            device_memory=usages,
            shortfall_bytes=count_shortfall(usages, budgets) + cache.missing_bytes,
            kv_tokens=cache.kv_tokens,
            full_contexts=cache.full_contexts,
            max_num_seqs=cache.max_num_seqs,
            flags=flags,
            cache_pools=(*cache.pools, *draft_pools),
            host_bytes=0 if device.backend == "cpu" else _TORCH_HOST_BYTES,
            reasons=tuple(reasons),
        )

    def _size_text_cache(
        self, request: CapacityRequest, device: Device, room_bytes: int, precision: str
    ) -> _Cache:
        is_cpu = device.backend == "cpu"
        batch_tokens = CPU_MAX_NUM_BATCHED_TOKENS if is_cpu else GPU_MAX_NUM_BATCHED_TOKENS
        kv_precision = choose_kv_precision(precision, self._kv_precision)
        layout = (kv_precision, self._head_padding, batch_tokens)
        sizer = pools.PoolSizer(self._sizes, self.config, request, *layout)
        sizes = sizer.choose_sizes(room_bytes, is_host=device.shared_memory)
        return _Cache(
            size_bytes=sizer.count_bytes(sizes),
            missing_bytes=sizer.count_missing_bytes(sizes),
            kv_tokens=sizes.kv_tokens,
            full_contexts=sizer.count_full_contexts(sizes),
            max_num_seqs=sizes.num_running,
            flags=sizer.write_flags(sizes),
            pools=tuple(sizer.list_pools(sizes)),
            reasons=tuple(sizer.explain(sizes)),
        )

    def _size_embedding_batch(
        self, request: CapacityRequest, device: Device, room_bytes: int, precision: str
    ) -> _Cache:
        """An embedding model has no KV cache, so `kv_tokens` is the size of a batch."""
        sizes, context_tokens = self._sizes, round_up(request.context, BLOCK_SIZE)
        token_bytes = 2 * (12 * sizes.hidden_size + sizes.max_activation_width)
        token_bytes *= _count_value_bytes(precision)
        usual = _HOST_EMBEDDING_TOKENS if device.shared_memory else _GPU_EMBEDDING_TOKENS
        kv_tokens = round_up(self.config.kv_tokens or max(context_tokens, usual), BLOCK_SIZE)
        unused = "--kv-precision does not apply, because an embedding model keeps no KV cache."
        return _Cache(
            size_bytes=kv_tokens * token_bytes,
            missing_bytes=max(0, context_tokens - kv_tokens) * token_bytes,
            kv_tokens=kv_tokens,
            full_contexts=kv_tokens / context_tokens,
            max_num_seqs=MAX_NUM_SEQS,
            flags=Flags().plus("--kv-tokens", kv_tokens),
            reasons=(unused,) if self.config.kv_precision else (),
        )

    def _size_speech_cache(
        self, request: CapacityRequest, device: Device, room_bytes: int, precision: str
    ) -> _Cache:
        """Each of the request's contexts is one audio window."""
        sizes, is_host = self._sizes, device.shared_memory
        layout = (choose_kv_precision(precision, self._kv_precision), self._head_padding)
        token_bytes, cross_bytes = (
            sum(pools.count_token_bytes(spec, *layout) for spec in caches)
            for caches in (sizes.kv_caches, sizes.cross_kv_caches)
        )
        window_bytes = round_up(sizes.encoder_positions, BLOCK_SIZE) * cross_bytes
        search_tokens = self._count_beam_search_tokens(round_up(request.context, BLOCK_SIZE))
        spare_bytes = int(room_bytes * (pools.HOST_SHARE if is_host else pools.GPU_SHARE))
        spare_windows = spare_bytes // (window_bytes + search_tokens * token_bytes)
        max_windows = _DEFAULT_HOST_WINDOWS if is_host else _DEFAULT_GPU_WINDOWS
        num_windows = max(request.contexts, min(max_windows, spare_windows) if request.fill else 0)
        kv_tokens = round_up(self.config.kv_tokens or num_windows * search_tokens, BLOCK_SIZE)
        parts = (
            CachePool("full_attention", kv_tokens, "tokens", kv_tokens * token_bytes),
            CachePool("cross_attention", num_windows, "windows", num_windows * window_bytes),
        )
        reason = (
            f"The engine decodes up to {pluralize(num_windows, 'audio window')} of 30 s at once. "
            "Raise --concurrency for more."
        )
        return _Cache(
            size_bytes=sum(part.size_bytes for part in parts),
            missing_bytes=0,
            kv_tokens=kv_tokens,
            full_contexts=num_windows,
            max_num_seqs=2 * num_windows,  # A waiting request is then ready when a window ends.
            flags=Flags().plus("--kv-tokens", kv_tokens).plus("--windows", num_windows),
            pools=parts,
            reasons=(reason,),
        )

    def _count_beam_search_tokens(self, context_tokens: int) -> int:
        """Return the KV cache tokens that the beam search of one audio window needs."""
        search_tokens = DEFAULT_SPEECH_BEAM_WIDTH * context_tokens
        if (self.config.kv_tokens or search_tokens) < search_tokens:
            raise InputError(
                f"--kv-tokens {self.config.kv_tokens} cannot hold one beam search of a speech "
                f"model. Give at least {search_tokens}, or leave the option out.",
                code="conflicting_options",
            )
        return search_tokens

    def _explain_precision(self, precision: str) -> Iterator[str]:
        if precision in ("stored", "mixed"):
            yield from weights.explain_stored_weights(self.checkpoint, precision)
        elif self._is_prequantized:
            uses_torch = self._uses_torch
            yield weights.explain_conversion(self.checkpoint, precision, uses_torch=uses_torch)
        elif not self._precision and precision == "int8":
            yield "Weights are quantized to int8. --precision float32 keeps them exact."
        elif self._precision != precision:
            yield f"The model runs in {precision}. --precision chooses another type."

    def _choose_precision(self, device: Device) -> str:
        """Return the engine's `--precision`. Under PyTorch it is always a floating-point type."""
        if self._precision and not (self._uses_torch and self._precision == "stored"):
            return self._precision
        if not self._uses_torch:
            if self._is_prequantized:
                return "mixed" if weights.has_unquantized_layers(self.checkpoint) else "stored"
            # Saved embeddings get compared with those of other servers, so they must be exact.
            return "float32" if self.shape.is_embedding else "int8"
        if device.backend == "cpu":
            return "float32"
        has_bfloat16 = device.backend != "metal" and (device.compute_capability or 80) >= 80
        stored_type = weights.find_float_type(self.checkpoint) if self._precision else None
        if stored_type and (has_bfloat16 or stored_type != "bfloat16"):
            return stored_type
        # Whisper was trained in float16, but language models may overflow it.
        return "bfloat16" if has_bfloat16 and not self.shape.is_speech else "float16"

    def _count_overhead_bytes(self, value_bytes: int, num_seqs: int) -> int:
        """Return the memory of the process itself and of one step, which no context changes."""
        sizes = self._sizes
        encoder_width = 16 * sizes.hidden_size + 2 * sizes.max_encoder_activation_width
        encoder_values = sizes.encoder_positions * encoder_width
        if self._uses_torch:
            widest = max(sizes.max_expert_width, *sizes.activation_widths)
            step_width = 4 * widest + 8 * sizes.hidden_size
            step_values = GPU_MAX_NUM_BATCHED_TOKENS * step_width + _TORCH_ATTENTION_VALUES
            step_bytes = (step_values + encoder_values) * value_bytes
            # A recurrent layer's temporaries are smaller than the logits, and are freed before.
            logits_bytes = MAX_NUM_SEQS * self.shape.vocab_size * 4 * _TORCH_LOGITS_COPIES
            return _TORCH_RUNTIME_BYTES + step_bytes + logits_bytes
        if self.shape.task != "text":
            return _CPU_ENCODER_PROCESS_BYTES + 4 * encoder_values
        step_width = _CPU_BUFFERS_PER_WIDTH * sum(sizes.activation_widths)
        if self.draft:
            draft_widths = weights.trace_sizes(self.draft).activation_widths
            step_width += _CPU_BUFFERS_PER_WIDTH * sum(draft_widths)
            num_seqs += DRAFT_MAX_NUM_SEQS
        # Each token of the vocabulary is in the tokenizer, and has a logit for each sequence.
        vocabulary_bytes = self.shape.vocab_size * (_TOKENIZER_ENTRY_BYTES + 4 * num_seqs)
        return _CPU_PROCESS_BYTES + vocabulary_bytes + 4 * CPU_MAX_NUM_BATCHED_TOKENS * step_width


def _count_value_bytes(precision: str) -> int:
    return 4 if precision == "float32" else 2
