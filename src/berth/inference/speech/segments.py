"""Splits a window's tokens into segments at their timestamps."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

FRAMES_PER_TIMESTAMP = 2  # Mel frames for each timestamp step, and for each encoder position.


class WindowSegment(NamedTuple):
    """The tokens of one segment, with its times as mel frames from the start of the window."""

    start_frame: int
    end_frame: int
    token_ids: list[int]


def split_segments(
    token_ids: Sequence[int], first_timestamp_id: int, num_frames: int
) -> tuple[list[WindowSegment], int]:
    """Return the complete segments of a window with `num_frames` of audio, and the frames consumed.

    The next window starts after the consumed frames, so it decodes an unfinished segment again.
    """

    def to_frame(token_id: int) -> int:
        return max(0, token_id - first_timestamp_id) * FRAMES_PER_TIMESTAMP

    is_timestamp = [token_id >= first_timestamp_id for token_id in token_ids]
    # One segment ends, and the next begins, between two adjacent timestamps.
    ends = [i for i in range(1, len(token_ids)) if is_timestamp[i - 1] and is_timestamp[i]]
    if not ends:
        last_frame = next((to_frame(i) for i in reversed(token_ids) if i >= first_timestamp_id), 0)
        return [WindowSegment(0, last_frame or num_frames, list(token_ids))], num_frames
    # A single timestamp at the end means that the rest of the window has no speech.
    if is_complete := is_timestamp[-2:] == [False, True]:
        ends.append(len(token_ids))
    groups = (list(token_ids[start:end]) for start, end in pairwise([0, *ends]))
    segments = [WindowSegment(to_frame(ids[0]), to_frame(ids[-1]), ids) for ids in groups]
    return segments, num_frames if is_complete else segments[-1].end_frame or num_frames
