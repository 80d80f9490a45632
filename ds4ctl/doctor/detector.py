"""The base class of findings that come from the server's log."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

from ds4ctl.api.events import GOOD_OUTCOMES, Event, RequestEvent
from ds4ctl.api.findings import ClosedFinding, Finding, SettingChange
from ds4ctl.doctor.checkpoints import LostCheckpoint
from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.counts import Charge, FindingCounts, Line, Period, StampStyle
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import Turn

_LEAST_REPORTED_TOKENS = 4096
_ALWAYS_REPORTED_TOKENS = 200_000
_MINOR_SECONDS = 10
# No machine prefills more in that time, so a wrong speed cannot hide a larger loss.
_MINOR_TOKENS = 20_000


class Evidence(Protocol):
    @property
    def lines(self) -> list[Line]: ...


class Detector(ABC):
    """One finding: its id, how it is detected, its threshold, its summary and its remedy.

    A subclass overrides the hooks that it needs, and records what it sees with `count`, `count_turn` and
    `charge`. Those counts expire with the analyzer's window, which a subclass's own fields do not.
    """

    id: ClassVar[str]
    is_breakage: ClassVar[bool] = False
    """Whether something is broken, and not merely slow. Among findings of equal cost, these come first."""
    closes_when_quiet: ClassVar[bool] = True
    """False for a state that lasts while nothing happens."""

    def __init__(self, context: Context) -> None:
        self.context = context

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        """Whether to report the finding even though it has cost few tokens. By default, a breakage always is.

        A threshold compares counts and never seconds, so that a fast machine hides nothing.
        """
        return self.is_breakage and counts.count > 0

    @abstractmethod
    def summary(self, counts: FindingCounts, period: Period) -> str:
        """What happened, as a sentence with no full stop. The tokens that it cost are appended."""

    @abstractmethod
    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        """The one thing to change on this server."""

    def change(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> SettingChange | None:
        """The remedy as data, if it is a setting. Each needs a test that applies it and sees the loss end."""
        return None

    def remedy_in_place(self, counts: FindingCounts, setup: ServerSetup) -> str | None:
        """If this setup already has the remedy, a sentence that says so."""
        return None

    def shows_cure(self, event: Event) -> bool:
        """Whether the finding could have happened in this event. Enough of these without it close it."""
        if not isinstance(event, RequestEvent) or event.outcome not in GOOD_OUTCOMES or event.is_verification:
            return False
        return self.is_breakage or event.cached_tokens > 0

    def close(self, time: float, reason: str) -> None:
        """Forget what has been counted, so that only later events can raise the finding again."""
        context = self.context
        period = context.counts.total(time)
        if period and self._is_reported(self.total_counts(period), period):
            context.closed[self.id] = ClosedFinding(self.id, time, reason)
        context.counts.forget(self.id)

    def evidence(self, counts: FindingCounts, period: Period, stamps: StampStyle) -> list[str]:
        return stamps.render([line for example in counts.examples for line in example.lines])

    def total_counts(self, period: Period) -> FindingCounts:
        """The counts to judge. `period` is a copy, so an override may add to them."""
        return period.findings[self.id]

    def on_event(self, event: Event) -> None:
        """Called for each event, after the context has taken it in."""

    def on_checkpoint_lost(self, lost: LostCheckpoint) -> None:
        """Called when the server or the governor removes a checkpoint."""

    def on_mistaken_rewrite(self, turn: Turn) -> None:
        """Called when a turn that was classified as a rewrite proves to be another conversation."""

    def before_blame(self, diagnosis: Diagnosis) -> None:
        """Called for each turn with a miss or a long prefill, to charge a part that has a known cause."""

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        """Whether this finding explains the rest of the turn's repeated prefill. See `BLAME_ORDER`."""
        return False

    def after_blame(self, diagnosis: Diagnosis) -> None:
        """Called once all of the turn's charges are known."""

    def counts_at(self, time: float) -> FindingCounts:
        return self.context.counts.at(time).findings[self.id]

    def count(self, time: float, form: str, evidence: list[Line], weight: int = 0) -> FindingCounts:
        """Record one occurrence. The occurrences of the greatest weight become the finding's evidence."""
        counts = self.counts_at(time)
        counts.count += 1
        counts.forms[form] += 1
        counts.largest = max(counts.largest, weight)
        counts.add_example(evidence, weight)
        return counts

    def count_turn(self, turn: Turn, form: str, weight: int, cause: Evidence | None = None) -> FindingCounts:
        """Record an occurrence in a turn. The lines of `cause` precede the turn's own in the evidence."""
        counts = self.count(turn.time, form, cause.lines + turn.lines if cause else turn.lines, weight)
        # A turn is a cause if it was repeated, or if it displaced this one.
        counts.blame((cause if isinstance(cause, Turn) else turn).client)
        return counts

    def charge(self, diagnosis: Diagnosis, tokens: int, form: str, cause: Evidence | None) -> None:
        """Record an occurrence that made the turn prefill these tokens again."""
        turn, speeds = diagnosis.classification.turn, self.context.speed
        speed = turn.speed if turn.speed and not speeds.is_outlier(turn.speed) else speeds.usual
        seconds = tokens / speed if speed and turn.cached_is_known else None
        charge = diagnosis.charges[self.id] = Charge(tokens, seconds, is_upper_bound=not turn.cached_is_known)
        diagnosis.unexplained_tokens -= tokens
        counts = self.count_turn(turn, form, tokens, cause)
        counts.add_charge(charge)
        counts.largest = max(counts.largest, turn.prompt)

    def _is_reported(self, counts: FindingCounts, period: Period) -> bool:
        # The bar rises with the traffic, because one odd turn in a long log is not a finding.
        costly = min(max(_LEAST_REPORTED_TOKENS, period.prefilled / 50), _ALWAYS_REPORTED_TOKENS)
        return counts.tokens >= costly or self.passes_threshold(counts, period)

    def finding(
        self, counts: FindingCounts, period: Period, setup: ServerSetup, stamps: StampStyle
    ) -> Finding | None:
        if not self._is_reported(counts, period):
            return None
        seconds = _seconds_lost(counts, self.context.speed.usual)
        is_cheap = seconds is not None and seconds < _MINOR_SECONDS and counts.tokens < _MINOR_TOKENS
        in_place = self.remedy_in_place(counts, setup)
        return Finding(
            id=self.id,
            summary=f"{self.summary(counts, period)}{_cost_in_tokens(counts, period)}.",
            evidence=tuple(self.evidence(counts, period, stamps)),
            seconds_lost=seconds,
            remedy=f"None is needed. {in_place}" if in_place else self.remedy(counts, period, setup),
            change=self.change(counts, period, setup) if setup.managed and not in_place else None,
            last_seen=None if counts.last_seen == stamps.undated else counts.last_seen,
            is_minor=is_cheap and not self.is_breakage,
        )


