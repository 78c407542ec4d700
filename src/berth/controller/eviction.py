"""Which loaded models must go, to make room for another."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Resident = TypeVar("Resident")
Placed = TypeVar("Placed")


def select_victims(
    residents: Sequence[Resident],
    candidates: Sequence[Resident],
    place_beside: Callable[[list[Resident]], Placed | None],
) -> tuple[list[Resident], Placed] | None:
    """`candidates` go in order, but for any that would free nothing useful, as on another card."""

    def attempt(victims: Sequence[Resident]) -> Placed | None:
        return place_beside([resident for resident in residents if resident not in victims])

    for count in range(len(candidates) + 1):
        if placed := attempt(victims := list(candidates[:count])):
            for spared in reversed(victims[:-1]):
                if better := attempt(fewer := [each for each in victims if each is not spared]):
                    victims, placed = fewer, better
            return victims, placed
    return None
