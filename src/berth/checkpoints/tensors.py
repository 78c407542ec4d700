"""The tensors that a checkpoint returns. `schemes` defines the terms of a quantized weight."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from berth.checkpoints.schemes import WIDENED, WeightScheme

Floats = NDArray[np.float32]
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class WeightTerms:
    """Some rows of a matrix, with an array for each term that their scheme has.

    Attributes:
        codes: [rows, inputs], in the scheme's code type. Unsigned codes take one uint8 each.
        scales: [rows, groups], in the scheme's scale type, as `offsets` is.
        zero_points: [rows, groups] of int8.
        subgroup_scales: [rows, subgroups] of int8, as `subgroup_offsets` is.
    """

    codes: NDArray[Any]
    scales: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None
    zero_points: NDArray[np.int8] | None = None
    subgroup_scales: NDArray[np.int8] | None = None
    subgroup_offsets: NDArray[np.int8] | None = None


class Tensor(Protocol):
    """A tensor in a checkpoint. A matrix can be read a few rows at a time, to bound the memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        """Unpack rows into the terms of the scheme that `Checkpoint.weight_scheme` names."""

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        """Return the weights of rows, in any float type that holds them exactly."""


@dataclass(frozen=True)
class DenseTensor:
    """An unquantized tensor, in the floating-point type that the checkpoint stores."""

    data: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        return WeightTerms(self.data[rows])

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        return self.data[rows]


@dataclass(frozen=True)
class LazyTensor:
    """An unquantized tensor, of which `read` fetches only the rows that are asked for."""

    shape: tuple[int, ...]
    read: Callable[[slice], NDArray[Any]]

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        return WeightTerms(self.read(rows))

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        return self.read(rows)


@dataclass(frozen=True)
class QuantizedTensor:
    """A matrix whose stored values `scheme` describes exactly. `unpack` reads some of its rows."""

    shape: tuple[int, ...]
    scheme: WeightScheme
    unpack: Callable[[slice], WeightTerms]

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        return self.unpack(rows)

    def values(self, rows: slice = ALL_ROWS) -> Floats:
        terms, scheme, width = self.unpack(rows), self.scheme, self.shape[1]

        def spread(term: NDArray[Any] | None, run: int, absent: float) -> Floats | float:
            return absent if term is None else term.astype(np.float32).repeat(run, 1)[:, :width]

        group, subgroup = scheme.group_size, scheme.subgroup_size
        codes = np.array(scheme.levels, np.int8)[terms.codes] if scheme.levels else terms.codes
        weights: Floats = codes.astype(np.float32)
        weights -= spread(terms.zero_points, group, scheme.zero_point)
        with np.errstate(all="ignore"):  # The executors report weights that are not finite.
            weights *= spread(terms.scales, group, 1) * spread(terms.subgroup_scales, subgroup, 1)
            weights += spread(terms.offsets, group, 0) * spread(terms.subgroup_offsets, subgroup, 1)
        return weights


@dataclass(frozen=True)
class WidenedTensor:
    """A quantized matrix that no scheme describes. Its terms are its values, rounded to int8."""

    shape: tuple[int, ...]
    decode: Callable[[slice], Floats]

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        weights, width = self.decode(rows), self.shape[1]
        padded = np.pad(weights, ((0, 0), (0, -width % WIDENED.group_size)))
        groups = padded.reshape(len(weights), -1, WIDENED.group_size)
        # Rounding a scale to bfloat16 lowers it by at most 1 / 256, so no code exceeds 127.
        scales = (np.abs(groups).max(axis=2) / 127 + 1e-30).astype(ml_dtypes.bfloat16)
        with np.errstate(invalid="ignore"):  # NaN stays in the scale, where it is reported.
            codes = np.rint(groups / scales.astype(np.float32)[..., None]).astype(np.int8)
        return WeightTerms(codes.reshape(len(weights), -1)[:, :width], scales)

    def values(self, rows: slice = ALL_ROWS) -> Floats:
        return self.decode(rows)


@dataclass(frozen=True)
class SlicedTensor:
    """Some rows of a matrix. They keep their stored values, since no group spans two rows."""

    source: Tensor
    source_rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.source_rows), *self.source.shape[1:]

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        return self.source.terms(self._find_rows(rows))

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        return self.source.values(self._find_rows(rows))

    def _find_rows(self, rows: slice) -> slice:
        chosen = self.source_rows[rows]
        return slice(chosen.start, chosen.stop, chosen.step)


@dataclass(frozen=True)
class StackedTensor:
    """Matrices of one width, each below the last. A part is opened only when its rows are read.

    Parts may have different schemes, but the rows of one call to `terms` must share theirs.
    """

    part_sizes: tuple[int, ...]
    width: int
    open_part: Callable[[int], Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.part_sizes), self.width

    def terms(self, rows: slice = ALL_ROWS) -> WeightTerms:
        pieces = [vars(part.terms(own)).values() for part, own in self._find_parts(rows)]
        return WeightTerms(*map(_stack, zip(*pieces, strict=True)))

    def values(self, rows: slice = ALL_ROWS) -> NDArray[Any]:
        pieces = [part.values(own) for part, own in self._find_parts(rows)]
        if len({piece.dtype for piece in pieces}) > 1:  # NumPy cannot join bfloat16 to float16.
            pieces = [piece.astype(np.float32) for piece in pieces]
        stacked: NDArray[Any] = _stack(pieces)
        return stacked

    def _find_parts(self, rows: slice) -> Iterator[tuple[Tensor, slice]]:
        """Yield each part that has some of `rows`, with its own numbers for them."""
        start, stop, _ = rows.indices(self.shape[0])
        for index, end in enumerate(accumulate(self.part_sizes)):
            first = end - self.part_sizes[index]
            if first < stop and start < end:
                yield (
                    self.open_part(index),
                    slice(max(start, first) - first, min(stop, end) - first),
                )


def _stack(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 or arrays[0] is None else np.concatenate(arrays)
