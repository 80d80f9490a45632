"""A stretch of the ledger that slides with the cursor, so that memory does not grow with the ledger."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ds4ctl.api.events import Event
from ds4ctl.ledger.reader import LedgerReader

MOST_ROWS = 2000
PAGE = 500
"""The number of events that are read at once. A search can be cancelled between two pages."""
PAST_NEWEST = 2**62

Row = TypeVar("Row", bound=Event)


def id_of(event: Event) -> int:
    """An event lacks an id only before it is in the ledger, and the dashboard never sees it then."""
    return event.id or 0


@dataclass(frozen=True)
class NamedList(Generic[Row]):
    """The events that have one of `kinds`, if any are given, as the rows that `row_of` makes and `keeps`."""

    name: str
    row_of: Callable[[Event], Row | None]
    kinds: tuple[str, ...] = ()
    keeps: Callable[[Row], bool] = lambda _row: True


@dataclass(frozen=True)
class Page(Generic[Row]):
    rows: list[Row]
    """The matches, in the order of reading."""
    last: Event | None
    """The last event that was read, or None if the ledger ends within this page."""


class Query(Generic[Row]):
    """A named list, and words that must all be in an event's `searched_text`."""

    def __init__(self, named: NamedList[Row], text: str, searched_text: Callable[[Row], str]) -> None:
        self._list, self._words, self._searched_text = named, _folded(text).split(), searched_text

    def matching(self, events: Iterable[Event]) -> list[Row]:
        kinds = self._list.kinds
        rows = (self._list.row_of(event) for event in events if not kinds or event.kind in kinds)
        return [row for row in rows if row and self.matches(row)]

    def matches(self, event: Row) -> bool:
        if not self._list.keeps(event):
            return False
        text = _folded(self._searched_text(event)) if self._words else ""
        return all(word in text for word in self._words)

    def read(self, ledger: LedgerReader, past: int, older: bool) -> Page[Row]:
        events = ledger.page(self._list.kinds, past, PAGE, older=older)
        return Page(self.matching(events), events[-1] if len(events) == PAGE else None)


def _folded(text: str) -> str:
    # Commas are dropped so that a search for 5370 finds 5,370.
    return text.casefold().replace(",", "")


@dataclass
class Window(Generic[Row]):
    """`rows` is every match with an id from `low` to `high`, newest first."""

    low: int
    high: int
    rows: list[Row] = field(default_factory=list)

    @property
    def has_oldest(self) -> bool:
        return self.low <= 1

    def count_newer(self, row: Row) -> int:
        """How many of the rows are newer than this one, which need not be among them."""
        return bisect_left(self.rows, -(row.id or PAST_NEWEST), key=lambda each: -id_of(each))

    def add_older(self, rows: list[Row], low: int) -> None:
        self.rows, self.low = self.rows + rows, low
        if len(self.rows) > MOST_ROWS:
            self.rows = self.rows[-MOST_ROWS:]
            self.high = id_of(self.rows[0])
        elif self.rows:
            self.high = max(self.high, id_of(self.rows[0]))

    def replace_from(self, low: int, rows: list[Row]) -> None:
        """`rows` is every match from the id `low` on, oldest first."""
        inside = [row for row in reversed(rows) if self.low <= id_of(row) <= self.high]
        self.rows = inside + [row for row in self.rows if id_of(row) < low]

    def add_newer(self, rows: list[Row], high: int) -> None:
        """`rows` is oldest first."""
        self.high = high
        if rows:
            self.rows, self.high = rows[::-1] + self.rows, max(high, id_of(rows[-1]))
        if len(self.rows) > MOST_ROWS:
            self.rows = self.rows[:MOST_ROWS]
            self.low = id_of(self.rows[-1])
