"""One immutable build per commit, backend and set of variables."""
