"""Splitting a window into segments and words."""

import numpy as np
import pytest

from berth.inference.speech.timestamps import align_tokens, split_segments, split_words

T0 = 100  # The id of the first timestamp. Each later id is two frames further on.


@pytest.mark.parametrize(
    ("token_ids", "frame_ranges", "num_consumed"),
    [
        pytest.param([1, 2], [(0, 3000)], 3000, id="no timestamps"),
        pytest.param([T0, 1, T0 + 5], [(0, 10)], 3000, id="one segment"),
        pytest.param([T0, 1, T0 + 5, T0 + 6, 2, T0 + 9], [(0, 10), (12, 18)], 3000, id="complete"),
        pytest.param([T0, 1, T0 + 5, T0 + 6, 2], [(0, 10)], 10, id="unfinished last segment"),
        pytest.param([T0, T0, 2], [(0, 0)], 3000, id="no progress"),
    ],
)
def test_a_window_is_split_between_adjacent_timestamps(token_ids, frame_ranges, num_consumed):
    segments, consumed = split_segments(token_ids, T0, 3000)
    assert [(each.start_frame, each.end_frame) for each in segments] == frame_ranges
    assert consumed == num_consumed


def test_tokens_start_where_their_attention_starts():
    scores = np.zeros((1, 4, 60), np.float32)
    for row, (start, end) in enumerate([(0, 20), (20, 40), (40, 60)]):
        scores[0, row, start:end] = 9
    assert align_tokens(scores, 2, 60) == [0, 20, 40]


def test_punctuation_joins_a_word_but_takes_none_of_its_time():
    pieces = [b" Hel", b"lo", b",", b" you"]
    assert split_words(range(4), pieces.__getitem__, "en") == [(" Hello,", 0, 2), (" you", 3, 4)]


def test_each_character_is_a_word_in_a_script_without_spaces():
    pieces = ["\u4f60".encode()[:2], "\u4f60".encode()[2:], "\u597d".encode(), "\u3002".encode()]
    words = split_words(range(4), pieces.__getitem__, "zh")
    assert words == [("\u4f60", 0, 2), ("\u597d\u3002", 2, 3)]
