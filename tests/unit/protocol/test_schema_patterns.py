"""The expressions for the JSON text of strings and integers match what they should, and no more."""

import json
import re

from hypothesis import given
from hypothesis import strategies as st

from berth.protocol.schema_patterns import write_integers, write_pattern
from tests.support.schema_strategies import PATTERNS

BOUNDS = st.none() | st.integers(-120, 120) | st.integers(-(2**64), 2**64)
# JavaScript and Python agree on whether each of these is a space, a digit or a line break.
ALPHABET = "".join(map(chr, range(32, 127))) + "\t\0à😀é"


def matches(pattern, text, **options):
    return bool(re.fullmatch(write_pattern(pattern), json.dumps(text, **options)[1:-1]))


@given(BOUNDS, BOUNDS, st.integers(-1200, 1200))
def test_a_range_of_integers_is_exact(low, high, other):
    if None not in (low, high):
        low, high = sorted((low, high))
    pattern = re.compile(write_integers(low, high))
    for base in (low or 0, high or 0):
        for value in (base - 1, base, base + 1, base + other, base * 10, base // 10, other):
            is_inside = (low is None or low <= value) and (high is None or value <= high)
            assert bool(pattern.fullmatch(str(value))) == is_inside


@given(st.lists(st.integers(127, 0xD7FF) | st.integers(0xE000, 0x10FFFF), min_size=3, max_size=3))
def test_an_escape_matches_a_range_only_if_its_character_does(code_points):
    low, high = sorted(map(chr, code_points[:2]))
    for char in map(chr, code_points):
        assert matches(f"^[{low}-{high}]$", char) == (low <= char <= high)


@given(st.sampled_from([*PATTERNS, "a|^b|c$", r"(^a|b)(c|\W$)", r"^[^\s\d]?$"]), st.data())
def test_a_pattern_matches_the_strings_in_which_python_finds_it(pattern, data):
    found = st.from_regex(re.compile(pattern, re.ASCII), alphabet=ALPHABET + "\n")
    text = data.draw(st.text(ALPHABET, max_size=4) | found).removesuffix("\n")
    is_found = bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))
    assert matches(pattern, text) == matches(pattern, text, ensure_ascii=False) == is_found
