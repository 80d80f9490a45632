"""`make soak` sets SOAK, and the tests that repeat something then do so many more times."""

import os

SEED = os.environ.get("SEED", "1")


def times(quick, soak):
    return soak if os.environ.get("SOAK") else quick
