import pytest

from berth.errors import BerthError, InputError
from berth.ray.reporting import decode_error, encode_error


@pytest.mark.parametrize("error_type", [BerthError, InputError])
def test_an_error_is_recovered_from_a_traceback_with_its_type(error_type):
    encoded = encode_error(error_type("First line.\n  Second line."), "On node 10.0.0.1")
    error = decode_error(f"Traceback (most recent call last):\nRuntimeError: {encoded}\nmore")
    assert type(error) is error_type
    assert str(error) == "On node 10.0.0.1: First line.\n  Second line."


@pytest.mark.parametrize(("count", "kept"), [(3, [0, 1, 2]), (40, [0, *range(28, 40)])])
def test_an_unmarked_traceback_keeps_its_first_line_and_its_end(count, kept):
    error = decode_error("\n".join(map(str, range(count))))
    assert str(error).splitlines()[1:] == list(map(str, kept))
