"""Parsing of server-sent events."""

import pytest

from berth.protocol.sse import DONE_EVENT, SSEParser, encode_event

STREAM = encode_event(b"1") + b": ping\n\nevent: x\r\ndata:2\r\ndata: 3\r\n\r\n" + DONE_EVENT


@pytest.mark.parametrize("chunk_size", [1, 2, 7, len(STREAM)])
def test_events_are_the_same_wherever_the_stream_is_cut(chunk_size):
    chunks = [STREAM[start : start + chunk_size] for start in range(0, len(STREAM), chunk_size)]
    parser = SSEParser()
    assert [data for chunk in chunks for data in parser.take_payloads(chunk)] == [b"1", b"2\n3"]
    assert parser.done


def test_an_incomplete_event_is_held_back():
    parser = SSEParser()
    assert parser.take_complete_events(b"data: 1\n\ndata: ") == b"data: 1\n\n"
    assert parser.take_complete_events(b"2\n") == b""
    assert (parser.take_complete_events(b"\n"), parser.pending) == (b"data: 2\n\n", b"")


def test_done_needs_no_final_blank_line():
    parser = SSEParser()
    assert (parser.take_payloads(b"data: 1\n\n"), parser.done) == ([b"1"], False)
    assert (parser.take_payloads(b"data: [DONE]\n"), parser.done) == ([], True)
