import contextlib
import shlex

from hypothesis import given
from hypothesis import strategies as st

from berth.config.flags import Flag, Flags
from berth.engines.base.flags import FlagTable, parse_help
from berth.engines.flags.merging import as_meant, merge
from berth.errors import InputError
from tests.fuzz.strategies import spliced_text

TABLE = FlagTable("llamacpp")
OPTIONS = [
    ("-c", "--ctx-size", "--ctx_size"),
    ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    ("--temp", "--temperature"),
    ("-kvo", "--kv-offload", "--no-kv-offload", "-nkvo"),
    ("--unheard-of", "--no-unheard-of"),
]
OPTION_OF = {spelling: option for option in OPTIONS for spelling in option}
PIECES = [
    *OPTION_OF,
    "-ot",
    "-l",
    "-fa",
    "--lora",
    "--no",
    "-1",
    "1k",
    *" =,.-\\\"'#\n\u2014\u201c",
]

values = st.text().filter(lambda text: not text.startswith("-"))
flags = st.builds(Flag, st.sampled_from([*OPTION_OF]), st.lists(values, max_size=2).map(tuple))
layers = st.lists(st.lists(flags, max_size=6).map(lambda items: Flags((*items,))), max_size=4)


@given(layers)
def test_the_last_of_each_option_remains_and_no_other(layers):
    last = {OPTION_OF[flag.name]: flag for layer in layers for flag in layer.items}
    assert sorted(map(str, merge(layers, TABLE).items)) == sorted(map(str, last.values()))


@given(layers, st.integers(0, 4))
def test_layers_may_be_merged_in_stages(layers, cut):
    assert merge([merge(layers[:cut], TABLE), *layers[cut:]], TABLE) == merge(layers, TABLE)


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["CPU", "CUDA0"]))))
def test_lists_are_merged_by_entry(tables):
    given = [Flags().plus("-ot", ",".join(map("=".join, t.items()))) for t in tables if t]
    entries = (merge(given, TABLE).text("-ot") or "").split(",")
    expected = {key: value for table in tables for key, value in table.items()}
    assert sorted(filter(None, entries)) == sorted(map("=".join, expected.items()))


@given(st.lists(st.builds(Flag, st.just("--alias"), st.tuples(spliced_text(PIECES) | values))))
def test_what_a_shell_quotes_is_split_as_a_shell_does(items):
    words = Flags((*items,)).words()
    assert Flags.split(shlex.join(words), "test") == words


@given(st.lists(spliced_text(PIECES), max_size=3))
def test_any_text_is_merged_or_refused(texts):
    with contextlib.suppress(InputError):
        merged = merge([Flags((*as_meant(Flags.parse(t).items, TABLE),)) for t in texts], TABLE)
        assert merge([merged], TABLE) == merged
        assert (merged.count("-c", "--ctx-size") or 1) >= 1


@given(st.lists(spliced_text([*PIECES, "  ", ", ", "has been removed"]), max_size=12))
def test_any_help_is_read(lines):
    text = "\n".join(f"--o{number}{line}" for number, line in enumerate(lines))
    table = FlagTable("llamacpp", parse_help(text, counts_values=True))
    assert all(table.identity(Flag(name)).startswith("-") for name in table.listed)
