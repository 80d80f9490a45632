"""A timeline of requests for the simulator: one JSON object a line, as docs/simulator.md describes."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from ds4ctl.errors import BadInput

MOST_TOKENS = 10_000_000
LONGEST_REQUEST_LINE = 1024 * 1024
_HINT = (
    'Each line is like {"t":0,"conversation":"a","system":0,"prompt":900,"kept":0,"output":50}; '
    "see docs/simulator.md."
)
_COUNT = (
    Annotated[float, msgspec.Meta(ge=0, le=MOST_TOKENS, multiple_of=1)],
    f"a whole number of tokens up to {MOST_TOKENS:,}",
)
_COUNT_FIELDS = ("system", "prompt", "output", "kept", "shared")
_FIELDS: dict[str, tuple[Any, str]] = {
    "t": (Annotated[float, msgspec.Meta(gt=-1e12, lt=1e12)], "a number of seconds"),
    "conversation": (str | int | Annotated[float, msgspec.Meta(multiple_of=1)], "a string or a whole number"),
    **dict.fromkeys(_COUNT_FIELDS, _COUNT),
}
"""The type of each field, and the words for it in an error."""


class WorkloadRequest(NamedTuple):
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
    follows: int | None = None
    """In rebuilt history: the index of the turn that `kept` refers to, whatever its conversation."""
    loaded: int = 0
    """In rebuilt history: the length of the checkpoint that the server really loaded."""
    outran_governor: bool = False
    """In rebuilt history: whether the server had to evict for one of its saves, although a governor ran."""


def read_workload(lines: Iterable[str], name: str) -> list[WorkloadRequest]:
    turns = sorted(_turns(lines, name), key=lambda turn: turn.t)
    if not turns:
        raise BadInput(f"{name} holds no requests.", "docs/simulator.md describes the format.")
    return turns


def _turns(lines: Iterable[str], name: str) -> Iterator[WorkloadRequest]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _turn(json.loads(line.lstrip("\ufeff")))
            except (ValueError, RecursionError) as error:
                problem = (
                    "it is not JSON" if isinstance(error, (json.JSONDecodeError, RecursionError)) else error
                )
                raise BadInput(f"Request {number} of {name}: {problem}.", _HINT) from error


def _turn(fields: object) -> WorkloadRequest:
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    given = {"shared": 0} | {name: value for name, value in fields.items() if value is not None}
    if missing := [name for name in _FIELDS if name not in given]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    for name, (kind, expected) in _FIELDS.items():
        try:
            msgspec.convert(given[name], kind)
        except msgspec.ValidationError:
            raise ValueError(f"{name} is {given[name]!r:.40}, not {expected}") from None
    counts: dict[str, Any] = {name: int(given[name]) for name in _COUNT_FIELDS}
    label = given["conversation"]
    return WorkloadRequest(given["t"], label if isinstance(label, str) else str(int(label)), **counts)
