"""`make soak` sets SOAK, and the tests that repeat something then do so many more times."""

import os

import pytest

SEED = os.environ.get("SEED", "1")


def times(quick, soak):
    return soak if os.environ.get("SOAK") else quick


def variants(first, *others):
    """A test's parameters, of which only the soak runs more than the first. A tuple is a whole row."""
    rows = (case if isinstance(case, tuple) else (case,) for case in others)
    return [first, *(pytest.param(*row, marks=pytest.mark.soak) for row in rows)]
