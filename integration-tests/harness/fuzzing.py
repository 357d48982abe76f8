"""Seeded and quick by default. `FUZZ=50` runs 50 times as many cases, and new ones."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_EFFORT = int(os.environ.get("FUZZ", 1))
_EDGES = [0, 1, -1, 2, 8, 0.5, 1e-320, 1e308, 2**31, 2**32, 2**63, 2**64, "", "\0", "\ud800", "("]
_scalars = st.none() | st.booleans() | st.sampled_from(_EDGES) | st.floats() | st.text(max_size=8)


def cases(count):
    return settings(
        max_examples=count * _EFFORT,
        derandomize=_EFFORT == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def json_values(*words):
    """Any value, often with these words as its keys and strings."""
    words = st.sampled_from(["", *words])
    return st.recursive(
        _scalars | words,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
        max_leaves=6,
    )


@st.composite
def damaged(draw, content, within=None):
    """With a few runs of bytes replaced, perhaps only `within` the first so many."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, within or len(content)))
        new = draw(st.binary(max_size=4) | st.sampled_from([b"9", b"-", b"\xff\xff\xff\x7f"]))
        length = draw(st.sampled_from([len(new), len(new), 0, 1, len(content)]))
        content = content[:start] + new + content[start + length :]
    return content


@st.composite
def altered(draw, value, values):
    """A JSON value with one part, at any depth, replaced by one of `values`."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(values)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(altered(value[key], values))
    return copy
