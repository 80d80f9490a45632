"""What each finding has added up to, in constant memory, over all time or a sliding window."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count, islice
from time import localtime, strftime
from typing import NamedTuple

from ds4ctl.api.status import product_name

_MOST_EXAMPLES = 3
_MOST_CLIENTS = 16
_PERIODS_IN_A_WINDOW = 24
_SUMS = ("count", "charged_turns", "upper_bounds", "tokens", "shared_tokens", "untimed_tokens", "seconds")
_sightings = count(1)


class Line(NamedTuple):
    """A line of evidence: a log line rebuilt from the numbers that it held."""

    time: float
    text: str
    has_stamp: bool = True
    """False if the log gives this line no stamp, so that `time` is that of an earlier line."""


class Example(NamedTuple):
    weight: int
    lines: list[Line]


class Charge(NamedTuple):
    """The prefill that one turn repeated because of one finding."""

    tokens: int
    seconds: float | None
    """None if the prefill speed is unknown, or if `tokens` is only an upper bound."""
    is_upper_bound: bool
    shared_tokens: int = 0
    """Tokens that another finding is charged with, though curing this one would have spared them too."""

    def plus(self, other: "Charge") -> "Charge":
        seconds = None if self.seconds is None or other.seconds is None else self.seconds + other.seconds
        return Charge(
            self.tokens + other.tokens,
            seconds,
            self.is_upper_bound or other.is_upper_bound,
            self.shared_tokens + other.shared_tokens,
        )


@dataclass(slots=True)
class FindingCounts:
    count: int = 0
    forms: Counter[str] = field(default_factory=Counter)
    """How often the finding took each of its forms."""
    clients: Counter[str] = field(default_factory=Counter)
    """The occurrences that each client caused, by its product name, where the proxy tells."""
    charged_turns: int = 0
    upper_bounds: int = 0
    """How many of the charges are only upper bounds."""
    tokens: int = 0
    """The tokens that were prefilled again."""
    shared_tokens: int = 0
    untimed_tokens: int = 0
    """The part of `tokens` that was charged before any prefill speed was known."""
    seconds: float = 0
    largest: int = 0
    """The longest prompt or conversation involved, in tokens."""
    examples: list[Example] = field(default_factory=list)
    """In the order in which they happened."""
    last_seen: float | None = None
    last_sighting: int = 0
    """A number that rises with each example. It orders what happens within one second."""
    last_form: str = ""
    detail: str = ""
    """What the summary quotes from the last occurrence."""

    @property
    def occurrences(self) -> int:
        """`count` also includes the turns that were prefilled again as a result."""
        return self.count - self.charged_turns

    def add(self, form: str, evidence: list[Line], weight: int) -> "FindingCounts":
        self.count += 1
        self.forms[form] += 1
        self.last_form, self.largest = form, max(self.largest, weight)
        self.add_example(evidence, weight)
        return self

    def withdraw(self, evidence: list[Line]) -> None:
        self.count -= 1
        self.examples = [example for example in self.examples if example.lines != evidence]

    def merge(self, other: "FindingCounts") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.forms.update(other.forms)
        self.clients.update(other.clients)
        self.largest = max(self.largest, other.largest)
        self.last_seen = max(filter(None, (self.last_seen, other.last_seen)), default=None)
        self.last_form, self.detail = other.last_form or self.last_form, other.detail or self.detail
        for example in other.examples:
            self._keep(example)

    def blame(self, client: str | None) -> None:
        name = product_name(client or "")
        if name and (name in self.clients or len(self.clients) < _MOST_CLIENTS):
            self.clients[name] += 1

    def add_charge(self, charge: Charge, sign: int = 1) -> None:
        self.charged_turns += sign
        self.tokens += sign * charge.tokens
        self.shared_tokens += sign * charge.shared_tokens
        if charge.is_upper_bound:
            self.upper_bounds += sign
        elif charge.seconds is None:
            self.untimed_tokens += sign * charge.tokens
        else:
            self.seconds += sign * charge.seconds

    def add_example(self, lines: list[Line], weight: int = 0) -> None:
        self.last_seen = max((line.time for line in lines), default=self.last_seen)
        self.last_sighting = next(_sightings)
        self._keep(Example(weight, lines))

    def _keep(self, example: Example) -> None:
        """Only the heaviest examples are kept. Among equal weights, the earliest are kept."""
        examples = self.examples
        examples.append(example)
        if len(examples) > _MOST_EXAMPLES:
            del examples[min(reversed(range(len(examples))), key=lambda at: examples[at].weight)]

    def commonest(self, *forms: str) -> str | None:
        """The most frequent of these forms, or None if none of them occurred."""
        form = max(forms, key=lambda form: self.forms[form])
        return form if self.forms[form] else None


@dataclass(frozen=True)
class StampStyle:
    """How to print the times of evidence, so that they can be found in the log."""

    format: str = "%m%d %H:%M:%S "
    undated: float | None = None
    """The time given to lines before the log's first stamp. None if every line's time is known."""

    def render(self, lines: list[Line]) -> list[str]:
        """The lines in order of time, each once."""
        rendered = []
        for line in sorted(lines, key=lambda line: 0 if line.time == self.undated else line.time):
            is_dated = self.undated is None or (line.has_stamp and line.time != self.undated)
            stamp = strftime(self.format, localtime(line.time)) if is_dated else ""
            rendered.append(stamp + line.text)
        return list(dict.fromkeys(rendered))


@dataclass(slots=True)
class Period:
    """The server's activity in a span of time. Thresholds compare a finding's counts with it."""

    first: float
    last: float
    turns: int = 0
    prefilled: int = 0
    stores: int = 0
    findings: defaultdict[str, FindingCounts] = field(default_factory=lambda: defaultdict(FindingCounts))

    def merge(self, other: "Period") -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.turns += other.turns
        self.prefilled += other.prefilled
        self.stores += other.stores
        for finding_id, counts in other.findings.items():
            self.findings[finding_id].merge(counts)


class WindowedCounts:
    """A window is kept as a few periods, so that old counts can be dropped one period at a time."""

    def __init__(self, window: float | None) -> None:
        self._window = window
        self._periods: deque[Period] = deque(maxlen=_PERIODS_IN_A_WINDOW + 1)

    def at(self, time: float) -> Period:
        """The current period, extended to include this time."""
        periods, window = self._periods, self._window
        if not periods or (window and abs(time - periods[-1].first) >= window / _PERIODS_IN_A_WINDOW):
            periods.append(Period(time, time))
        period = periods[-1]
        if time > period.last:
            period.last = time
        elif time < period.first and not period.stores:
            # Lines before a log's first stamp get the file's date, which may be months too late.
            period.first = period.last = time
        return period

    def latest(self, finding_id: str) -> FindingCounts | None:
        """The finding's counts in the last period in which it occurred."""
        newest_first = (period.findings[finding_id] for period in reversed(self._periods))
        return next((counts for counts in newest_first if counts.count), None)

    def last_sighting(self, finding_id: str) -> int:
        """It looks only at the periods that the latest event can have added to."""
        recent = (period.findings.get(finding_id) for period in islice(reversed(self._periods), 2))
        return max((counts.last_sighting for counts in recent if counts), default=0)

    def forget(self, finding_id: str) -> None:
        for period in self._periods:
            period.findings.pop(finding_id, None)

    def total(self, now: float | None) -> Period | None:
        """The sum of the periods in the window that ends at `now`, or None if there are none."""
        total = None
        for period in self._periods:
            if not self._window or now is None or period.last > now - self._window:
                total = total or Period(period.first, period.last)
                total.merge(period)
        return total
