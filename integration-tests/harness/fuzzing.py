"""Hypothesis strategies, seeded and quick by default. `FUZZ=50` runs 50 times as many new cases."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

_MULTIPLIER = int(os.environ.get("FUZZ", 1))
_EDGE_CASES = [
    0,
    1,
    -1,
    2,
    8,
    0.5,
    1e-320,
    1e308,
    2**31,
    2**32,
    2**63,
    2**64,
    "",
    "\0",
    "\ud800",
    "(",
]
_scalars = (
    st.none() | st.booleans() | st.sampled_from(_EDGE_CASES) | st.floats() | st.text(max_size=8)
)


def cases(count):
    """Returns the Hypothesis settings for `count` examples, multiplied by `FUZZ`."""
    return settings(
        max_examples=count * _MULTIPLIER,
        derandomize=_MULTIPLIER == 1,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def json_values(*words):
    """Generates any JSON value, often with `words` as its keys and strings."""
    words = st.sampled_from(["", *words])
    return st.recursive(
        _scalars | words,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
        max_leaves=6,
    )


@st.composite
def damaged(draw, content, within=None):
    """Replaces a few byte ranges of `content`. `within` limits the offset at which they start."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, within or len(content)))
        replacement = draw(
            st.binary(max_size=4) | st.sampled_from([b"9", b"-", b"\xff\xff\xff\x7f"])
        )
        length = draw(st.sampled_from([len(replacement), len(replacement), 0, 1, len(content)]))
        content = content[:start] + replacement + content[start + length :]
    return content


@st.composite
def altered(draw, value, values):
    """Replaces one part of a JSON value, at any depth, with a draw from `values`."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 5:
        return draw(values)
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(altered(value[key], values))
    return copy
