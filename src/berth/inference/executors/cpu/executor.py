"""Runs a model on the C kernels: one call, without the GIL, for each step."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.config import ModelConfig
from berth.checkpoints.whisper import WhisperConfig
from berth.errors import InputError
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.encoder import EncoderRecorder
from berth.inference.executors.cpu.inputs import StepInputs
from berth.inference.executors.cpu.recorder import Recorder
from berth.inference.executors.cpu.selection import select
from berth.inference.executors.cpu.store import Store, open_store
from berth.inference.executors.weights import WeightReader
from berth.inference.models import build_model
from berth.inference.models.operations import Model
from berth.inference.models.whisper import Whisper
from berth.inference.step import BLOCK_TOKENS, Candidates, Encoding, Query, Step
from berth.settings.runtime import Precision

assert BLOCK_TOKENS == _kernels.BLOCK_TOKENS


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
        self.encoding: Encoding | None = None
        weights = WeightReader(folder)

        def record(store: Store) -> None:
            self._inputs = StepInputs(step_rows, context)
            self._program = _kernels.Program(self.instruction_set)
            parts = (self._program, self._inputs, weights, store, precision, cache_blocks)
            if isinstance(config, WhisperConfig):
                positions = config.max_source_positions
                self._encoder = EncoderRecorder(*parts, self.instruction_set, positions, windows)
                model: Model = Whisper(config, self._encoder)
                self.encoding = Encoding(len(self._encoder.stages), positions, windows, context)
            else:
                model = build_model(config, Recorder(*parts), context)
            self._logits: NDArray[np.float32] = model.forward().array

        record(open_store(folder, precision, record))
        self.cache_kinds = list(self._inputs.tables)

    def forward(self, step: Step) -> NDArray[np.float32]:
        """Logits for the step's output rows. The next step overwrites them."""
        if self._encoder:
            self._encoder.prepare(step)
        elif step.stage:
            raise ValueError("this model has no encoder")
        self._inputs.fill(step)
        self._program.run()
        return self._logits[: len(step.output_rows)]

    def run(self, step: Step, queries: Sequence[tuple[int, Query]]) -> list[Candidates]:
        logits = self.forward(step)
        rows = [logits[output] for output, _ in queries]
        answers = select(self.instruction_set, rows, [query for _, query in queries])
        for (output, query), answer in zip(queries, answers, strict=True):
            if query.alignment and self._encoder:
                answer.alignment = self._encoder.watched_scores(step, step.output_rows[output])
        return answers
