"""The C extension. csrc/kernels.h describes each operation and the memory layouts."""

from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Packed: TypeAlias = NDArray[Any]

STRIP: Final[int]
BLOCK_TOKENS: Final[int]
HEAD_ALIGN: Final[int]

def instruction_sets() -> list[str]:
    """Those that this CPU runs, fastest first."""

def set_threads(threads: int, /) -> None: ...
def pack(packed: _Packed, weights: _Floats, /) -> None: ...
def rank(
    instruction_set: str, normalisers: _Floats, top_ids: list[_Ints], rows: list[_Floats], /
) -> None:
    """For each row, writes its log-sum-exp and as many of its best ids as there is room for."""

def sample(
    instruction_set: str, tokens: _Ints, rows: list[_Floats], settings: NDArray[np.float64], /
) -> None:
    """`settings` holds temperature, top_k, top_p, min_p and a uniform draw for each row."""

class Program:
    """Each method but `run` records an operation. `count[0]` is its number of rows in a run."""

    def __init__(self, instruction_set: str, /) -> None: ...
    def run(self) -> None: ...
    def linear(
        self,
        count: _Ints,
        out: _Floats,
        x: _Floats,
        matrix: _Packed,
        bias: _Floats | None,
        residual: _Floats | None,
        activation: int,
        /,
    ) -> None:
        """`activation` is one of `packing.Activation`."""
    def normalise(
        self,
        count: _Ints,
        out: _Floats,
        x: _Floats,
        weight: _Floats,
        bias: _Floats | None,
        epsilon: float,
        /,
    ) -> None: ...
    def mix_experts(
        self,
        count: _Ints,
        out: _Floats,
        x: _Floats,
        scores: _Floats,
        residual: _Floats,
        gate_up: _Packed,
        down: _Packed,
        inner: int,
        active: int,
        among_chosen: bool,
        /,
    ) -> None: ...
    def rotate(
        self, count: _Ints, out: _Floats, x: _Floats, angles: _Floats, head_size: int, /
    ) -> None: ...
    def store(
        self,
        count: _Ints,
        cache: _Packed,
        head_size: int,
        keys: _Floats,
        values: _Floats,
        slots: _Ints,
        /,
    ) -> None: ...
    def attend(
        self,
        count: _Ints,
        out: _Floats,
        queries: _Floats,
        cache: _Packed,
        head_size: int,
        positions: _Ints,
        requests: _Ints,
        table_starts: _Ints,
        block_ids: _Ints,
        window: int,
        scale: float,
        /,
    ) -> None: ...
    def attend_all(
        self,
        count: _Ints,
        out: _Floats,
        queries: _Floats,
        keys: _Floats,
        values: _Floats,
        head_size: int,
        scale: float,
        /,
    ) -> None: ...
    def embed(self, count: _Ints, out: _Floats, tokens: _Ints, matrix: _Packed, /) -> None: ...
    def gather(self, count: _Ints, out: _Floats, indices: _Ints, x: _Floats, /) -> None: ...
    def add_rows(self, count: _Ints, out: _Floats, indices: _Ints, x: _Floats, /) -> None: ...
    def angles(
        self, count: _Ints, out: _Floats, positions: _Ints, frequencies: _Floats, scale: float, /
    ) -> None: ...
    def copy_blocks(
        self, count: _Ints, cache: _Packed, head_size: int, pairs: _Ints, /
    ) -> None: ...
