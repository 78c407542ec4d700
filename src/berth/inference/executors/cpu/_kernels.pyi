"""The C extension. csrc/kernels.h describes each operation, and csrc/weights.h the matrices."""

from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

_F32: TypeAlias = NDArray[np.float32]
_I32: TypeAlias = NDArray[np.int32]
_Packed: TypeAlias = NDArray[Any]
# The types of the codes and the scales, the group and subgroup sizes, the zero point, whether there
# are zero points and offsets, and the levels.
Scheme: TypeAlias = tuple[int, int, int, int, int, bool, bool, bytes]
# Float32 weights, or codes with their scheme and perhaps their column scales.
Matrix: TypeAlias = _Packed | tuple[_Packed, Scheme] | tuple[_Packed, Scheme, _F32]
# The matrix, the up projection of a gated layer, the padded biases, and the activation.
Layer: TypeAlias = tuple[Matrix, Matrix | None, _F32 | None, int]
# The fields of `Routing` in csrc/kernels.h.
Routing: TypeAlias = tuple[int, int, int, bool, bool, float, _F32, _F32]
# A row for each slot, the flattened runs, and request_start_per_token.
States: TypeAlias = tuple[_F32, _I32, _I32]

PANEL_WIDTH: Final[int]
BLOCK_SIZE: Final[int]
HEAD_ALIGN: Final[int]
STATE_ALIGN: Final[int]

def instruction_sets() -> list[str]:
    """List the instruction sets that this CPU supports and that pass their check, fastest first."""

def set_threads(threads: int, /) -> None: ...
def bind_thread(thread: int, cpu_mask: bytes, /) -> None:
    """Confine a worker, from 1 up, to the CPUs in a little-endian bit mask. Only Linux can."""

def profile_threads(enable: bool, /) -> tuple[int, int, float, float]:
    """Return the thread pool's totals since the last call, and turn their collection on or off.

    They are the parallel regions, the barriers within them, the seconds that the regions took, and
    the seconds that all threads together spent in their tasks.
    """

def pack(packed: Matrix, weights: _F32, /) -> None: ...
def pack_stored(
    packed: tuple[_Packed, Scheme], num_inputs: int, terms: list[NDArray[np.uint8] | None], /
) -> None:
    """Pack the bytes of each of `WeightTerms`' arrays, padded to whole panels and groups."""

def copy_logits(out: _F32, logits: list[_F32], offsets: _F32, bitmasks: list[bytes], /) -> None:
    """Write each row minus its offset, and minus infinity where its bitmask has a clear bit."""

def top_k(
    instruction_set: str, logsumexp: _F32 | None, top_ids: list[_I32], logits: list[_F32], /
) -> None:
    """Write each row's log-sum-exp, and as many of its best ids as its `top_ids` has room for."""

def sample(
    instruction_set: str, tokens: _I32, logits: list[_F32], settings: NDArray[np.float64], /
) -> None:
    """Sample a token from each row, given its temperature, top_k, top_p, min_p and uniform draw."""

class Program:
    """A list of kernel calls on fixed arrays. Each method but `run` appends one.

    `counter` has one element, the number of rows to compute. Every run reads it again, as it
    does all arrays of indices. `Program.NAME` is `record_NAME` in csrc/record_*.c. For the
    recurrent layers, `counter` holds the number of runs.
    """

    def __init__(self, instruction_set: str, /) -> None: ...
    def run(self) -> None: ...
    def linear(
        self,
        counter: _I32,
        out: _F32,
        x: _F32,
        weight: Matrix,
        bias: _F32 | None,
        residual: _F32 | None,
        activation: int,
        up: Matrix | None = None,
        /,
    ) -> None: ...
    def linear_per_head(
        self, counter: _I32, out: _F32, x: _F32, layer: Layer, num_heads: int, /
    ) -> None: ...
    def fused_moe(
        self,
        counter: _I32,
        out: _F32,
        x: _F32,
        router_logits: _F32,
        residual: _F32 | None,
        up: Layer,
        down: Layer,
        inner_size: int,
        routing: Routing,
        /,
    ) -> None: ...
    def norm(
        self,
        counter: _I32,
        out: _F32,
        x: _F32,
        weight: _F32,
        bias: _F32 | None,
        eps: float,
        residual: _F32 | None = None,
        /,
    ) -> None: ...
    def multiply(
        self,
        counter: _I32,
        out: _F32,
        x: _F32,
        gate: _F32,
        residual: _F32 | None,
        activation: int,
        /,
    ) -> None: ...
    def softcap(self, counter: _I32, x: _F32, cap: float, /) -> None: ...
    def copy_columns(self, counter: _I32, out: _F32, x: _F32, ranges: _I32, /) -> None: ...
    def causal_conv1d(
        self,
        counter: _I32,
        out: _F32,
        x: _F32,
        states: States,
        weight: _F32,
        bias: _F32,
        activation: int,
        /,
    ) -> None: ...
    def recurrence(
        self,
        counter: _I32,
        out: _F32,
        queries: _F32,
        keys: _F32,
        values: _F32,
        steps: _F32,
        betas: _F32 | None,
        states: States,
        key_size: int,
        decay_rates: _F32,
        step_biases: _F32,
        skip_weights: _F32 | None,
        step_limits: tuple[float, float],
        /,
    ) -> None: ...
    def rope_cos_sin(
        self,
        counter: _I32,
        out: _F32,
        positions: _I32,
        frequencies: _F32,
        scale: float,
        growth: float = 0,
        growth_length: int = 1,
        /,
    ) -> None: ...
    def apply_rope(
        self, counter: _I32, out: _F32, x: _F32, cos_sin: _F32, head_size: int, /
    ) -> None: ...
    def write_kv(
        self, counter: _I32, cache: _Packed, head_size: int, k: _F32, v: _F32, slots: _I32, /
    ) -> None: ...
    def paged_attention(
        self,
        counter: _I32,
        out: _F32,
        queries: _F32,
        cache: _Packed,
        head_size: int,
        positions: _I32,
        request_start_per_token: _I32,
        table_starts: _I32,
        block_tables: _I32,
        sliding_window: int,
        scale: float,
        sinks: _F32 | None = None,
        /,
    ) -> None: ...
    def encoder_attention(
        self, counter: _I32, out: _F32, q: _F32, k: _F32, v: _F32, head_size: int, scale: float, /
    ) -> None: ...
    def embed(self, counter: _I32, out: _F32, tokens: _I32, weight: Matrix, /) -> None: ...
    def gather(self, counter: _I32, out: _F32, indices: _I32, x: _F32, /) -> None: ...
    def gather_add(self, counter: _I32, out: _F32, indices: _I32, x: _F32, /) -> None: ...
    def copy_blocks(
        self, counter: _I32, cache: _Packed, head_size: int, pairs: _I32, /
    ) -> None: ...
