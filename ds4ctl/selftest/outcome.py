"""One row of the self-test's table."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeVar

from ds4ctl.errors import Failed

T = TypeVar("T")

_WAIT_SECONDS = 30
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Outcome:
    name: str
    result: Literal["ok", "failed", "n/a"]
    detail: str


class NotApplicable(Exception):
    """This machine has no use for the call."""


def try_call(name: str, call: Callable[[], str]) -> Outcome:
    try:
        return Outcome(name, "ok", call())
    except NotApplicable as error:
        return Outcome(name, "n/a", str(error))
    except Failed as error:
        return Outcome(name, "failed", error.message)
    except Exception as error:
        return Outcome(name, "failed", f"{type(error).__name__}: {error}")


def require(value: T | None, problem: str) -> T:
    if not value:
        raise Failed(problem)
    return value


def wait_for(condition: Callable[[], object], problem: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        require(time.monotonic() < deadline, problem)
        time.sleep(_POLL_SECONDS)
