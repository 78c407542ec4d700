"""Runs a model on the C kernels: one call, without the GIL, for each step."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.config import ModelConfig
from berth.checkpoints.weight_reader import WeightReader
from berth.checkpoints.whisper import WhisperConfig
from berth.config.settings import Precision
from berth.errors import InputError
from berth.inference.executor_interface import (
    BLOCK_SIZE,
    EncoderSpec,
    ForwardBatch,
    SamplerOutput,
    SamplingMetadata,
)
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.encoder import EncoderRecorder
from berth.inference.executors.cpu.graph_builder import Recorder
from berth.inference.executors.cpu.inputs import StepInputs
from berth.inference.executors.cpu.sampler import sample_tokens
from berth.inference.executors.cpu.weight_cache import Store, open_store
from berth.models import build_model
from berth.models.operations import Model
from berth.models.whisper import Whisper

assert BLOCK_SIZE == _kernels.BLOCK_TOKENS


def choose_instruction_set() -> str:
    available = _kernels.instruction_sets()
    wanted = os.environ.get("BERTH_KERNELS", "").lower() or "auto"
    if wanted == "auto":
        return available[0]
    if wanted not in available:
        raise InputError(f"BERTH_KERNELS is {wanted!r}; this CPU runs {', '.join(available)}.")
    return wanted


class CpuExecutor:
    def __init__(
        self,
        folder: Path,
        config: ModelConfig | WhisperConfig,
        *,
        precision: Precision,
        threads: int,
        context: int,
        cache_blocks: int,
        step_rows: int,
        windows: int = 1,
    ) -> None:
        self.instruction_set = choose_instruction_set()
        self.description = f"{self.instruction_set} kernels"
        _kernels.set_threads(threads)
        self._encoder: EncoderRecorder | None = None
        self.encoder_spec: EncoderSpec | None = None
        weights = WeightReader(folder)

        def record(store: Store) -> None:
            self._inputs = StepInputs(step_rows, context)
            self._program = _kernels.Program(self.instruction_set)
            parts = (self._program, self._inputs, weights, store, precision, cache_blocks)
            if isinstance(config, WhisperConfig):
                positions = config.max_source_positions
                self._encoder = EncoderRecorder(*parts, self.instruction_set, positions, windows)
                model: Model = Whisper(config, self._encoder)
                self.encoder_spec = EncoderSpec(
                    len(self._encoder.stages), positions, windows, context
                )
            else:
                model = build_model(config, Recorder(*parts), context)
            self._logits: NDArray[np.float32] = model.forward().array

        record(open_store(folder, precision, record))
        self.kv_cache_specs = list(self._inputs.tables)

    def forward(self, step: ForwardBatch) -> NDArray[np.float32]:
        """Logits for the step's output rows. The next step overwrites them."""
        if self._encoder:
            self._encoder.prepare(step)
        elif step.encoder_stage:
            raise ValueError("this model has no encoder")
        self._inputs.fill(step)
        self._program.run()
        return self._logits[: len(step.logits_indices)]

    def execute_model(
        self, step: ForwardBatch, queries: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[SamplerOutput]:
        logits = self.forward(step)
        rows = [logits[output] for output, _ in queries]
        answers = sample_tokens(self.instruction_set, rows, [query for _, query in queries])
        for (output, query), answer in zip(queries, answers, strict=True):
            if query.return_alignment and self._encoder:
                answer.alignment = self._encoder.watched_scores(step, step.logits_indices[output])
        return answers
