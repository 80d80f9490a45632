"""Excursions: the times during which the cache is over its budget.

Most end before any scan could see them: a server that stores first and evicts afterwards overshoots
for a moment. So the level is carried forward line by line from the log, and corrected from the files.
"""

from dataclasses import dataclass

from ds4ctl.api.cache import Excursion
from ds4ctl.api.events import Event, ExcursionEvent, ExcursionStartEvent

# An eviction pass that has not brought the level down in this time has stopped trying.
_LONGEST_PASS_SECONDS = 10


@dataclass(slots=True)
class _TrackedExcursion:
    start: float
    peak_bytes: int
    budget_bytes: int
    cause: str
    end: float | None = None
    announced: bool = False


@dataclass
class BudgetWatch:
    """The names of the fields are stored in the database."""

    budget: int | None = None
    level: int = 0
    """The bytes that the server counts against the budget."""
    measured: bool = False
    """Whether the level goes back to a scan. If not, it lacks the files from before the log began."""
    evicts_first: bool | None = None
    """Whether the server makes room before a store. None if that is not known yet."""
    spares_fresh_files: bool = False
    after_store: bool = False
    """Whether the log has shown nothing but evictions since the last store."""
    lowered: bool = False
    """Whether the budget was lowered since the last scan."""
    current: _TrackedExcursion | None = None
    count: int = 0
    directory: str | None = None

    @property
    def open_excursion(self) -> Excursion | None:
        current = self.current
        if not current or current.end is not None:
            return None
        return Excursion(current.start, None, current.peak_bytes, current.budget_bytes, current.cause)

    def configure(self, budget: int | None, eviction_rule: str | None, overdraft: int) -> None:
        """For a server whose settings and source are known."""
        self.set_budget(budget)
        self.evicts_first = None if eviction_rule is None else eviction_rule == "upstream"
        self.spares_fresh_files = eviction_rule == "guard" or overdraft > 0

    def configure_from_banner(self, time: float, budget: int | None, decays_hits: bool) -> None:
        """A banner without hit decay is from a server that stores first, and that may spare fresh files."""
        self.set_budget(budget)
        self.evicts_first = None if decays_hits else False
        self.spares_fresh_files = not decays_hits
        if budget and decays_hits:
            self.removed(time, max(self.level - budget, 0))

    def on_directory_logged(self, time: float, directory: str) -> None:
        """A log that is read late can span several cache directories, and each has a level of its own."""
        if self.directory not in (None, directory):
            self.measured = False
            self.removed(time, self.level)
        self.directory = directory

    def set_budget(self, budget: int | None) -> None:
        self.lowered = self.lowered or (budget or 0) < (self.budget or 0)
        self.budget = budget

    def stored(self, time: float, size: int, seconds: float) -> list[Event]:
        events = self.pass_ended()
        self.level += size
        self.after_store = True
        if self.budget and self.evicts_first and not self.spares_fresh_files:
            self.level = min(self.level, self.budget)
        self._rise(time - seconds, "overshoot")
        return events

    def evicted(self, time: float, size: int) -> None:
        """The server deleted a file, so its total was too large."""
        overshot = self.after_store and self.evicts_first is False
        if overshot and not self.measured and self.budget and self.level <= self.budget:
            unseen = self.budget + 1 - self.level
            self.level += unseen
            if self.current:
                self.current.peak_bytes += unseen
            self._rise(time, "overshoot")
        if not self.after_store and self.evicts_first is None:
            self.evicts_first = True
        self.removed(time, size)

    def removed(self, time: float, size: int) -> None:
        self.level = max(self.level - size, 0)
        self._fall(time)

    def pass_ended(self) -> list[Event]:
        """The log has moved on, so no more evictions belong to the last store."""
        self.after_store = False
        if not self.current:
            return []
        if self.current.end is None and self.current.cause == "overshoot":
            self.current.cause = "guard" if self.spares_fresh_files else "not-evicted"
        return self._report()

    def observe(self, time: float, counted_bytes: int) -> list[Event]:
        """Correct the level from the files. Call this only when the log has caught up with them."""
        self.level, self.measured = counted_bytes, True
        self._rise(time, "budget-lowered" if self.lowered else "files-added")
        self._fall(time)
        self.lowered = False
        current = self.current
        if current and current.end is None and current.cause == "overshoot":
            return self.pass_ended() if time - current.start > _LONGEST_PASS_SECONDS else []
        return self._report()

    def _rise(self, time: float, cause: str) -> None:
        if not self.budget or self.level <= self.budget:
            return
        if not self.current:
            self.current = _TrackedExcursion(round(time, 3), self.level, self.budget, cause)
            self.count += 1
        self.current.end = None
        self.current.peak_bytes = max(self.current.peak_bytes, self.level)

    def _fall(self, time: float) -> None:
        if self.current and self.current.end is None and (not self.budget or self.level <= self.budget):
            self.current.end = round(max(time, self.current.start), 3)

    def _report(self) -> list[Event]:
        current = self.current
        if not current or (current.end is None and current.announced):
            return []
        kind: type[ExcursionStartEvent | ExcursionEvent]
        if current.end is None:
            current.announced = True
            kind, time = ExcursionStartEvent, current.start
        else:
            self.current = None
            kind, time = ExcursionEvent, current.end
        return [
            kind(
                time=time,
                start=current.start,
                end=current.end,
                peak_bytes=current.peak_bytes,
                budget_bytes=current.budget_bytes,
                cause=current.cause,
            )
        ]
