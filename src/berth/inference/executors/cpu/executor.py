"""Runs a model on the C kernels. Each forward pass is one call into C, which releases the GIL."""

import os
from collections.abc import Sequence

import numpy as np

from berth.checkpoints.checkpoint import Checkpoint
from berth.errors import InputError
from berth.inference.executor_interface import (
    EncoderSpec,
    EncoderStage,
    ForwardBatch,
    KVCacheSpec,
    SamplerOutput,
    SamplingMetadata,
)
from berth.inference.executors.config import ExecutorConfig
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.graph_builder import CpuGraphBuilder, Encoder
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.executors.legacy import accept_folder
from berth.inference.executors.loader import Floats
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

assert BLOCK_SIZE == _kernels.BLOCK_SIZE


def choose_instruction_set() -> str:
    """Choose the kernels that BERTH_KERNELS names, or else the fastest that this CPU supports."""
    available = _kernels.instruction_sets()
    requested = os.environ.get("BERTH_KERNELS", "").lower() or "auto"
    if requested == "auto":
        return available[0]
    if requested not in available:
        raise InputError(
            f"BERTH_KERNELS is {requested!r}, which this CPU does not support. "
            f"Set it to auto, or to one of {', '.join(available)}.",
            code="unsupported_kernels",
        )
    return requested


class _CpuModel:
    """A model that is loaded and recorded for the CPU."""

    @accept_folder
    def __init__(self, checkpoint: Checkpoint, config: ExecutorConfig) -> None:
        self.instruction_set = choose_instruction_set()
        self.description = f"{self.instruction_set} kernels"
        _kernels.set_threads(config.threads)
        self._graph = CpuGraphBuilder(checkpoint, config, self.instruction_set)


class CpuEmbedder(_CpuModel):
    """The `Embedder` for the CPU."""

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Floats:
        graph, lengths = self._graph, [len(text) for text in texts]
        graph.inputs.input_ids.fill([token for text in texts for token in text])
        graph.inputs.fill_sequences(lengths)
        graph.program.run()
        return graph.output[: sum(lengths)]


class CpuExecutor(_CpuModel):
    """The `ModelRunner` for the CPU. A token's logits are the same to the bit in any batch."""

    @accept_folder
    def __init__(self, checkpoint: Checkpoint, config: ExecutorConfig) -> None:
        super().__init__(checkpoint, config)
        self.kv_cache_specs = list(self._graph.inputs.kv)
        self.encoder_spec: EncoderSpec | None = None
        if encoder := self._graph.encoder:
            self.encoder_spec = EncoderSpec(
                len(encoder.stages),
                encoder.num_positions,
                config.max_encoder_outputs,
                config.max_model_len,
            )

    def forward(self, batch: ForwardBatch) -> Floats:
        """Return the logits for `batch.logits_indices`. The next call overwrites them."""
        graph = self._graph
        if batch.encoder_stage:
            assert graph.encoder
            _run_encoder_stage(graph.encoder, batch.encoder_stage)
        if graph.encoder:
            graph.encoder.cross_kv.fill(batch.cross_kv_metadata)
        graph.inputs.fill(batch)
        graph.program.run()
        return graph.output[: len(batch.logits_indices)]

    def execute_model(
        self, batch: ForwardBatch, queries: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[SamplerOutput]:
        logits = self.forward(batch)
        rows = [logits[index] for index, _ in queries]
        outputs = sample_tokens(self.instruction_set, rows, [query for _, query in queries])
        if encoder := self._graph.encoder:
            for (index, query), output in zip(queries, outputs, strict=True):
                if query.return_alignment:
                    row = batch.logits_indices[index]
                    output.alignment = _compute_alignment_scores(encoder, batch, row)
        return outputs


def _run_encoder_stage(encoder: Encoder, stage: EncoderStage) -> None:
    if stage.stage_index == 0:
        encoder.features[:] = stage.features
    slots = np.add.outer(np.array(stage.block_ids) * BLOCK_SIZE, range(BLOCK_SIZE))
    encoder.slot_mapping[:] = slots.ravel()[: encoder.num_positions]
    encoder.stages[stage.stage_index].run()


def _compute_alignment_scores(encoder: Encoder, batch: ForwardBatch, row: int) -> Floats:
    """Compute [alignment heads, tokens, encoder positions] for the sequence that ends at `row`."""
    seq_len = batch.positions[row] + 1
    paged, cross = batch.kv_metadata[KVCacheSpec()], batch.cross_kv_metadata
    blocks = paged.block_tables[paged.table_starts[row] :][: count_blocks(seq_len)]
    num_cross_blocks = count_blocks(encoder.num_positions)
    cross_blocks = cross.block_tables[cross.table_starts[row] :][:num_cross_blocks]
    scores = []
    for spec, query_cache, cross_cache in encoder.alignment_layers:
        for head in spec.alignment_heads:
            # A block holds its keys as [dimension][token], and its values as [token][dimension].
            queries = query_cache[head - spec.cached_query_heads.start, blocks, 1]
            queries = queries.reshape(len(blocks) * BLOCK_SIZE, -1)[:seq_len, : spec.head_size]
            keys = cross_cache[head, cross_blocks, 0].reshape(num_cross_blocks, -1, BLOCK_SIZE)
            keys = np.hstack(list(keys))[: spec.head_size, : encoder.num_positions]
            scores.append(queries.astype(np.float32) @ keys.astype(np.float32) * spec.scale)
    return np.stack(scores)
