"""All that a model file may use. A forward pass is recorded once and replayed for every step, so
it sees only handles: it cannot read a value, or even the number of rows."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from berth.inference.executor_interface import KVCacheSpec

# Handles, whose real types belong to the executor.
Tensor: TypeAlias = Any  # [rows, width]
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
LayerCache: TypeAlias = Any
Experts: TypeAlias = Any


class Operations(Protocol):
    def load_matrix(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, least_bits: int = 4
    ) -> Matrix:
        """The checkpoint's named linear modules, stacked. `outputs` gives each one's size.

        Where weights are rounded to integers, these keep `least_bits`.
        """

    def load_biased(
        self, outputs: Mapping[str, int], inputs: int, *, unbiased: str = "", gelu: bool = False
    ) -> Matrix:
        """Like `load_matrix`, with a bias for each module but `unbiased`."""

    def load_gated(
        self,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        gelu: bool = False,
    ) -> Matrix:
        """For which `linear` gives silu(gate(x)) * up(x), or the same with GELU's tanh form.

        `names` are the gate and the up modules, or one that stacks them.
        """

    def load_experts(self, names: Sequence[str], inner: int, width: int) -> Experts:
        """Each name is a gated MLP."""

    def load_table(self, name: str, rows: int, width: int) -> Tensor:
        """Position embeddings, which are not rounded."""

    def load_scale(self, name: str, size: int, offset: float, factor: float = 1) -> Vector:
        """(The stored vector + offset) * factor."""

    def tied_name(self, names: tuple[str, str], outputs: int, inputs: int) -> str | None:
        """Which of two tied modules to load for both; None if the checkpoint has them unequal."""

    def load_vector(self, name: str, *shape: int) -> Vector: ...

    def constant(self, values: Sequence[float]) -> Vector: ...

    def new_cache(self, kind: KVCacheSpec, heads: int, head_size: int) -> LayerCache: ...

    def embed(self, table: Matrix) -> Tensor:
        """The table's row for each of the step's tokens."""

    def angles(self, frequencies: Vector, scale: float) -> Tensor:
        """Scaled cosines and sines of the step's positions."""

    def linear(self, x: Tensor, matrix: Matrix, *, add: Tensor | None = None) -> Tensor: ...

    def mix_experts(
        self,
        x: Tensor,
        scores: Tensor,
        experts: Experts,
        active: int,
        among_chosen: bool,
        add: Tensor,
    ) -> Tensor:
        """Those with the best scores, weighted by a softmax over all or `among_chosen`."""

    def rms_norm(
        self, x: Tensor, weight: Vector, epsilon: float, *, add: Tensor | None = None
    ) -> Tensor:
        """Normalises each run of columns as long as `weight`: the whole row, or each head."""

    def layer_norm(self, x: Tensor, weight: Vector, bias: Vector, epsilon: float) -> Tensor: ...

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]: ...

    def rotate(self, x: Tensor, angles: Tensor, head_size: int) -> Tensor:
        """Rotary embedding of the start of each head, pairing the two halves of that."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, cache: LayerCache) -> Tensor:
        """Stores the keys and values, then attends causally to what the cache holds."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows that need logits."""


class Model(Protocol):
    def forward(self) -> Tensor:
        """Logits for the step's output rows."""


class EncoderOperations(Operations, Protocol):
    """For a model with an encoder, which is recorded first, in stages, on all of its positions."""

    def load_convolution(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Three wide, with a bias, and followed by GELU."""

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

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        """In the encoder: every position sees every other."""

    def store_cross(self, keys: Tensor, values: Tensor, cache: LayerCache) -> None: ...

    def embed_at_positions(self, table: Matrix, positions: Tensor) -> Tensor: ...

    def attend_cross(self, queries: Tensor, cache: LayerCache, watched: Sequence[int]) -> Tensor:
        """The scores of the `watched` heads can be asked for afterwards."""


class EmbedderOperations(Operations, Protocol):
    """For a model whose steps are whole texts."""

    def embed_texts(self, table: Matrix, positions: Tensor, types: Tensor) -> Tensor:
        """The sum of the three, where every token is of the first type."""

    def attend_within(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        """Each row sees all of its own text."""


class LayerNorm:
    def __init__(self, ops: Operations, name: str, size: int, epsilon: float = 1e-5) -> None:
        self.ops, self.epsilon = ops, epsilon
        self.weight, self.bias = (ops.load_vector(f"{name}.{p}", size) for p in ("weight", "bias"))

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight, self.bias, self.epsilon)
