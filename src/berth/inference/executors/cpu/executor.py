"""Runs a model on the C kernels. Each forward pass is one call into C, which releases the GIL."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from berth.errors import InputError
from berth.inference.config import EngineConfig
from berth.inference.executor_interface import (
    EncoderSpec,
    EncoderStage,
    ForwardBatch,
    KVCacheSpec,
    SamplerOutput,
    SamplingRow,
)
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.draft_head import CpuDraftHead
from berth.inference.executors.cpu.graph_builder import CpuGraphBuilder
from berth.inference.executors.cpu.kv_cache import read_keys, read_values
from berth.inference.executors.cpu.recorder import Encoder
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.executors.loader import Floats
from berth.models.registry import build_model_definition
from berth.protocol.engine_limits import BLOCK_SIZE, count_blocks

logger = logging.getLogger(__name__)

assert BLOCK_SIZE == _kernels.BLOCK_SIZE


class CpuEmbedder:
    """The `Embedder` for the CPU."""

    def __init__(self, config: EngineConfig) -> None:
        self._graph = CpuGraphBuilder(config)
        self.description = f"{self._graph.instruction_set} kernels"

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Floats:
        graph, lengths = self._graph, [len(text) for text in texts]
        graph.inputs.input_ids.fill([token for text in texts for token in text])
        graph.inputs.fill_sequences(lengths)
        graph.program.run()
        return graph.output[: sum(lengths)]


class CpuExecutor:
    """The `Executor` for the CPU. A token's logits are the same to the bit in any batch."""

    def __init__(self, config: EngineConfig) -> None:
        self._graph = _build_graph(config)
        self.draft_head = self._graph if isinstance(self._graph, CpuDraftHead) else None
        self.description = f"{self._graph.instruction_set} kernels"
        # Recording created one key for each kind of attention layer.
        self.kv_cache_specs = list(self._graph.inputs.kv)
        self.has_recurrent_state = self._graph.has_recurrent_state
        self.encoder_spec: EncoderSpec | None = None
        if encoder := self._graph.encoder:
            sizes = (encoder.num_positions, config.max_encoder_outputs, config.max_model_len)
            self.encoder_spec = EncoderSpec(len(encoder.stages), *sizes)

    def forward(self, batch: ForwardBatch) -> Floats:
        """Replay the recorded program, and return the logits for `batch.logits_indices`.

        The model's own `forward` ran only at load time. The next call overwrites the logits.
        """
        graph = self._graph
        if batch.encoder_stage:
            assert graph.encoder
            _run_encoder_stage(graph.encoder, batch.encoder_stage)
        if graph.encoder:
            graph.encoder.cross_kv.fill(batch.cross_kv_metadata)
        graph.run(batch)
        return graph.output[: len(batch.logits_indices)]

    def execute_model(
        self, batch: ForwardBatch, sampling_rows: Sequence[SamplingRow]
    ) -> list[SamplerOutput]:
        logits = self.forward(batch)
        rows = [logits[logits_row] for logits_row, _ in sampling_rows]
        outputs = sample_tokens(self._graph.instruction_set, rows, [m for _, m in sampling_rows])
        for (logits_row, metadata), output in zip(sampling_rows, outputs, strict=True):
            if metadata.return_alignment:
                row = batch.logits_indices[logits_row]
                output.alignment = _compute_alignment_scores(self._graph, batch, row)
        return outputs


def _build_graph(config: EngineConfig) -> CpuGraphBuilder:
    """Load the model with its draft head, if that is wanted. A damaged head is left out."""
    plain = replace(config, draft_head=False)
    if not (config.draft_head and config.speculation):
        return CpuGraphBuilder(plain)
    problem = "The built-in engine knows no draft head for this model."
    if build_model_definition(config.checkpoint).build_draft_head():
        try:
            return CpuDraftHead(config)
        except InputError as error:
            problem = str(error)
    graph = CpuGraphBuilder(plain)  # If the problem is not in the head, this raises it again.
    logger.warning("The model runs without a draft head, with the same answers. %s", problem)
    return graph


def _run_encoder_stage(encoder: Encoder, stage: EncoderStage) -> None:
    if stage.stage_index == 0:
        encoder.features[:] = stage.features
    slots = np.add.outer(np.array(stage.block_ids) * BLOCK_SIZE, range(BLOCK_SIZE))
    encoder.slot_mapping[:] = slots.ravel()[: encoder.num_positions]
    encoder.stages[stage.stage_index].run()


def _compute_alignment_scores(graph: CpuGraphBuilder, batch: ForwardBatch, row: int) -> Floats:
    """Compute [alignment heads, tokens, encoder positions] for the sequence that ends at `row`."""
    assert graph.encoder
    seq_len, num_positions = batch.positions[row] + 1, graph.encoder.num_positions
    paged, cross = batch.kv_metadata[KVCacheSpec()], batch.cross_kv_metadata
    blocks = paged.block_tables[paged.table_starts[row] :][: count_blocks(seq_len)]
    num_cross_attn_blocks = count_blocks(num_positions)
    cross_attn_blocks = cross.block_tables[cross.table_starts[row] :][:num_cross_attn_blocks]
    scores = []
    for spec, cross_cache in graph.kv_caches.items():
        for head in spec.alignment_heads:
            assert spec.query_cache
            query_cache = graph.kv_caches[spec.query_cache][head - spec.alignment_heads[0]]
            queries = read_values(query_cache[blocks], spec.head_size)[:seq_len]
            keys = read_keys(cross_cache[head, cross_attn_blocks], spec.head_size)[:num_positions]
            scores.append(queries @ keys.T * spec.scale)
    return np.stack(scores)
