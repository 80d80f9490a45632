"""A timeline of requests for the simulator: one JSON object a line, as docs/cache.md describes."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ds4ctl.errors import BadInput

MOST_TOKENS = 10_000_000
_COUNTS = ("system", "prompt", "output", "kept")


class Turn(NamedTuple):
    t: float
    conversation: str
    system: int
    """Tokens before the first user message, where a cold checkpoint is cut."""
    prompt: int
    output: int
    kept: int
    """How much of this conversation's last prompt and reply the prompt starts with."""
    shared: int = 0
    """This many leading tokens are the same in every conversation."""


def read_workload(lines: Iterable[str], name: str) -> list[Turn]:
    turns = sorted(_turns(lines, name), key=lambda turn: turn.t)
    if not turns:
        raise BadInput(f"{name} holds no requests.", "docs/cache.md describes the format.")
    return turns


def _turns(lines: Iterable[str], name: str) -> Iterator[Turn]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _turn(json.loads(line))
            except (ValueError, RecursionError) as error:
                problem = (
                    "it is not JSON" if isinstance(error, (json.JSONDecodeError, RecursionError)) else error
                )
                hint = 'Each line is like {"t":0,"conversation":"a","system":0,"prompt":900,"kept":0,"output":50}.'
                raise BadInput(f"Request {number} of {name}: {problem}.", hint) from error


def _turn(fields: object) -> Turn:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    if missing := [key for key in ("t", "conversation", *_COUNTS) if fields.get(key) is None]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    counts = {key: fields.get(key) or 0 for key in (*_COUNTS, "shared")}
    for key, count in counts.items():
        if type(count) not in (int, float) or not 0 <= count <= MOST_TOKENS or count != int(count):
            raise ValueError(f"{key} is {count!r}, not a whole number of tokens up to {MOST_TOKENS:,}")
    if type(fields["t"]) not in (int, float) or not abs(fields["t"]) < 1e12:
        raise ValueError(f"t is {fields['t']!r}, not a number of seconds")
    return Turn(
        fields["t"], str(fields["conversation"]), **{key: int(count) for key, count in counts.items()}
    )
