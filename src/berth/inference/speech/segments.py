"""A window's tokens, cut into segments at their timestamps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

FRAMES_A_TIMESTAMP = 2


class Piece(NamedTuple):
    start_frame: int  # within the window
    end_frame: int
    tokens: list[int]


class Cut(NamedTuple):
    pieces: list[Piece]
    frames_done: int  # the next window starts there, and hears an unfinished segment again


def cut_window(tokens: Sequence[int], zero: int, frames: int) -> Cut:
    """`zero` is the first timestamp's token, and `frames` how many of the window's are audio."""

    def frame_of(token: int) -> int:
        return max(0, token - zero) * FRAMES_A_TIMESTAMP

    timed = [token >= zero for token in tokens]
    ends = [index for index in range(1, len(tokens)) if timed[index - 1] and timed[index]]
    if not ends:
        last = next((frame_of(token) for token in reversed(tokens) if token >= zero), 0)
        return Cut([Piece(0, last or frames, list(tokens))], frames)
    nothing_follows = timed[-2:] == [False, True]
    bounds = [0, *ends, *[len(tokens)] * nothing_follows]
    pieces = [
        Piece(frame_of(tokens[start]), frame_of(tokens[end - 1]), list(tokens[start:end]))
        for start, end in pairwise(bounds)
    ]
    return Cut(pieces, frames if nothing_follows else pieces[-1].end_frame or frames)
