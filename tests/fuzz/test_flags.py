"""Properties of splitting, merging and reading an engine's flags."""

import shlex

from hypothesis import given
from hypothesis import strategies as st

from berth.config.flags import Flag, Flags
from berth.engines.base.flags import EngineOption, parse_help
from berth.engines.llamacpp.flags import LlamaCppFlagTable
from berth.errors import InputError
from tests.fuzz.strategies import spliced_text

TABLE = LlamaCppFlagTable()
OPTIONS = [
    ("-c", "--ctx-size", "--ctx_size"),
    ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    ("--temp", "--temperature"),
    ("-kvo", "--kv-offload", "--no-kv-offload", "-nkvo"),
    ("--unheard-of", "--no-unheard-of"),
]
OPTION_OF = {spelling: option for option in OPTIONS for spelling in option}
PIECES = [*OPTION_OF, "-ot", "-l", "-fa", "--lora", "--no", "-1", "1k"]
PIECES += " =,.-\\\"'#\n\u2014\u201c"

values = st.text().filter(lambda text: not text.startswith("-"))
flags = st.builds(Flag, st.sampled_from([*OPTION_OF]), st.lists(values, max_size=2).map(tuple))
sources = st.lists(st.lists(flags, max_size=6).map(lambda items: Flags((*items,))), max_size=4)


def normalize_and_merge(parsed):
    return TABLE.merge([Flags(tuple(TABLE.normalize(source.items))) for source in parsed])


@given(sources)
def test_only_the_last_flag_of_each_option_remains(sources):
    last = {OPTION_OF[flag.name]: flag for source in sources for flag in source.items}
    assert sorted(map(str, TABLE.merge(sources).items)) == sorted(map(str, last.values()))


@given(sources, st.integers(0, 4))
def test_merging_in_stages_gives_the_same_flags(sources, cut):
    assert TABLE.merge([TABLE.merge(sources[:cut]), *sources[cut:]]) == TABLE.merge(sources)


@given(st.lists(st.dictionaries(st.sampled_from("abcd"), st.sampled_from(["CPU", "CUDA0"]))))
def test_list_flags_merge_entry_by_entry(overrides):
    sources = [Flags().plus("-ot", ",".join(map("=".join, o.items()))) for o in overrides if o]
    entries = (TABLE.merge(sources).text("-ot") or "").split(",")
    expected = {key: value for override in overrides for key, value in override.items()}
    assert sorted(filter(None, entries)) == sorted(map("=".join, expected.items()))


@given(st.lists(st.builds(Flag, st.just("--alias"), st.tuples(spliced_text(PIECES) | values))))
def test_shell_quoted_words_split_back_into_the_same_words(items):
    words = Flags((*items,)).words()
    assert Flags.split(shlex.join(words), "test") == words


@given(sources)
def test_well_formed_text_is_always_accepted(sources):
    parsed = [Flags.parse(shlex.join(source.words())) for source in sources]
    assert normalize_and_merge(parsed) == TABLE.merge(sources)


@given(st.lists(spliced_text(PIECES), max_size=3))
def test_arbitrary_text_is_refused_cleanly_or_merges_stably(texts):
    """Each text follows a valid flag, which must survive whatever the rest turns out to be."""
    parsed = [Flags.parse("--top-k 7")]
    for text in texts:
        try:
            parsed.append(Flags.parse(f"--min-p {text}", "the origin"))
        except InputError as error:
            assert "the origin" in str(error)
    merged = normalize_and_merge(parsed)
    assert TABLE.merge([merged]) == merged and merged.count("--top-k") == 7


@given(spliced_text(PIECES) | st.integers(-5, 2**32).map(str))
def test_a_count_is_a_positive_integer_or_is_refused_by_name(text):
    is_plainly_valid = text.isascii() and text.isdigit() and len(text) < 10 and int(text) > 0
    try:
        count = Flags().plus("-c", text).count("-c")
    except InputError as error:
        assert "-c" in str(error) and not is_plainly_valid
    else:
        assert count == int(text) if is_plainly_valid else count >= 1


@st.composite
def help_entries(draw, index):
    """Generate one entry in llama-server's layout, and the option that it describes."""
    spellings = [f"--option-{index}"]
    if draw(st.booleans()):
        spellings.insert(0, f"-o{index}")
    if draw(st.booleans()):
        spellings.append(f"--no-option-{index}")
    placeholder, num_values = draw(st.sampled_from([("", 0), (" N", 1), (" START END", 2)]))
    is_removed = draw(st.booleans())
    description = draw(spliced_text(PIECES)).replace("\n", " ")
    description += " This has been removed" if is_removed else ""
    after_comma = draw(st.sampled_from([", ", ",    "]))
    before_description = draw(st.sampled_from(["  ", " " * 12, "\n" + " " * 40]))
    text = f"{after_comma.join(spellings)}{placeholder}{before_description}about {description}"
    removal_note = "it has been removed" if is_removed else None
    return text, EngineOption(tuple(spellings), removal_note, num_values)


@given(st.tuples(*map(help_entries, range(8))))
def test_every_option_in_a_help_text_is_read_exactly(entries):
    texts, options = zip(*entries, strict=True)
    assert parse_help("\n".join(texts), shows_values=True) == list(options)


@given(st.lists(spliced_text([*PIECES, "  ", ", ", "has been removed"]), min_size=8, max_size=12))
def test_malformed_help_lines_lose_no_option(tails):
    names = [f"--o{index}" for index in range(len(tails))]
    text = "\n".join(f"{name} {tail}" for name, tail in zip(names, tails, strict=True))
    found = [option.spellings[0] for option in parse_help(text, shows_values=True)]
    assert set(names) <= set(found)