def is_disk_hit(event: Event) -> bool:
    return isinstance(event, RequestEvent) and event.source == "disk"


def fails_repeatedly(counts: FindingCounts, period: Period) -> bool:
    """The threshold of a failure that is harmless if it happens once in a long while."""
    return counts.count >= 3 or (counts.count > 0 and counts.count * 100 >= period.turns)


def _seconds_lost(counts: FindingCounts, usual_speed: float | None) -> float | None:
    if counts.untimed_tokens and not usual_speed:
        return None
    seconds = counts.seconds + (counts.untimed_tokens / usual_speed if usual_speed else 0)
    return round(seconds, 2) if seconds else None


def _cost_in_tokens(counts: FindingCounts, period: Period) -> str:
    if not counts.tokens:
        return ""
    if counts.upper_bounds:
        return f", so up to {counts.tokens:,} tokens were prefilled again"
    share = _share(counts.tokens, period.prefilled)
    return f", so {counts.tokens:,} tokens were prefilled again ({share} of all prefill)"


def _share(part: int, whole: int) -> str:
    """A percentage that is never rounded to all or nothing."""
    if part >= whole:
        return "100%"
    share = part / whole
    if share > 0.99:
        return "over 99%"
    return "under 1%" if share < 0.01 else f"{share:.0%}"
