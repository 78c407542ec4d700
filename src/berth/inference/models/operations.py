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

    def load_vector(self, name: str, size: int) -> Vector: ...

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
