"""Streaming and stop strings, with tokens that split characters and stop strings anywhere."""

import codecs

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.inference.core.engine import EngineCore
from tests.support.engines import FakeExecutor, final_outputs, make_request, run_requests

VOCAB = [b"<end>", b"a", b"b", b"ab", b"ba a", b"\xc3", b"\xa9", b"a\xf0\x9f", b"\x99\x82b", b""]
STOP_IDS = frozenset([0])
ONE_HOT = np.eye(len(VOCAB))


def generate(compute_logits, **params):
    request = make_request([1], detokenize=lambda i, _: VOCAB[i], stop_token_ids=STOP_IDS, **params)
    return run_requests(EngineCore(FakeExecutor(compute_logits), 256), [request])[0]


def script(*token_ids):
    """Return a logits function that generates these tokens, and then the end token."""
    return lambda seen: ONE_HOT[[*token_ids, 0][min(len(seen) - 1, len(token_ids))]] * 20


def list_texts(outputs):
    return [completion.text for output in outputs for completion in output.outputs]


@settings(max_examples=400)
@given(
    seed=st.integers(0, 2**32),
    stop=st.lists(st.text("ab é🙂", min_size=1, max_size=5), max_size=3),
    num_beams=st.sampled_from([None, 1, 2, 4]),
    n=st.integers(1, 2),
    keeps_stop=st.booleans(),
)
def test_a_stream_adds_up_to_the_unstreamed_output(seed, stop, num_beams, n, keeps_stop):
    def compute_logits(token_ids):
        row = np.random.default_rng([seed, *token_ids]).standard_normal(len(VOCAB)) * 3
        return row - 3 * ONE_HOT[0]

    params = {"max_tokens": 20, "stop": tuple(stop), "top_logprobs": 1, "num_beams": num_beams}
    params |= {"n": min(n, num_beams or 2), "temperature": 0 if num_beams else 1}
    params["include_stop_str_in_output"] = keeps_stop
    unstreamed = final_outputs(generate(compute_logits, **params))
    outputs = generate(compute_logits, stream=True, **params)
    stream = [completion for output in outputs for completion in output.outputs]

    assert len(unstreamed) == params["n"]
    for whole in unstreamed:
        deltas = [delta for delta in stream if delta.choice_index == whole.choice_index]
        assert "".join(delta.text for delta in deltas) == whole.text
        assert [entry for delta in deltas for entry in delta.logprobs] == list(whole.logprobs)
        reasons = [delta.finish_reason for delta in deltas]
        assert reasons == [None] * (len(deltas) - 1) + [whole.finish_reason]

        data = b"".join(VOCAB[i] for i in whole.token_ids if keeps_stop or i not in STOP_IDS)
        text = codecs.getincrementaldecoder("utf-8")("replace").decode(data)
        if matches := [(text.index(each), each) for each in stop if each in text]:
            offset, match = min(matches)
            expected = text[:offset] + match * keeps_stop, "stop", match
        else:
            expected = (text, "stop", 0) if 0 in whole.token_ids else (text, "length", None)
        assert (whole.text, whole.finish_reason, whole.stop_reason) == expected
        assert deltas[-1].stop_reason == whole.stop_reason


def test_a_character_is_held_until_its_last_byte():
    outputs = generate(script(5, 6, 7, 8), max_tokens=9, stream=True)
    assert list_texts(outputs) == ["é", "a", "🙂b", ""]


def test_a_partial_character_at_max_tokens_is_dropped():
    assert list_texts(generate(script(7, 8), max_tokens=1)) == ["a"]


def test_text_is_held_only_while_it_could_become_a_stop_string():
    outputs = generate(script(2, 1, 1, 2, 2), max_tokens=9, stream=True, stop=("abb",))
    assert list_texts(outputs) == ["b", "a", ""]


def test_no_text_is_held_if_the_stop_string_is_kept():
    params = {"stream": True, "stop": ("abb",), "include_stop_str_in_output": True}
    assert list_texts(generate(script(1, 2, 4), max_tokens=9, **params)) == ["a", "b", "b"]


def test_nothing_stops_before_min_tokens():
    (output,) = final_outputs(generate(script(1, 1, 1), max_tokens=9, min_tokens=2, stop=("a",)))
    assert (output.text, len(output.token_ids)) == ("aa", 3)
    (output,) = final_outputs(generate(script(), max_tokens=9, min_tokens=4))
    assert list(output.token_ids).index(0) == 4


def test_beams_stream_their_common_prefix_before_they_finish():
    def compute_logits(token_ids):
        return np.random.default_rng(token_ids).standard_normal(len(VOCAB)) - 99 * ONE_HOT[0]

    *early, last = list_texts(generate(compute_logits, max_tokens=60, num_beams=3, stream=True))
    assert len("".join(early)) > len(last)
