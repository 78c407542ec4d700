"""Hypothesis strategies that the fuzz tests share."""

import copy
import json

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


def list_parts(value):
    """Return a JSON value and every value inside it."""
    children = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list)
    return (
        [value, *(part for child in children for part in list_parts(child))]
        if is_container
        else [value]
    )


def mutated_json(bodies, corpus):
    """Generate one of `bodies` with a few values dropped, replaced or added.

    Most new keys and values come from `corpus`, so that a body often passes the first checks.
    """
    parts = list_parts(corpus)
    fields = st.sampled_from(
        [item for part in parts if type(part) is dict for item in part.items()]
    )
    oddities = st.sampled_from([None, "", [], {}, [[]], [{}], [None], "\ud800", "\0", 1e308, True])
    values = oddities | st.sampled_from(parts) | json_values

    @st.composite
    def mutate(draw):
        body = json.loads(json.dumps(draw(st.sampled_from(bodies))))
        for _ in range(draw(st.integers(1, 3))):
            containers = [part for part in list_parts(body) if isinstance(part, dict | list)]
            target = draw(st.just(body) | st.sampled_from(containers))
            keys = list(target if isinstance(target, dict) else range(len(target)))
            action = draw(st.sampled_from(["replace", "replace", "drop", "add"])) if keys else "add"
            key, value = draw(fields) if action == "add" else (draw(st.sampled_from(keys)), None)
            value = copy.deepcopy(draw(values | st.just(value)))
            if action == "drop":
                del target[key]
            elif action == "add" and isinstance(target, list):
                target.append(value)
            else:
                target[key] = value
        return body

    return mutate()
