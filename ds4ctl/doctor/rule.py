"""A row of the table of findings, and how a row and its counts become a `Finding`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from ds4ctl.api.events import GOOD_OUTCOMES, Event, RequestEvent
from ds4ctl.api.findings import Finding, SettingChange
from ds4ctl.doctor.client_advice import named
from ds4ctl.doctor.counts import FindingCounts, Period, StampStyle
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted

_LEAST_REPORTED_TOKENS = 4096
_ALWAYS_REPORTED_TOKENS = 200_000
_EXTRAPOLATED = " The log lacks the end of a prefill, so its time is extrapolated."
_MINOR_SECONDS = 10
# No machine prefills more in that time, so a wrong speed cannot hide a larger loss.
_MINOR_TOKENS = 20_000


class Case(NamedTuple):
    """One finding's counts, the traffic in which they arose, and the server to word a remedy for."""

    counts: FindingCounts
    period: Period
    setup: ServerSetup

    def say(self, text: "Text") -> str:
        if callable(text):
            return text(self)
        counts = self.counts
        if not isinstance(text, str):
            return self.say(text[counts.commonest(*filter(None, text)) or ""])
        return text.format(
            counts=counts,
            setup=self.setup,
            times=counted(counts.occurrences or counts.count, "time"),
            requests=counted(counts.count, "request"),
            client=named(counts.clients),
        )


Text = str | Callable[[Case], str] | Mapping[str, "Text"]
"""A template for `Case.say`, a function, or a text for each form. The form "" stands for all others."""


def happens(case: Case) -> bool:
    return case.counts.count > 0


def fails_repeatedly(case: Case) -> bool:
    """The threshold of a failure that is harmless if it happens once in a long while."""
    count = case.counts.count
    return count >= 3 or (count > 0 and count * 100 >= case.period.turns)


def is_answer(event: Event) -> bool:
    return isinstance(event, RequestEvent) and event.outcome in GOOD_OUTCOMES and not event.is_verification


def is_reuse(event: Event) -> bool:
    return isinstance(event, RequestEvent) and is_answer(event) and event.cached_tokens > 0


@dataclass(frozen=True, eq=False)
class Rule:
    id: str
    summary: Text
    """What happened, as a sentence with no full stop. The tokens that it cost are appended."""
    remedy: Text
    _: KW_ONLY
    threshold: Callable[[Case], bool] | None = None
    """Whether to report the finding though it has cost few tokens. A fast machine must hide nothing."""
    is_breakage: bool = False
    """Whether something is broken, and not merely slow. Among findings of equal cost, these come first."""
    chance: Callable[[Event], bool] | None = is_reuse
    """Whether it could have happened in this event. Enough chances close it. None if quiet proves nothing."""
    change: Callable[[Case], SettingChange | None] = lambda case: None
    """The remedy as data, if it is a setting. Each needs a test that applies it and sees the loss end."""
    in_place: Callable[[Case], str | None] = lambda case: None
    """If the setup already has the remedy, a sentence that says so."""
    evidence: Callable[[Case], list[str]] | None = None
    """What to show in place of the examples."""

    def is_reported(self, case: Case) -> bool:
        # The bar rises with the traffic, because one odd turn in a long log is not a finding.
        costly = min(max(_LEAST_REPORTED_TOKENS, case.period.prefilled / 50), _ALWAYS_REPORTED_TOKENS)
        return case.counts.tokens + case.counts.shared_tokens >= costly or bool(
            self.threshold and self.threshold(case)
        )

    def finding(self, case: Case, usual_speed: float | None, stamps: StampStyle) -> Finding:
        counts, in_place = case.counts, self.in_place(case)
        seconds = _seconds_lost(counts, usual_speed)
        is_cheap = (
            seconds is not None
            and seconds < _MINOR_SECONDS
            and counts.tokens + counts.shared_tokens < _MINOR_TOKENS
        )
        lines = [line for example in counts.examples for line in example.lines]
        caveat = _EXTRAPOLATED if seconds and counts.forms["extrapolated"] else ""
        return Finding(
            id=self.id,
            summary=f"{case.say(self.summary)}{_cost_in_tokens(counts, case.period)}.{caveat}",
            evidence=tuple(self.evidence(case) if self.evidence else stamps.render(lines)),
            seconds_lost=seconds,
            remedy=f"None is needed. {in_place}" if in_place else case.say(self.remedy),
            change=self.change(case) if case.setup.managed and not in_place else None,
            last_seen=None if counts.last_seen == stamps.undated else counts.last_seen,
            is_minor=is_cheap and not self.is_breakage,
        )


def breakage(
    finding_id: str, summary: Text, remedy: Text, threshold: Callable[[Case], bool] = happens
) -> Rule:
    """The row of a failure that any good answer speaks against."""
    return Rule(finding_id, summary, remedy, threshold=threshold, is_breakage=True, chance=is_answer)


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
