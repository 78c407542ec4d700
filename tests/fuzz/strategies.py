"""Hypothesis strategies that the fuzz tests share."""

from hypothesis import strategies as st

EDGE_NUMBERS = [0, 1, -1, 2, 255, 2**16, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1, 10**30]

numbers = st.sampled_from(EDGE_NUMBERS) | st.integers(-2, 9)
json_values = st.recursive(
    st.none() | st.booleans() | numbers | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=10,
)


def spliced_text(pieces, max_pieces=12):
    """Generate text that is made mostly of a format's own words."""
    piece = st.sampled_from(pieces)
    parts = st.one_of(piece, piece, piece, numbers.map(str), st.text(max_size=2))
    return st.lists(parts, max_size=max_pieces).map("".join)


@st.composite
def mutated_bytes(draw, data):
    """Generate `data` with a few spans overwritten, dropped or added."""
    words = st.sampled_from(
        [number.to_bytes(8, "little") for number in EDGE_NUMBERS[:-1] if number >= 0]
    )
    for _ in range(draw(st.integers(1, 3))):
        start, new = draw(st.integers(0, len(data))), draw(words | st.binary(max_size=4))
        data = data[:start] + new + data[start + draw(st.sampled_from([len(new), 0, 1])) :]
    return data
