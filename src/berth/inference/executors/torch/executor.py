"""Plays a model's tape for each step, or replays its graph."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from berth.checkpoints.config import ModelConfig
from berth.checkpoints.weight_reader import WeightReader
from berth.checkpoints.whisper import WhisperConfig
from berth.errors import BerthError, InputError
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    MAX_NUM_SEQS,
    DeviceOutOfMemory,
    EncoderSpec,
    ForwardBatch,
    KVCacheMetadata,
    SamplerOutput,
    SamplingMetadata,
    count_blocks,
)
from berth.inference.executors.torch import cuda_graphs, self_check
from berth.inference.executors.torch.batch import Packer, packed_size
from berth.inference.executors.torch.encoder import EncoderRecorder
from berth.inference.executors.torch.graph_builder import Recorder
from berth.inference.executors.torch.kv_cache import Caches
from berth.inference.executors.torch.sampler import sample_tokens
from berth.inference.executors.torch.tape import Handle
from berth.models import build_model
from berth.models.operations import Model
from berth.models.whisper import Whisper

# A GPU takes about as long over half an encoder as over one step of decoding.
_ACCELERATOR_STAGES = 2
_MOST_GROUP_ROWS = 8
_MOST_GROUP_QUERIES = 64


class TorchExecutor:
    def __init__(
        self,
        folder: Path,
        config: ModelConfig | WhisperConfig,
        *,
        device: str,
        precision: str,
        threads: int,
        context: int,
        cache_blocks: int,
        step_rows: int,
        windows: int = 1,
    ) -> None:
        torch.set_num_threads(threads)
        self._device, self._dtype = usable(device), getattr(torch, precision)
        self._cross_positions, self._sharing = 0, 1
        self._encoder: EncoderRecorder | None = None
        self.encoder_spec: EncoderSpec | None = None
        self._graphs: dict[int, cuda_graphs.Replay] = {}
        self._has_kernel = False
        try:
            self._load(WeightReader(folder), config, cache_blocks, windows, context)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise BerthError(
                f"The {device} device ran out of memory as the model loaded. Another program has "
                "taken some since the plan was made; stop it, or lower --kv-tokens."
            ) from error
        self.kv_cache_specs = self._caches.kinds
        self._group_rows = max(1, min(_MOST_GROUP_ROWS, _MOST_GROUP_QUERIES // self._sharing))
        cross = self._cross_positions
        size = packed_size(step_rows, MAX_NUM_SEQS, len(self.kv_cache_specs), context, cross)
        self._packer = Packer(self._device, size, self._group_rows, self._caches.spare_slot, cross)
        may_capture = device == "cuda" and not self._ops.waits_for_device
        if device in ("cuda", "xpu") and self.use_kernel() and may_capture:
            self.use_graphs(cuda_graphs.CudaCapture())

    def _load(
        self,
        weights: WeightReader,
        config: ModelConfig | WhisperConfig,
        blocks: int,
        windows: int,
        context: int,
    ) -> None:
        model: Model
        self._ops: Recorder
        if isinstance(config, WhisperConfig):
            self._cross_positions = positions = config.max_source_positions
            self._caches = Caches(blocks, windows * count_blocks(positions))
            parts = (weights, self._caches, self._dtype, self._device)
            self._ops = self._encoder = EncoderRecorder(*parts, positions)
            model = Whisper(config, self._encoder)
            stages = len(self._encoder.stages)
            stages = stages if self._device.type == "cpu" else _ACCELERATOR_STAGES
            self.encoder_spec = EncoderSpec(stages, positions, windows, context)
        else:
            self._sharing = config.num_attention_heads // config.kv_heads
            self._caches = Caches(blocks, 0)
            self._ops = Recorder(weights, self._caches, self._dtype, self._device)
            model = build_model(config, self._ops, context)
        self._logits: Handle = model.forward()
        self._free_scraps()  # of stacking the weights, which would leave no room for the cache
        self._caches.allocate(self._dtype, self._device)

    @property
    def description(self) -> str:
        paths = ["Triton attention" if self._has_kernel else "plain attention"]
        return ", ".join(
            [f"PyTorch on {self._device.type}", *paths, *["graphs"] * bool(self._graphs)]
        )

    def use_kernel(self) -> bool:
        """If Triton is here, and its attention agrees with the plain path."""

        def adopt() -> None:
            if not find_spec("triton"):
                raise ImportError("Triton is not installed")
            from berth.inference.executors.torch.triton_attention import attend_lone

            kernel = partial(attend_lone, self._group_rows)
            for shape, layer in {layer.shape: layer for layer in self._caches.layers}.items():
                self_check.check_attention(
                    kernel, shape, self._sharing, self._group_rows, layer.keys
                )
            self._ops.attend_lone = kernel

        self._has_kernel = self_check.passes(
            adopt, _warn, "Decoding runs without the Triton kernel"
        )
        return self._has_kernel

    @torch.inference_mode()
    def use_graphs(
        self, capture: cuda_graphs.Capture, sizes: Sequence[int] = cuda_graphs.SIZES
    ) -> bool:
        """If each replays a step other than the one that it was captured on."""

        def adopt() -> None:
            captured = {}
            for size in reversed(sizes):
                self._ops.batch = self._packer.pack(self._trial_step(size, 0), size)
                captured[size] = capture(self._play)
            for size, replay in captured.items():
                self._ops.batch = self._packer.pack(self._trial_step(size, 1), size)
                live = min(size, self._caches.blocks)
                expected = self._play()[:live]
                self_check.compare(replay()[:live], expected)
            self._graphs = captured

        return self_check.passes(adopt, _warn, "Decoding runs without CUDA graphs")

    def _trial_step(self, rows: int, variant: int) -> ForwardBatch:
        """What it writes is in blocks that no one holds yet."""
        own = list(range(min(rows, self._caches.blocks)))
        positions = [(row + 5 * variant) % BLOCK_SIZE for row in own]
        slots = [row * BLOCK_SIZE + position for row, position in enumerate(positions)]
        tables = dict.fromkeys(self.kv_cache_specs, KVCacheMetadata(slots, own, own))
        cross = KVCacheMetadata(
            [], [0] * len(own), list(range(count_blocks(self._cross_positions)))
        )
        return ForwardBatch(
            tables, [(row + variant) % 8 for row in own], positions, own, own, cross
        )

    @torch.inference_mode()
    def forward(self, step: ForwardBatch) -> Tensor | None:
        """Logits for the step's output rows, if it has rows. The next step may overwrite them."""
        if step.encoder_stage:
            assert self._encoder and self.encoder_spec
            tapes, count, number = (
                self._encoder.stages,
                self.encoder_spec.num_stages,
                step.encoder_stage.stage_index,
            )
            first, end = (len(tapes) * n // count for n in (number, number + 1))
            self._encoder.encode(step.encoder_stage, tapes[first:end])
        if not (rows := len(step.input_ids)):
            return None
        only_decodes = len(set(step.kv_metadata[self.kv_cache_specs[0]].table_starts)) == rows
        size = cuda_graphs.bucket(rows) if only_decodes else None
        replay = self._graphs.get(size or 0)
        self._ops.batch = self._packer.pack(step, size if replay else None)
        for kind, (sources, targets) in self._ops.batch.copies.items():
            self._caches.copy_blocks(kind, sources, targets)
        return (replay or self._play)()[: len(step.logits_indices)]

    def _play(self) -> Tensor:
        self._ops.tape.play()
        logits, self._logits.value = self._logits.value, None
        assert logits is not None
        return logits

    @torch.inference_mode()
    def execute_model(
        self, step: ForwardBatch, queries: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[SamplerOutput]:
        try:
            return self._answer(step, queries)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Out here the traceback is gone, and with it the last hold on the step's tensors.
        self._ops.tape.forget()
        for tape in self._encoder.stages if self._encoder and step.encoder_stage else ():
            tape.forget()
        self._free_scraps()
        raise DeviceOutOfMemory

    def _answer(
        self, step: ForwardBatch, queries: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[SamplerOutput]:
        if (logits := self.forward(step)) is None or not queries:
            return []
        alignments = {}
        for index, (output, query) in enumerate(queries):
            if query.return_alignment and self._encoder:
                row = step.logits_indices[output]
                alignments[index] = self._encoder.watched_scores(row, step.positions[row] + 1)
        return sample_tokens(logits, queries, alignments)

    def _free_scraps(self) -> None:
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()


def usable(device: str) -> torch.device:
    if not torch.get_device_module(device).is_available():
        raise InputError(
            f"PyTorch {torch.__version__} finds no {device} device. Check that its build suits "
            "this card and its driver, or add --device cpu."
        )
    return torch.device(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only CUDA's allocator and Intel's have a type for it."""
    words = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _warn(message: str) -> None:
    print(f"WARNING: {message}", file=sys.stderr)
