"""What each finding has added up to, in constant memory, over all time or a sliding window."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from statistics import median
from time import localtime, strftime

Line = tuple[float, str]
"""A time, and a log line rebuilt from the numbers that it held."""


class Unstamped(str):
    """The text of a line that has no stamp in the log, and so only borrows its time."""


_EXAMPLES = 3
_SLICES = 24
_SPEED_SAMPLES = 64
_ENOUGH_SAMPLES = 3
# Below this, fixed costs swamp the speed.
_LEAST_TIMED_TOKENS = 256
_ODD_SLOWDOWN = 4


@dataclass(slots=True)
class FindingCounts:
    count: int = 0
    tokens: int = 0
    """Prefilled for nothing."""
    unpriced_tokens: int = 0
    """Those of requests that never showed their speed."""
    seconds: float = 0
    kinds: Counter[str] = field(default_factory=Counter)
    """The forms that it took, which decide the remedy."""
    examples: list[tuple[int, list[Line]]] = field(default_factory=list)
    """With their weights, in the order in which they happened."""
    largest: int = 0
    _lightest: int = 0

    def add(self, other: "FindingCounts") -> None:
        self.count += other.count
        self.tokens += other.tokens
        self.unpriced_tokens += other.unpriced_tokens
        self.seconds += other.seconds
        self.largest = max(self.largest, other.largest)
        self.kinds.update(other.kinds)
        for example in other.examples:
            self.show(*example)

    def would_show(self, weight: int) -> bool:
        """The weightiest examples are kept, and of equals the first."""
        return weight > self._lightest or len(self.examples) < _EXAMPLES

    def show(self, weight: int, lines: list[Line]) -> None:
        examples = self.examples
        if self.would_show(weight):
            if len(examples) >= _EXAMPLES:
                del examples[min(reversed(range(len(examples))), key=lambda at: examples[at][0])]
            examples.append((weight, lines))
            self._lightest = min(weight for weight, _ in examples)

    def evidence(self, stamp: str, undated: float | None) -> list[str]:
        """`undated` is the time given to lines before a log's first stamp. None if all times are known."""
        lines = [line for _, example in self.examples for line in example]
        shown = []
        for at, text in sorted(lines, key=lambda line: 0 if line[0] == undated else line[0]):
            has_stamp = undated is None or not (at == undated or isinstance(text, Unstamped))
            shown.append(strftime(stamp * has_stamp, localtime(at)) + text)
        return list(dict.fromkeys(shown))


@dataclass(slots=True)
class Period:
    first: float
    last: float
    turns: int = 0
    prefilled: int = 0
    stores: int = 0
    written: Counter[str] = field(default_factory=Counter)
    """Bytes, by the store's reason."""
    tallies: defaultdict[str, FindingCounts] = field(default_factory=lambda: defaultdict(FindingCounts))

    def add(self, other: "Period") -> None:
        self.first, self.last = min(self.first, other.first), max(self.last, other.last)
        self.turns += other.turns
        self.prefilled += other.prefilled
        self.stores += other.stores
        self.written.update(other.written)
        for name, tally in other.tallies.items():
            self.tallies[name].add(tally)


class WindowedCounts:
    def __init__(self, window: float | None) -> None:
        self._window = window
        self._periods: deque[Period] = deque(maxlen=_SLICES + 1)

    def at(self, time: float) -> Period:
        periods = self._periods
        if not periods or (self._window and abs(time - periods[-1].first) >= self._window / _SLICES):
            periods.append(Period(time, time))
        period = periods[-1]
        if time > period.last:
            period.last = time
        elif time < period.first and not period.stores:
            # Lines before a log's first stamp are dated by the file, which may be months younger.
            period.first = period.last = time
        return period

    def refund(
        self, name: str, lines: list[Line], tokens: int, seconds: float | None, is_shown: bool
    ) -> None:
        """Take back the latest charge to a finding."""
        tallies = (period.tallies[name] for period in reversed(self._periods))
        if tally := next((tally for tally in tallies if tally.count), None):
            tally.count -= 1
            tally.tokens -= tokens
            tally.seconds -= seconds or 0
            tally.unpriced_tokens -= tokens * (is_shown and seconds is None)
            tally.kinds["unshown"] -= not is_shown
            tally.examples = [example for example in tally.examples if example[1] != lines]

    def close(self, name: str) -> None:
        """The finding's remedy has been applied, so only what happens from now on can raise it again."""
        for period in self._periods:
            period.tallies.pop(name, None)

    def total(self, now: float | None) -> Period | None:
        total = None
        for period in self._periods:
            if not self._window or now is None or period.last > now - self._window:
                total = total or Period(period.first, period.last)
                total.add(period)
        return total


class PrefillSpeed:
    """The node's own, in tokens a second."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SPEED_SAMPLES)

    def note(self, tokens: int, speed: float | None) -> None:
        if speed and tokens >= _LEAST_TIMED_TOKENS:
            self._samples.append(speed)

    @property
    def usual(self) -> float | None:
        return median(self._samples) if self._samples else None

    def is_odd(self, speed: float) -> bool:
        """A machine that slept through a prefill would otherwise charge the night to a finding."""
        return len(self._samples) >= _ENOUGH_SAMPLES and speed * _ODD_SLOWDOWN < median(self._samples)
