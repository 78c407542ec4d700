"""Words' times, from where the decoder's attention rests as it reads them."""

import codecs
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

_MEDIAN_WIDTH = 7
_UNSPACED_LANGUAGES = ("zh", "yue", "ja", "th", "lo", "my")


def token_starts(scores: NDArray[Any], text_tokens: int, positions: int) -> list[int]:
    """The encoder position at which each text token starts, and then that at which the last ends.

    `scores` is [heads, control tokens + text + end, encoder positions].
    """
    total = np.zeros((scores.shape[1], max(1, positions)), np.float32)
    for head in scores[:, :, : total.shape[1]]:
        weights = np.exp(head - head.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        weights = (weights - weights.mean(axis=0)) / (weights.std(axis=0) + 1e-30)
        padded = np.pad(weights, ((0, 0), (_MEDIAN_WIDTH // 2,) * 2), "reflect")
        total += np.sort(sliding_window_view(padded, _MEDIAN_WIDTH, axis=1))[
            ..., _MEDIAN_WIDTH // 2
        ]
    # A row attends to the token that it is about to write.
    return _warp(-total[-text_tokens - 2 : -1].astype(np.float64))


def _warp(costs: NDArray[np.float64]) -> list[int]:
    """The column at which each row is entered, on the cheapest path from corner to corner."""
    rows, columns = costs.shape
    totals = np.full((rows + 1, columns + 1), np.inf)
    totals[0, 0] = 0
    for row, cost in enumerate(costs):
        # Entering at k and going along to j costs entry[k] + sums[j] - sums[k - 1].
        entry, sums = np.minimum(totals[row, :-1], totals[row, 1:]), np.cumsum(cost)
        totals[row + 1, 1:] = sums + np.minimum.accumulate(entry - (sums - cost))
    starts, row, column = [0] * rows, rows, columns
    while row:
        starts[row - 1] = column - 1
        steps = ((row - 1, column - 1), (row - 1, column), (row, column - 1))
        row, column = min(steps, key=lambda step: totals[step])
    return starts


def split_words(
    tokens: Sequence[int], spell: Callable[[int], bytes], language: str
) -> list[tuple[str, int, int]]:
    """Each word, with its punctuation, and the range of its tokens less any that follows it."""
    words: list[tuple[str, int, int]] = []
    decoder, first = codecs.getincrementaldecoder("utf-8")("replace"), 0
    text = ""
    for index, token in enumerate(tokens):
        text += decoder.decode(spell(token), final=index == len(tokens) - 1)
        if decoder.getstate()[0]:  # a character goes on in the next token
            continue
        marks_only = all(unicodedata.category(letter).startswith("P") for letter in text)
        spaced = text[:1].isspace() or (language in _UNSPACED_LANGUAGES and not marks_only)
        if spaced or not words:
            words.append((text, first, index + 1))
        else:
            before, start, end = words[-1]
            words[-1] = before + text, start, end if marks_only else index + 1
        text, first = "", index + 1
    return [word for word in words if word[0].strip()]
