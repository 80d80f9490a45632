"""Reads the logs of all the server's runs in order, and goes on from a saved place."""

import math
import time
from collections.abc import Callable, Sequence
from copy import copy
from pathlib import Path

from msgspec import Struct

from ds4ctl.ds4.log.parser import LogParser, Quote
from ds4ctl.ds4.log.reader import Position, Tail
from ds4ctl.ds4.log.records import Record

# Lines read this soon after the logs were last read to their end are new. They get the current time,
# because their own stamps are whole seconds.
_FOLLOWING_SECONDS = 3
_SHORTEST_SLEEP_SECONDS = 2


class LogPlace(Struct):
    """The names of its fields are stored."""

    path: str
    position: Position
    quote: Quote | None = None


class LogFollower:
    def __init__(self, logs: Callable[[], Sequence[Path]], place: LogPlace | None) -> None:
        """`logs` lists the logs of all runs, oldest first."""
        self._logs = logs
        self.tail: Tail | None = None
        if place:
            saved = Path(place.path)
            # The log is looked up by name, because the home may have moved.
            path = next((path for path in logs() if path.name == saved.name), saved)
            self.tail = Tail(path, place.position)
        self._parser = LogParser(time.time(), place.quote if place else None)
        self._caught_up_at = -math.inf
        self._clock_lead = time.time() - time.monotonic()
        self.woke_at = -math.inf
        """When the machine was last found to have slept."""

    @property
    def path(self) -> Path | None:
        return self.tail.path if self.tail else None

    @property
    def at_end(self) -> bool:
        return self.tail is None or self.tail.at_end

    @property
    def place(self) -> LogPlace | None:
        return LogPlace(str(self.tail.path), self.tail.position, self._parser.quote) if self.tail else None

    def read(self, final: bool = False) -> list[Record]:
        """A bounded piece of the current log. With `final`, a last line that has no newline counts too."""
        if not self.tail:
            return []
        records = list(self._parser.parse(self.tail.read(final=final)))
        self._notice_sleep()
        if time.monotonic() - self._caught_up_at < _FOLLOWING_SECONDS:
            now = round(time.time(), 3)
            for record in records:
                record.time = now
        if not self.at_end:
            self._caught_up_at = -math.inf
        return records

    def peek(self) -> list[Record] | None:
        """The records that `read` would give next. None if more than those are unread."""
        if not self.tail:
            return []
        lines = self.tail.peek()
        if lines is None or self.next_log():
            return None
        return list(LogParser(time.time(), copy(self._parser.quote)).parse(lines))

    def _notice_sleep(self) -> None:
        """The monotonic clock stops while the machine sleeps, and the wall clock goes on."""
        now = time.time()
        lead = now - time.monotonic()
        if lead - self._clock_lead > _SHORTEST_SLEEP_SECONDS:
            self.woke_at = now
        self._clock_lead = lead

    def next_log(self) -> Path | None:
        """The log of the run after the current one."""
        return next((path for path in self._logs() if not self.path or path.name > self.path.name), None)

    def skip_to_end(self) -> None:
        if logs := self._logs():
            self.switch_to(logs[-1])
            self.read()
            while not self.at_end:
                self.read()

    def mark_caught_up(self) -> None:
        self._caught_up_at = time.monotonic()

    def switch_to(self, log: Path) -> None:
        self.close()
        self.tail, self._parser = Tail(log), LogParser(time.time())

    def close(self) -> None:
        if self.tail:
            self.tail.close()
