"""All that a model file may use. A forward pass is recorded once and replayed for every step, so
it sees only handles: it cannot read a value, or even the number of rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from berth.inference.step import CacheKind

# Handles, whose real types belong to the executor.
Tensor: TypeAlias = Any  # [rows, width]
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
LayerCache: TypeAlias = Any


class Operations(Protocol):
    def load_matrix(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Matrix:
        """The checkpoint's named linear modules, stacked. `outputs` gives each one's size."""

    def load_gated(
        self, gate: str, up: str, outputs: int, inputs: int, *, bias: bool = False
    ) -> Matrix:
        """A matrix for which `linear` gives silu(gate(x)) * up(x)."""

    def tied_name(self, names: tuple[str, str], outputs: int, inputs: int) -> str | None:
        """Which of two tied modules to load for both; None if the checkpoint has them unequal."""

    def load_vector(self, name: str, *shape: int) -> Vector: ...

    def constant(self, values: Sequence[float]) -> Vector: ...

    def new_cache(self, kind: CacheKind, heads: int, head_size: int) -> LayerCache: ...

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each of the step's tokens."""

    def angles(self, frequencies: Vector, scale: float) -> Tensor:
        """Scaled cosines and sines of the step's positions."""

    def linear(self, x: Tensor, matrix: Matrix, *, add: Tensor | None = None) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        """Normalises each run of columns as long as `weight`: the whole row, or each head."""

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]: ...

    def rotate(self, x: Tensor, angles: Tensor) -> Tensor:
        """Rotary embedding of each head, pairing its first half with its second."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache) -> Tensor:
        """Stores the keys and values, then attends causally to what the cache holds."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows that need logits."""


class Model(Protocol):
    def forward(self) -> Tensor:
        """Logits for the step's output rows."""


class EncoderOperations(Operations, Protocol):
    """For a model with an encoder, which is recorded first, in stages, on all of its positions."""

    def load_biased(
        self, outputs: Mapping[str, int], inputs: int, *, unbiased: str = "", gelu: bool = False
    ) -> Matrix:
        """Like `load_matrix`, with a bias for each module but `unbiased`."""

    def load_convolution(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Three wide, with a bias, and followed by GELU."""

    def load_table(self, name: str, rows: int, width: int) -> Tensor:
        """Position embeddings, which are not rounded."""

    def new_cross_cache(self, heads: int, head_size: int) -> LayerCache: ...

    def features(self, frames: int, channels: int) -> Tensor:
        """The encoder's input. It begins the first stage."""

    def next_stage(self) -> None:
        """Other requests may take a step here."""

    def end_encoder(self) -> None: ...

    def convolve(
        self, x: Tensor, matrix: Matrix, stride: int, *, add: Tensor | None = None
    ) -> Tensor:
        """`x` is the features or a convolution."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor: ...

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        """In the encoder: every position sees every other."""

    def store_cross(self, keys: Tensor, values: Tensor, cache: LayerCache) -> None: ...

    def embed_at_positions(self, table: Matrix, positions: Tensor) -> Tensor: ...

    def attend_cross(self, queries: Tensor, cache: LayerCache, watched: Sequence[int]) -> Tensor:
        """The scores of the `watched` heads can be asked for afterwards."""
