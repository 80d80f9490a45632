"""A stretch of the ledger that slides with the cursor, so that memory does not grow with the ledger."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ds4ctl.cache.ledger.reader import LedgerReader
from ds4ctl.tui.feeds.feed import Json

MOST_ROWS = 2000
PAGE = 500
"""Events read at once. A search is given up between pages, and holds the interpreter for one at most."""
PAST_NEWEST = 2**62


@dataclass(frozen=True)
class Preset:
    name: str
    kinds: tuple[str, ...] = ()
    keeps: Callable[[Json], bool] = lambda _event: True


@dataclass(frozen=True)
class Page:
    rows: list[Json]
    """Nearest first."""
    last: Json | None
    """The farthest event that was looked at, or None if the ledger ends within this page."""


class Query:
    """A preset, and words that must all be in what `describe` makes of an event."""

    def __init__(self, preset: Preset, text: str, describe: Callable[[Json], str]) -> None:
        self._preset, self._words, self._describe = preset, _folded(text).split(), describe

    def matching(self, events: Iterable[Json]) -> list[Json]:
        return [event for event in events if self._matches(event)]

    def _matches(self, event: Json) -> bool:
        if (self._preset.kinds and event["kind"] not in self._preset.kinds) or not self._preset.keeps(event):
            return False
        text = _folded(self._describe(event)) if self._words else ""
        return all(word in text for word in self._words)

    def read(self, history: LedgerReader, past: int, older: bool) -> Page:
        events = [event.to_json() for event in history.page(self._preset.kinds, past, PAGE, older=older)]
        return Page(self.matching(events), events[-1] if len(events) == PAGE else None)


def _folded(text: str) -> str:
    # Without commas, 5370 finds 5,370.
    return text.casefold().replace(",", "")


@dataclass
class Window:
    """`rows` is every match with an id from `low` to `high`, newest first."""

    low: int
    high: int
    rows: list[Json] = field(default_factory=list)

    @property
    def has_oldest(self) -> bool:
        return self.low <= 1

    def add_older(self, rows: list[Json], low: int) -> None:
        self.rows, self.low = self.rows + rows, low
        if len(self.rows) > MOST_ROWS:
            self.rows = self.rows[-MOST_ROWS:]
            self.high = self.rows[0]["id"]
        elif self.rows:
            self.high = max(self.high, self.rows[0]["id"])

    def add_newer(self, rows: list[Json], high: int) -> None:
        """Takes them oldest first."""
        self.high = high
        if rows:
            self.rows, self.high = rows[::-1] + self.rows, max(high, rows[-1]["id"])
        if len(self.rows) > MOST_ROWS:
            self.rows = self.rows[:MOST_ROWS]
            self.low = self.rows[-1]["id"]
