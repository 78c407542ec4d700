"""Segment times from timestamp tokens, and word times from the decoder's cross-attention."""

import codecs
import unicodedata
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

FRAMES_PER_TIMESTAMP = 2  # Mel frames for each timestamp step, and for each encoder position.
_MEDIAN_FILTER_WIDTH = 7
_LANGUAGES_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")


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


def align_tokens(scores: NDArray[Any], num_text_tokens: int, num_positions: int) -> list[int]:
    """Return the encoder position where each text token starts, and then where the last one ends.

    `scores` has shape [heads, special tokens + text tokens + end token, encoder positions]. Only
    the first `num_positions` positions hold audio.
    """
    total = np.zeros((scores.shape[1], max(1, num_positions)), np.float32)
    radius = _MEDIAN_FILTER_WIDTH // 2
    for head in scores[:, :, : total.shape[1]]:
        # Take a softmax over positions, standardize over tokens, and median-filter over positions.
        weights = np.exp(head - head.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        weights = (weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-30)
        padded = np.pad(weights, ((0, 0), (radius, radius)), "reflect")
        total += np.sort(sliding_window_view(padded, _MEDIAN_FILTER_WIDTH, axis=1))[..., radius]
    # Each row attends to the audio of the token that follows it, so the rows are shifted by one.
    return _warp_time(-total[-num_text_tokens - 2 : -1].astype(np.float64))


def _warp_time(costs: NDArray[np.float64]) -> list[int]:
    """Run dynamic time warping, and return the column at which its path enters each row."""
    num_rows, num_columns = costs.shape
    totals = np.full((num_rows + 1, num_columns + 1), np.inf)
    totals[0, 0] = 0
    for row, cost in enumerate(costs):
        # Entering this row at column k and moving on to j costs entry[k] + sums[j] - sums[k - 1].
        entry, sums = np.minimum(totals[row, :-1], totals[row, 1:]), np.cumsum(cost)
        totals[row + 1, 1:] = sums + np.minimum.accumulate(entry - (sums - cost))
    starts, row, column = [0] * num_rows, num_rows, num_columns
    while row:
        starts[row - 1] = column - 1
        predecessors = ((row - 1, column - 1), (row - 1, column), (row, column - 1))
        row, column = min(predecessors, key=lambda cell: totals[cell])
    return starts


def split_words(
    token_ids: Sequence[int], token_to_bytes: Callable[[int], bytes], language: str
) -> list[tuple[str, int, int]]:
    """Return each word's text, and the start and end of its tokens.

    Trailing punctuation is part of a word's text but not of its tokens, so it takes no time.
    """
    words: list[tuple[str, int, int]] = []
    decoder, text, first = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
    for index, token_id in enumerate(token_ids):
        text += decoder.decode(token_to_bytes(token_id), final=index == len(token_ids) - 1)
        if decoder.getstate()[0]:  # A character continues in the next token.
            continue
        is_punctuation = all(unicodedata.category(char).startswith("P") for char in text)
        needs_no_space = language in _LANGUAGES_WITHOUT_SPACES and not is_punctuation
        if text[:1].isspace() or needs_no_space or not words:
            words.append((text, first, index + 1))
        else:
            word, start, end = words[-1]
            words[-1] = word + text, start, end if is_punctuation else index + 1
        text, first = "", index + 1
    return [word for word in words if word[0].strip()]
