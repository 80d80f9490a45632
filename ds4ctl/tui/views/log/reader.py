"""The newest lines of the server's logs, from one run into the next, in bounded memory."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ds4ctl.ds4.log.reader import Tail, last_lines
from ds4ctl.text import plain
from ds4ctl.units import MIB

MOST_LINES = 10_000
MOST_CHARACTERS = 4 * MIB
_EARLIER_RUN_LINES = 500
_PROGRESS = re.compile(r"prefill chunk \d+/|decoding chunk=|^ds4: prefill layer \d+/")
_TONES = (
    (re.compile(r"fail|error|fatal|illegal|out of memory"), "bad"),
    (re.compile(r"kv cache (?:evicted|skipped|discarded)|warning"), "warn"),
    (re.compile(r"kv cache hit|listening on"), "good"),
    (re.compile(r"kv cache stored"), "accent"),
)


class Divider(str):
    """A line that the dashboard puts between the server's lines."""


class Line(NamedTuple):
    number: int
    text: str
    is_divider: bool

    @property
    def is_progress(self) -> bool:
        return bool(_PROGRESS.search(self.text))

    @property
    def tone(self) -> str:
        if self.is_divider or self.is_progress:
            return "divider" if self.is_divider else "muted"
        return next((tone for pattern, tone in _TONES if pattern.search(self.text)), "plain")


class Scrollback:
    def __init__(self) -> None:
        self.lines: deque[Line] = deque()
        self._characters = 0

    def add(self, texts: Iterable[str]) -> list[Line]:
        first = self.lines[-1].number + 1 if self.lines else 0
        added = [
            Line(number, plain(text).expandtabs(), isinstance(text, Divider))
            for number, text in enumerate(texts, first)
        ]
        self.lines += added
        self._characters += sum(len(line.text) for line in added)
        while len(self.lines) > MOST_LINES or self._characters > MOST_CHARACTERS:
            self._characters -= len(self.lines.popleft().text)
        return added


class LogReader:
    def __init__(self, logs: Callable[[], list[Path]]) -> None:
        self._logs = logs
        self._tail: Tail | None = None
        self._seen: tuple[int, int, int] | None = None

    @property
    def path(self) -> Path | None:
        return self._tail.path if self._tail else None

    def has_new_lines(self) -> bool:
        """Takes one stat, which is cheap enough to ask many times a second. It does not notice a new run."""
        return bool(self._tail and (not self._tail.at_end or _version(self._tail.path) != self._seen))

    def read(self) -> list[str]:
        """Returns the new lines. Raises OSError for a log that cannot be read."""
        logs, tail = self._logs(), self._tail
        if tail is None:
            return self._begin(logs) if logs else []
        self._seen = _version(tail.path)
        later = [path for path in logs if path.name > tail.path.name]
        if self._seen and self._seen[1] - tail.position.offset > MOST_CHARACTERS:
            return [Divider("── lines skipped; the file has them all ──"), *tail.skip_to_end(MOST_LINES - 1)]
        lines = tail.read(final=bool(later))
        if later and tail.at_end:
            tail.close()
            self._tail = Tail(later[0])
            lines.append(_new_run(later[0]))
        return lines

    def _begin(self, logs: list[Path]) -> list[str]:
        # Tail takes an unreadable log for an empty one, and the operator should know the difference.
        logs[-1].open("rb").close()
        tail = Tail(logs[-1])
        lines = tail.skip_to_end(MOST_LINES)
        self._tail = tail
        if len(logs) > 1 and len(lines) < MOST_LINES:
            # The operator often opens the log to see how the previous run ended.
            return [*last_lines(logs[-2], _EARLIER_RUN_LINES), _new_run(logs[-1]), *lines]
        return lines

    def close(self) -> None:
        if self._tail:
            self._tail.close()


def _new_run(path: Path) -> Divider:
    return Divider(f"── the server starts again: {path.name} ──")


def _version(path: Path) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
