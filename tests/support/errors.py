"""Asserting on the stable code of an error."""

import contextlib

import pytest

from berth.errors import InputError


@contextlib.contextmanager
def raises_code(code, match=None):
    """Like `pytest.raises(InputError)`, but the error must also have this code."""
    with pytest.raises(InputError, match=match) as raised:
        yield raised
    assert raised.value.code == code
