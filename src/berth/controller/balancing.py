"""The choice of a replica for a request, as a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass

# A conversation moves, and has its prompt read again, only where its replica has this much more.
_OVERLOAD_RATIO = 1.5
_OVERLOAD_SEQUENCES = 4


@dataclass(frozen=True)
class Candidate:
    index: int
    sequences: int  # in flight, with each beam and each choice counted
    capacity: int  # its cache, in tokens
    last_chosen: int  # a higher number is more recent


def choose_replica(candidates: Sequence[Candidate], home: int | None, sequences: int) -> int:
    """Among replicas that have a free slot. `home` has the request's prefix."""
    lightest = min(
        candidates, key=lambda c: ((c.sequences + sequences) / c.capacity, c.last_chosen)
    )
    for candidate in candidates:
        if candidate.index == home:
            fair_sequences = lightest.sequences * candidate.capacity / lightest.capacity
            if candidate.sequences < _OVERLOAD_RATIO * fair_sequences + _OVERLOAD_SEQUENCES:
                return candidate.index
    return lightest.index
