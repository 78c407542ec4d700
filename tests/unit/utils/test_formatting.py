import pytest

from berth.utils.text import format_table, sanitize_line, sanitize_text, shell_quote
from berth.utils.units import GIB, format_exact_size, format_ranges, format_size, parse_ranges


def test_control_characters_are_escaped():
    assert sanitize_line("é\x1b[2J\n\u202e") == r"é\x1b[2J\n\u202e"
    assert sanitize_text("a\n\tb\r") == "a\n\tb\\r"


def test_a_quoted_word_stays_on_one_line():
    assert [shell_quote(word) for word in ("a", "a b", "a\n'")] == ["a", "'a b'", r"$'a\x0a\x27'"]


def test_table_columns_are_aligned():
    assert format_table([["name", "1"], ["a", "200"]], [1]) == ["name    1", "a     200"]


def test_sizes_are_rounded_or_exact():
    assert (format_size(1.5 * GIB), format_size(GIB / 4)) == ("1.5 GiB", "256 MiB")
    assert (format_exact_size(3 * GIB // 2), format_exact_size(1000)) == ("1536 MiB", "1,000 bytes")


def test_ranges_are_written_and_read_as_linux_does():
    assert format_ranges([8, 0, 1, 2, 3]) == "0-3,8"
    assert parse_ranges("0-3,8\n") == [0, 1, 2, 3, 8]


@pytest.mark.parametrize("text", ["3-1", "0-99999999", "a"])
def test_a_bad_range_is_refused(text):
    with pytest.raises(ValueError):
        parse_ranges(text)
