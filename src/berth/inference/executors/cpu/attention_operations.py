"""Records attention, and allocates the KV caches."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from berth.inference.config import EngineConfig
from berth.inference.executor_interface import KVCacheSpec
from berth.inference.executors.cpu.kv_cache import allocate_kv_cache
from berth.inference.executors.cpu.recorder import Buffer, Recorder
from berth.models.layers import AttentionSpec
from berth.protocol.engine_limits import MAX_EMBEDDING_SEQS, choose_kv_precision, count_blocks


class AttentionOperations(Recorder):
    """Attention of every kind. `kv_caches` holds each layer's cache."""

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._scratch_cache: NDArray[Any] | None = None  # every bidirectional layer uses it in turn
        self.kv_caches: dict[AttentionSpec, NDArray[Any]] = {}

    def write_kv(self, spec: AttentionSpec, key: Buffer, value: Buffer | None) -> None:
        """Allocate the layer's KV cache, and record the write to it."""
        config, inputs, size = self._config, self._current_inputs, spec.head_size
        allocate = partial(allocate_kv_cache, spec.num_kv_heads, size)
        dtype = choose_kv_precision(config.precision, config.kv_precision)
        if spec.kind == "cross":
            assert self.encoder
            num_blocks = config.max_encoder_outputs * count_blocks(self.encoder.num_positions)
            cache, slots = allocate(num_blocks, dtype), self.encoder.slot_mapping
        elif spec.kind == "bidirectional":
            if self._scratch_cache is None:
                num_blocks = count_blocks(inputs.max_num_tokens) + MAX_EMBEDDING_SEQS
                self._scratch_cache = allocate(num_blocks, "float32")
            cache, slots = self._scratch_cache, inputs.scratch_kv.slot_mapping.values
        else:
            pool = KVCacheSpec(spec.sliding_window)
            num_blocks, is_latent = config.count_pool_blocks(pool), spec.latent_size is not None
            if spec not in self.kv_caches:  # Several programs may write to one layer's cache.
                self.kv_caches[spec] = allocate(num_blocks, dtype, is_latent=is_latent)
            cache = self.kv_caches[spec]
            slots, copies = inputs.kv[pool].slot_mapping.values, inputs.kv[pool].blocks_to_copy
            self._current_program.copy_blocks(copies.counter, cache, size, copies.values)
        values = (value or key).array  # a latent cache stores its keys in the layout of values
        self._current_program.write_kv(key.counter, cache, size, key.array, values, slots)
        self.kv_caches[spec] = cache

    def attention(
        self, spec: AttentionSpec, query: Buffer, key: Any = None, value: Any = None
    ) -> Buffer:
        inputs, tokens = self._current_inputs, self._current_inputs.describe_rows(query.counter)
        out = self._allocate(spec.num_heads * spec.value_size, query.counter)
        # The integer kernel takes one sequence, which is what an encoder's stages have. The
        # portable kernels emulate integer products with floats, at half the speed.
        use_integers = self._config.precision != "float32" and self.instruction_set != "portable"
        if spec.kind == "bidirectional" and self._is_recording_encoder and use_integers:
            arrays = (out.counter, out.array, query.array, key.array, value.array)
            self._current_program.encoder_attention(*arrays, spec.head_size, spec.scale)
            return out
        if key is not None:
            self.write_kv(spec, key, value)
        # Each row attends to the cache from its entry in `positions` backwards.
        if spec.kind == "cross":
            assert self.encoder
            kv, last_position = self.encoder.cross_kv, self.encoder.num_positions - 1
            positions = np.full(inputs.max_num_tokens, last_position, np.int32)
        elif spec.kind == "bidirectional":
            kv, positions = inputs.scratch_kv, inputs.last_positions.values
        else:
            kv, positions = inputs.kv[KVCacheSpec(spec.sliding_window)], tokens.positions.values
        table_starts = kv.table_starts
        if tokens is not inputs.tokens:  # the queries are only the rows that need logits
            assert spec.kind == "causal"
            table_starts = tokens.table_starts[KVCacheSpec(spec.sliding_window)]
        self._current_program.paged_attention(
            out.counter,
            out.array,
            query.array,
            self.kv_caches[spec],
            spec.head_size,
            positions,
            tokens.request_start_per_token.values,
            table_starts.values,
            kv.block_tables.values,
            spec.sliding_window or 0,
            spec.scale,
            self._loader.read_parameter(spec.sinks) if spec.sinks else None,
        )
        return out
