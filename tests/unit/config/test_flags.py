import pytest

from berth.config.flags import Flags
from berth.errors import InputError


def test_negative_numbers_and_quoted_json_are_values():
    flags = Flags.parse("""--seed -1 --kwargs '{"a": "-b"}' --ctx_size=2K --range 1 -2 -v""")
    assert flags.words()[:6] == ["--seed", "-1", "--kwargs", '{"a": "-b"}', "--ctx_size", "2K"]
    assert flags.find("--range").values == ("1", "-2")


def test_lookup_takes_the_last_spelling_and_reads_vllm_suffixes():
    assert Flags.parse("-c 1 --ctx_size=2K").count("-c", "--ctx-size") == 2048
    assert Flags.parse("--ctx-size 1 -c 2k").count("-c", "--ctx-size") == 2000
    assert Flags().count("-c") is None


@pytest.mark.parametrize(
    "text", ["-b 1 \\\n  --mlock", "-b 1  # a comment\n--mlock", "-b\xa01 \u2014mlock"]
)
def test_flags_pasted_from_a_script_or_a_page_are_read(text):
    assert Flags.parse(text).words() == ["-b", "1", "--mlock"]


@pytest.mark.parametrize("text", ["--stop 'open", "value --flag", "--stop \u201ca b\u201d"])
def test_malformed_command_line_is_refused(text):
    with pytest.raises(InputError) as raised:
        Flags.parse(text)
    assert raised.value.code == "invalid_engine_flags"


@pytest.mark.parametrize("text", ["-c", "-c 1 2", "-c many", "-c 1.5", "-c 0", "-c 11"])
def test_invalid_count_is_refused(text):
    with pytest.raises(InputError, match="-c") as raised:
        Flags.parse(text).count("-c", maximum=10)
    assert raised.value.code == "invalid_engine_flags"
