"""Errors that an operator is meant to read. Each kind of `Failed` is one of the public exit codes."""

from collections.abc import Sequence

from ds4ctl.text import without_passwords

_PREFIX = "Error: "


class Failed(Exception):
    """Says what went wrong (`message`) and what to do next (`hint`)."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        self.message, self.hint = without_passwords(message), without_passwords(hint)
        super().__init__(self.message)

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class BadInput(Failed):
    exit_code = 2


class NotRunning(Failed):
    exit_code = 3


class Refused(Failed):
    """A guard rail said no, and nothing was changed."""

    exit_code = 4


class BadValue(ValueError):
    """A value that cannot be used. The code that knows where the value came from raises the `BadInput`."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem = problem
        self.fix = fix


def from_exit_code(code: int, message: str, hint: str) -> Failed:
    by_code = {kind.exit_code: kind for kind in (BadInput, NotRunning, Refused)}
    return by_code.get(code, Failed)(message, hint)


def error_line(error: Failed) -> str:
    """How a command prints its error. click begins a usage error in the same way."""
    return f"{_PREFIX}{error}"


def is_error_line(line: str) -> bool:
    return line.startswith(_PREFIX)


def read_error(lines: Sequence[str]) -> tuple[str, str] | None:
    """The message and the hint of the error in what another ds4ctl process printed."""
    for at, line in enumerate(lines):
        if is_error_line(line):
            return line.removeprefix(_PREFIX), "\n".join(lines[at + 1 :])
    return None
