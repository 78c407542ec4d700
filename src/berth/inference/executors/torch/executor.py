"""Runs a model in PyTorch, by playing its tape or by replaying a CUDA graph of it."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from berth.errors import BerthError, InputError
from berth.inference.config import EngineConfig
from berth.inference.executor_interface import (
    NO_STATE,
    DeviceOutOfMemory,
    EncoderSpec,
    EncoderStage,
    ForwardBatch,
    KVCacheMetadata,
    KVCacheSpec,
    SamplerOutput,
    SamplingRow,
    StateRun,
)
from berth.inference.executors.loader import Floats
from berth.inference.executors.torch import cuda_graphs, self_check
from berth.inference.executors.torch.attention import find_slots
from berth.inference.executors.torch.batch import BatchPacker, is_decode_step, pack_sequences
from berth.inference.executors.torch.graph_builder import TorchGraphBuilder
from berth.inference.executors.torch.kv_cache import Pool
from berth.inference.executors.torch.sampler import sample_tokens, score_tokens
from berth.protocol.engine_limits import BLOCK_SIZE, MAX_NUM_SEQS, count_blocks

_GPU_ENCODER_STAGES = 2  # on a GPU, half an encoder takes about as long as one decode step


class TorchEmbedder:
    """The `Embedder` for PyTorch."""

    def __init__(self, config: EngineConfig) -> None:
        self.description = f"PyTorch on {config.device}"
        self._graph = _load_graph(config)

    @torch.inference_mode()
    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Floats:
        try:
            self._graph.batch = pack_sequences(texts, self._graph.device)
            return self._graph.run().float().cpu().numpy()
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            self._graph.tape.release()
            raise DeviceOutOfMemory from error


class TorchExecutor:
    """The `Executor` for PyTorch. Where they pass a check, it uses Triton and CUDA graphs."""

    draft_head = None  # Speculation needs batch-invariant logits.

    def __init__(self, config: EngineConfig) -> None:
        self._graph = graph = _load_graph(config)
        self.description = f"PyTorch on {config.device}, plain attention"
        self._replays: dict[int, cuda_graphs.Forward] = {}  # by padded batch size
        self.kv_cache_specs = graph.kv_cache.specs
        self.has_recurrent_state = bool(graph.recurrent_layers)
        self.encoder_spec: EncoderSpec | None = None
        num_positions = graph.num_encoder_positions
        if graph.encoder_stages:
            num_stages = (
                len(graph.encoder_stages) if config.device == "cpu" else _GPU_ENCODER_STAGES
            )
            sizes = (num_positions, config.max_encoder_outputs, config.max_model_len)
            self.encoder_spec = EncoderSpec(num_stages, *sizes)
        paged_blocks = len(self.kv_cache_specs) * count_blocks(config.max_model_len)
        max_table_entries = MAX_NUM_SEQS * (paged_blocks + count_blocks(num_positions))
        limits = (config.max_num_batched_tokens, max_table_entries)
        self._packer = BatchPacker(
            graph.device,
            graph.kv_cache,
            *limits,
            num_positions,
            packs_logits_rows=graph.needs_logits_rows,
        )
        if config.device in ("cuda", "xpu"):
            has_triton = self.enable_triton_attention()
            if self.has_recurrent_state:
                has_triton &= self.enable_triton_recurrence()
            if has_triton and config.device == "cuda" and graph.is_capturable:
                self.enable_graphs(cuda_graphs.CudaGraphCapture())

    def enable_triton_attention(self) -> bool:
        """Use the Triton kernel for decoding, if it agrees with the reference for every layer."""

        def check_and_enable() -> None:
            _require_triton()
            from berth.inference.executors.torch import triton_attention

            graph = self._graph
            group_size = triton_attention.choose_group_size(graph.attention_layers)
            kernel = partial(triton_attention.decode_attention, group_size)
            distinct_layers = {
                (layer.cache.shape, layer.num_heads, layer.sinks is None): layer
                for layer in graph.attention_layers
            }
            for layer in distinct_layers.values():
                self_check.check_decode_attention(kernel, layer, group_size)
            graph.decode_attention, self._packer.max_group_size = kernel, group_size
            self.description = self.description.replace("plain attention", "Triton attention")

        return self_check.run_check(check_and_enable, "the Triton kernel")

    def enable_triton_recurrence(self) -> bool:
        """Use Triton for the recurrent layers, if it agrees with the reference for each one."""

        def check_and_enable() -> None:
            _require_triton()
            from berth.inference.executors.torch.triton_recurrent import recurrence

            for layer in self._graph.recurrent_layers:
                self_check.check_recurrence(recurrence, layer, self._graph.dtype)
            self._graph.recurrent_kernel = recurrence
            self.description += ", Triton recurrence"

        return self_check.run_check(check_and_enable, "the Triton kernels for recurrent layers")

    @torch.inference_mode()
    def enable_graphs(
        self, capture: cuda_graphs.Capture, sizes: Sequence[int] = cuda_graphs.CAPTURE_SIZES
    ) -> bool:
        """Use captured graphs, if each is right on a batch that it was not captured on."""

        def check_and_enable() -> None:
            graph, replays = self._graph, {}
            for size in reversed(sizes):
                graph.batch = self._packer.pack(self._make_dummy_batch(size, seed=0), size)
                replays[size] = capture(graph.run)
            for size, replay in replays.items():
                batch = self._make_dummy_batch(size, seed=1)
                graph.batch, num_rows = self._packer.pack(batch, size), len(batch.input_ids)
                expected = graph.run()[:num_rows]
                self_check.require_close(replay()[:num_rows], expected)
            self._replays = replays
            self.description += ", graphs"

        return self_check.run_check(check_and_enable, "CUDA graphs")

    def _make_dummy_batch(self, size: int, seed: int) -> ForwardBatch:
        """Make a decode batch in which row i writes to block i. No request may hold blocks yet."""
        pool_sizes = map(self._graph.kv_cache.count_pool_blocks, self.kv_cache_specs)
        rows = list(range(min([size, *pool_sizes])))
        positions = [(row + 5 * seed) % BLOCK_SIZE for row in rows]
        slots = [row * BLOCK_SIZE + position for row, position in enumerate(positions)]
        cross_attn_blocks = list(range(count_blocks(self._graph.num_encoder_positions)))
        # Each row continues the state of the one before it, so a second run has the same results.
        layers = self._graph.recurrent_layers
        targets = [(row + seed) % len(layers[0].states) for row in rows] if layers else []
        state_slots = pairwise([NO_STATE, *targets])
        return ForwardBatch(
            dict.fromkeys(self.kv_cache_specs, KVCacheMetadata(slots, rows, rows)),
            input_ids=[(row + seed) % 8 for row in rows],
            positions=positions,
            request_start_per_token=rows,
            logits_indices=rows,
            state_runs=[StateRun(row, 1, *pair) for row, pair in enumerate(state_slots)],
            cross_kv_metadata=KVCacheMetadata([], [0] * len(rows), cross_attn_blocks),
        )

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch) -> Tensor | None:
        """Replay the recorded calls, and return the logits, or None for a batch with no tokens.

        The model's own `forward` ran only once, at load time. The next call overwrites the logits.
        """
        graph = self._graph
        if batch.encoder_stage:
            self._run_encoder_stage(batch.encoder_stage)
        if not (num_rows := len(batch.input_ids)):
            return None
        sizes = self._replays.keys() if is_decode_step(batch) else ()
        padded_size = min((size for size in sizes if size >= num_rows), default=None)
        graph.batch = self._packer.pack(batch, padded_size)
        for spec, (sources, targets) in graph.batch.blocks_to_copy.items():
            graph.kv_cache.copy_blocks(spec, sources, targets)
        logits = self._replays[padded_size]() if padded_size else graph.run()
        return logits[: len(batch.logits_indices)]

    def _run_encoder_stage(self, stage: EncoderStage) -> None:
        graph = self._graph
        assert self.encoder_spec
        if stage.stage_index == 0:
            features = torch.from_numpy(np.ascontiguousarray(stage.features))
            graph.encoder_features.value = features.to(graph.device, graph.dtype)
            slots = np.add.outer(np.array(stage.block_ids) * BLOCK_SIZE, range(BLOCK_SIZE)).ravel()
            slots = slots[: graph.num_encoder_positions]
            graph.cross_slot_mapping = torch.from_numpy(slots).to(graph.device)
        # On a GPU, each of the scheduler's stages is several of the model's.
        index, num_stages = stage.stage_index, self.encoder_spec.num_stages
        start, end = (len(graph.encoder_stages) * i // num_stages for i in (index, index + 1))
        for tape in graph.encoder_stages[start:end]:
            tape.play()

    @torch.inference_mode()
    def execute_model(
        self, batch: ForwardBatch, sampling_rows: Sequence[SamplingRow]
    ) -> list[SamplerOutput]:
        try:
            return self._forward_and_sample(batch, sampling_rows)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
        # Outside the handler, the traceback no longer keeps the step's tensors alive.
        graph = self._graph
        graph.tape.release()
        if batch.encoder_stage:
            for tape in graph.encoder_stages:
                tape.release()
        _empty_cache(graph.device)
        raise DeviceOutOfMemory

    def _forward_and_sample(
        self, batch: ForwardBatch, sampling_rows: Sequence[SamplingRow]
    ) -> list[SamplerOutput]:
        if (logits := self.forward(batch)) is None or not sampling_rows:
            return []
        scored_rows = [row for row in sampling_rows if row[1].scored_token_id is not None]
        if not scored_rows:
            return self._sample(logits, batch, sampling_rows)
        # Sampling copies all of its rows many times, so the many rows of a prompt stay out of it.
        other_rows = [row for row in sampling_rows if row[1].scored_token_id is None]
        scored = iter(score_tokens(logits, scored_rows))
        sampled = iter(self._sample(logits, batch, other_rows) if other_rows else ())
        return [next(sampled if m.scored_token_id is None else scored) for _, m in sampling_rows]

    def _sample(
        self, logits: Tensor, batch: ForwardBatch, sampling_rows: Sequence[SamplingRow]
    ) -> list[SamplerOutput]:
        alignments = {
            i: self._compute_alignment_scores(batch, batch.logits_indices[logits_row])
            for i, (logits_row, metadata) in enumerate(sampling_rows)
            if metadata.return_alignment
        }
        return sample_tokens(logits, sampling_rows, alignments)

    def _compute_alignment_scores(self, batch: ForwardBatch, row: int) -> Tensor:
        """Compute [alignment heads, tokens, encoder positions] for the sequence ending at `row`."""
        graph, scores = self._graph, []

        def find_row_slots(pool: Pool, length: int) -> Tensor:
            metadata = graph.batch.attention_metadata[pool]
            positions = torch.arange(length, device=graph.device)
            return find_slots(metadata, metadata.table_starts[row], positions)

        slots = find_row_slots(KVCacheSpec(), batch.positions[row] + 1)
        cross_slots = find_row_slots("cross", graph.num_encoder_positions)
        for spec, cross_cache in graph.layer_caches.items():
            for head in spec.alignment_heads:
                assert spec.query_cache
                query_cache = graph.layer_caches[spec.query_cache]
                queries = query_cache.keys[slots, head - spec.alignment_heads[0]].float()
                scores.append(queries @ cross_cache.keys[cross_slots, head].float().T * spec.scale)
        return torch.stack(scores)


def _load_graph(config: EngineConfig) -> TorchGraphBuilder:
    """Load the weights onto the device, and allocate the KV cache and the recurrent states."""
    if not torch.get_device_module(config.device).is_available():
        raise InputError(
            f"PyTorch {torch.__version__} finds no {config.device} device. Check that this build "
            "of PyTorch supports the GPU and its driver, or add --device cpu.",
            code="device_unavailable",
        )
    torch.set_num_threads(config.threads)
    try:
        graph = TorchGraphBuilder(config)
        _empty_cache(graph.device)  # what loading has freed may be needed for the KV cache
        num_cross_attn_blocks = config.max_encoder_outputs * count_blocks(
            graph.num_encoder_positions
        )
        graph.kv_cache.allocate(graph.dtype, graph.device, num_cross_attn_blocks)
        for layer in graph.recurrent_layers:
            layer.allocate(config.num_state_slots)
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        raise BerthError(
            f"The {config.device} device ran out of memory while the model was loading. Another "
            "program has taken some since the plan was made. Stop it, or lower --kv-tokens.",
            code="out_of_memory",
        ) from error
    return graph


def _require_triton() -> None:
    if not find_spec("triton"):
        raise ImportError("Triton is not installed.")


def _empty_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def _is_out_of_memory(error: RuntimeError) -> bool:
    """Recognize the error by its text too, as only CUDA and XPU raise a type of their own."""
    phrases = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(p in str(error) for p in phrases)
