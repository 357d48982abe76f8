"""Marks single parameters of a test as `slow`, so that `make test` still runs the others."""

import pytest


def slow(*values, id=None):
    """Returns one set of parameters, marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow, id=id)


def slow_except(values, *quick):
    """Returns the values of one parameter, with all but those in `quick` marked as slow."""
    assert set(quick) <= set(values), "a quick value is not among the test's parameters"
    return [value if value in quick else slow(value) for value in values]
