"""Errors that an operator is meant to read. Each class is one of the public exit codes."""


class Failed(Exception):
    """Says what went wrong (`message`) and what to do next (`hint`)."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class BadInput(Failed):
    exit_code = 2


class NotRunning(Failed):
    exit_code = 3


class Refused(Failed):
    """A guard rail said no, and nothing was changed."""

    exit_code = 4


def from_exit_code(code: int, message: str, hint: str) -> Failed:
    by_code = {kind.exit_code: kind for kind in (BadInput, NotRunning, Refused)}
    return by_code.get(code, Failed)(message, hint)
