"""What the CPU's operations share while they are recorded: programs, inputs and buffers."""

import os
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from berth.errors import InputError
from berth.inference.config import EngineConfig
from berth.inference.executors.cpu import _kernels
from berth.inference.executors.cpu.inputs import BatchInputs, KVCacheInputs
from berth.inference.executors.cpu.memory import allocate_lazily
from berth.inference.executors.loader import Floats, WeightLoader

Ints = NDArray[np.int32]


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


@dataclass(eq=False)
class Buffer:
    """The CPU's handle to an activation."""

    array: Floats  # [max_num_tokens, width]
    counter: Ints  # its one element holds the number of rows in the present batch
    base: "Buffer | None" = None  # what this is a view of, which must not be reused meanwhile

    @property
    def width(self) -> int:
        return int(self.array.shape[1])


def get_array(buffer: Buffer | None) -> Floats | None:
    return None if buffer is None else buffer.array


@dataclass
class Encoder:
    """A recorded encoder. Its buffers hold one input at a time, from stage to stage."""

    num_positions: int
    features: Floats  # the input, as [frames, channels]
    slot_mapping: Ints  # where the output goes in the cross-attention caches
    cross_kv: KVCacheInputs  # where each of the decoder's tokens reads those caches
    stages: list[_kernels.Program] = field(default_factory=list)


class Recorder:
    """The base of the classes that each implement a part of `berth.models.operations`."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self.instruction_set = config, choose_instruction_set()
        self._loader = WeightLoader(config.checkpoint, with_draft_head=config.draft_head)
        self._free_arrays: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)
        self.encoder: Encoder | None = None
        self.program = _kernels.Program(self.instruction_set)
        self.inputs = BatchInputs(config.max_num_batched_tokens, config.max_model_len)
        # Operations are recorded on this pair. An encoder has programs and inputs of its own.
        self._current_program, self._current_inputs = self.program, self.inputs

    @property
    def _is_recording_encoder(self) -> bool:
        return self._current_program is not self.program

    def _allocate(self, width: int, counter: Ints) -> Buffer:
        """Return a buffer for an operation's output, reusing a free array where there is one.

        Operations run in the order in which they are recorded, so an array is free for later ones
        as soon as the model drops its last handle to it.
        """
        shape = (self._current_inputs.max_num_tokens, width)
        free = self._free_arrays[shape]
        buffer = Buffer(free.pop() if free else allocate_lazily(shape, np.float32), counter)
        weakref.finalize(buffer, free.append, buffer.array)
        return buffer
