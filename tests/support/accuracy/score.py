"""Compares what the analysis says of a day's log with what the traffic knows."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.rules import RULES
from ds4ctl.doctor.turns import LEAST_LOSS, TINY_PROMPT
from ds4ctl.ds4.log.parser import LogParser
from tests.support.accuracy.server import START

_FINDING_IDS = {rule.id for rule in RULES}


def events_of(lines):
    builder = EventBuilder()
    return builder.fold(LogParser(START + 30 * 86400).parse(lines)) + builder.end_run()


def analyze_lines(lines):
    return analyze(events_of(lines))


def with_records(events, day):
    """The events as a node with the proxy on has them."""
    truths = iter(day.requests)
    return [replace(event, **next(truths).record) if event.kind == "request" else event for event in events]


def analyze(events):
    """The analyzer, and the requests with their causes."""
    analyzer = Analyzer()
    events = [analyzer.analyze(event) for event in events]
    return analyzer, [event for event in events if event.kind == "request"]


@dataclass
class Score:
    named: Counter = field(default_factory=Counter)
    """Requests that were given a finding as their cause, by that cause."""
    named_rightly: Counter = field(default_factory=Counter)
    costly: Counter = field(default_factory=Counter)
    """Requests that lost enough to be given a cause, by each of their true causes."""
    costly_named_rightly: Counter = field(default_factory=Counter)
    findings: int = 0
    right_findings: int = 0
    lost_seconds: float = 0
    explained_seconds: float = 0
    healthy_days: int = 0
    healthy_days_with_findings: int = 0
    requests: int = 0

    def add(self, day, events):
        analyzer, requests = analyze(events)
        self.requests += len(requests)
        for request, truth in zip(requests, day.requests, strict=True):
            lost = truth.lost_tokens / day.prefill_speed
            self.lost_seconds += lost
            if request.cause in _FINDING_IDS:
                self.named[request.cause] += 1
            if truth.lost_tokens >= 2 * LEAST_LOSS and request.prompt_tokens >= TINY_PROMPT:
                self.costly.update(truth.causes)
                self.costly_named_rightly.update(truth.causes if request.cause in truth.causes else ())
            if request.cause in truth.causes:
                self.named_rightly[request.cause] += 1
                self.explained_seconds += min(request.seconds_lost or 0, lost)
        causes = {cause for truth in day.requests for cause in truth.causes}
        found = [finding.id for finding in analyzer.findings()]
        if not day.habits:
            self.healthy_days += 1
            self.healthy_days_with_findings += bool(found)
        self.findings += len(found)
        self.right_findings += sum(each in causes for each in found)

    @property
    def right_causes(self):
        return self.named_rightly.total() / self.named.total()

    @property
    def explained(self):
        return self.explained_seconds / self.lost_seconds
