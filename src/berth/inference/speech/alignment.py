"""Word timestamps, by dynamic time warping over the decoder's cross-attention."""

import codecs
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_MEDIAN_FILTER_WIDTH = 7
_LANGUAGES_WITHOUT_SPACES = ("zh", "yue", "ja", "th", "lo", "my")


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
    """Return the column at which the cheapest path from corner to corner enters each row."""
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
