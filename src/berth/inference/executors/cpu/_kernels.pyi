"""The C extension. csrc/kernels.h describes each operation and the memory layouts."""

from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
_Packed: TypeAlias = NDArray[Any]

PANEL_WIDTH: Final[int]
BLOCK_SIZE: Final[int]
HEAD_ALIGN: Final[int]
NO_ACTIVATION: Final[int]
SILU_AND_MUL: Final[int]
GELU: Final[int]
GELU_TANH_AND_MUL: Final[int]

def instruction_sets() -> list[str]:
    """List the instruction sets that this CPU supports and that pass their check, fastest first."""

def set_threads(threads: int, /) -> None: ...
def pack(packed: _Packed, weights: _Floats, /) -> None: ...
def top_k(
    instruction_set: str, log_sums: _Floats, top_ids: list[_Ints], rows: list[_Floats], /
) -> None:
    """Write each row's log-sum-exp, and as many of its best ids as its `top_ids` has room for."""

def sample(
    instruction_set: str, tokens: _Ints, rows: list[_Floats], settings: NDArray[np.float64], /
) -> None:
    """Sample a token from each row, given its temperature, top_k, top_p, min_p and uniform draw."""

class Program:
    """A list of kernel calls on fixed arrays. Each method but `run` appends one.

    `num_rows` has one element, which is read on every run, as are all arrays of indices.
    """

    def __init__(self, instruction_set: str, /) -> None: ...
    def run(self) -> None: ...
    def linear(
        self,
        num_rows: _Ints,
        out: _Floats,
        x: _Floats,
        weight: _Packed,
        bias: _Floats | None,
        residual: _Floats | None,
        activation: int,
        /,
    ) -> None: ...
    def norm(
        self,
        num_rows: _Ints,
        out: _Floats,
        x: _Floats,
        weight: _Floats,
        bias: _Floats | None,
        eps: float,
        /,
    ) -> None: ...
    def fused_moe(
        self,
        num_rows: _Ints,
        out: _Floats,
        x: _Floats,
        router_logits: _Floats,
        residual: _Floats,
        gate_up: _Packed,
        down: _Packed,
        inner_size: int,
        top_k: int,
        renormalize: bool,
        /,
    ) -> None: ...
    def rope_cos_sin(
        self, num_rows: _Ints, out: _Floats, positions: _Ints, frequencies: _Floats, scale: float, /
    ) -> None: ...
    def apply_rope(
        self, num_rows: _Ints, out: _Floats, x: _Floats, cos_sin: _Floats, head_size: int, /
    ) -> None: ...
    def write_kv(
        self,
        num_rows: _Ints,
        cache: _Packed,
        head_size: int,
        keys: _Floats,
        values: _Floats,
        slot_mapping: _Ints,
        /,
    ) -> None: ...
    def paged_attention(
        self,
        num_rows: _Ints,
        out: _Floats,
        queries: _Floats,
        cache: _Packed,
        head_size: int,
        positions: _Ints,
        request_starts: _Ints,
        table_starts: _Ints,
        block_tables: _Ints,
        sliding_window: int,
        scale: float,
        /,
    ) -> None: ...
    def encoder_attention(
        self,
        num_rows: _Ints,
        out: _Floats,
        queries: _Floats,
        keys: _Floats,
        values: _Floats,
        head_size: int,
        scale: float,
        /,
    ) -> None: ...
    def embed(self, num_rows: _Ints, out: _Floats, tokens: _Ints, weight: _Packed, /) -> None: ...
    def gather(self, num_rows: _Ints, out: _Floats, indices: _Ints, x: _Floats, /) -> None: ...
    def gather_add(self, num_rows: _Ints, out: _Floats, indices: _Ints, x: _Floats, /) -> None: ...
    def copy_blocks(
        self, num_rows: _Ints, cache: _Packed, head_size: int, pairs: _Ints, /
    ) -> None: ...
