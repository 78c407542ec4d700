"""Streams, over a vocabulary whose tokens cut characters and stop strings anywhere."""

import codecs

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.core.engine import EngineCore
from tests.support.engines import TableExecutor, final_outputs, make_request, run_requests

PIECES = [b"<end>", b"a", b"b", b"ab", b"ba a", b"\xc3", b"\xa9", b"a\xf0\x9f", b"\x99\x82b", b""]
END = frozenset([0])


def run(logits_for, **options):
    request = make_request(
        [1], spell=lambda token, first: PIECES[token], stop_tokens=END, **options
    )
    return run_requests(EngineCore(TableExecutor(logits_for), 256), [request])[0]


def scripted(*tokens):
    return lambda seen: np.eye(len(PIECES))[[*tokens, 0][min(len(seen) - 1, len(tokens))]] * 20


def texts(progress):
    return [update.text for item in progress for update in item.outputs]


@settings(max_examples=400)
@given(
    seed=st.integers(0, 2**32),
    stop=st.lists(st.text("ab é🙂", min_size=1, max_size=5), max_size=3),
    width=st.sampled_from([None, 1, 2, 4]),
    choices=st.integers(1, 2),
)
def test_a_stream_adds_up_to_the_whole_answer(seed, stop, width, choices):
    def logits_for(tokens):
        row = np.random.default_rng([seed, *tokens]).standard_normal(len(PIECES)) * 3
        return row - 3 * np.eye(len(PIECES))[0]

    options = {"max_tokens": 20, "stop": tuple(stop), "top_logprobs": 1, "num_beams": width}
    options |= {"choices": min(choices, width or 2), "temperature": 0 if width else 1}
    whole = final_outputs(run(logits_for, **options))
    stream = [update for item in run(logits_for, stream=True, **options) for update in item.outputs]

    assert len(whole) == options["choices"]
    for end in whole:
        updates = [update for update in stream if update.index == end.index]
        assert "".join(update.text for update in updates) == end.text
        assert [entry for update in updates for entry in update.logprobs] == list(end.logprobs)
        assert [u.finish_reason for u in updates] == [None] * (len(updates) - 1) + [
            end.finish_reason
        ]

        data = b"".join(PIECES[token] for token in end.tokens if token not in END)
        spelt = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
        cut = min((spelt.index(text) for text in stop if text in spelt), default=None)
        assert end.text == spelt[:cut]
        assert end.finish_reason == ("stop" if cut is not None or 0 in end.tokens else "length")


def test_characters_wait_for_their_last_byte():
    assert texts(run(scripted(5, 6, 7, 8), max_tokens=9, stream=True)) == ["é", "a", "🙂b", ""]


def test_half_a_character_at_the_limit_is_left_out():
    assert texts(run(scripted(7, 8), max_tokens=1)) == ["a"]


def test_text_is_held_only_while_it_could_be_a_stop_string():
    progress = run(scripted(2, 1, 1, 2, 2), max_tokens=9, stream=True, stop=("abb",))
    assert texts(progress) == ["b", "a", ""]


def test_nothing_stops_before_min_tokens():
    (end,) = final_outputs(run(scripted(1, 1, 1), max_tokens=9, min_tokens=2, stop=("a",)))
    assert (end.text, len(end.tokens)) == ("aa", 3)
    (end,) = final_outputs(run(scripted(), max_tokens=9, min_tokens=4))
    assert list(end.tokens).index(0) == 4


def test_beams_send_what_they_agree_on_before_they_finish():
    def logits_for(tokens):
        return np.random.default_rng(tokens).standard_normal(len(PIECES)) - 99 * np.eye(10)[0]

    progress = run(logits_for, max_tokens=60, num_beams=3, stream=True)
    assert len("".join(texts(progress[:-1]))) > len(texts(progress)[-1])
