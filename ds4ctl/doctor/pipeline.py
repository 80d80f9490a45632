"""The last stage of the pipeline from log lines to records, to events, to analyzed events and findings.

The daemon and `tui --log` follow a growing log: their `Indexer` runs the stages, and is given a
`LogAnalysis`. `report` runs the same stages over a finished log, with `analyze_log`.
"""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import dataclass

from ds4ctl.api.events import AlertEvent, Event, RequestEvent
from ds4ctl.api.findings import Finding
from ds4ctl.api.status import Totals
from ds4ctl.api.usage import UsageRow, work_in
from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.counts import StampStyle
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.phrases import device_name
from ds4ctl.ds4.log.records import Engine, NonServerLine
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.requests.tracker import RequestTracker

WINDOW_SECONDS = 86400
_EXPIRY_SECONDS = 60
_MOST_REPLAYED_EVENTS = 20_000
# The analyzer may still correct the lost seconds of this many requests.
_REVISABLE_REQUESTS = 256

log = logging.getLogger(__name__)


class LogAnalysis:
    """Only the indexer's thread uses it. Others get the findings from its snapshots."""

    def __init__(self, on_node: Callable[[ServerSetup, CacheTarget], ServerSetup] | None = None) -> None:
        """`on_node` adds a node's settings to what its log shows. A node's findings expire, and close."""
        self._on_node = on_node
        self._analyzer = Analyzer(WINDOW_SECONDS, closes=True) if on_node else Analyzer()
        self._findings: list[Finding] = []
        self._findings_are_for: object = None
        self.alerted: set[str] = set()
        """The subjects of the alerts that the ledger held at the start."""

    def analyze(self, event: Event) -> Event:
        self._findings_are_for = None
        try:
            return self._analyzer.analyze(event)
        except Exception:
            # An event without its diagnosis is better than a gap in the ledger.
            log.exception("cannot analyze a %s event", event.kind)
            return event

    def resume(self, history: LedgerReader) -> None:
        with suppress(sqlite3.Error, ValueError):
            for event in history.stream(time.time() - WINDOW_SECONDS, _MOST_REPLAYED_EVENTS):
                self.analyze(event)
                if isinstance(event, AlertEvent):
                    self.alerted.add(event.alert)
        self.take_revised()

    def take_revised(self) -> Sequence[Event]:
        revised = [*self._analyzer.revised]
        self._analyzer.revised.clear()
        return revised

    def findings(self, target: CacheTarget, requests: RequestTracker) -> list[Finding]:
        """Someone else's log may be an excerpt that will never grow. That is judged as if it ended here."""
        analyzer, now = self._analyzer, time.time()
        setup = self._on_node(analyzer.setup, target) if self._on_node else None
        facts = (setup, now // _EXPIRY_SECONDS) if setup else [copy(each) for each in requests.open]
        if facts != self._findings_are_for:
            if not setup and analyzer.is_excerpt:
                analyzer = deepcopy(analyzer)
                analyzer.analyze_all(EventBuilder(requests=deepcopy(requests)).end_log())
                analyzer.finish()
            self._findings, self._findings_are_for = analyzer.findings(now, setup), facts
        return self._findings


@dataclass(frozen=True)
class LogReport:
    totals: Totals
    usage: UsageRow
    findings: list[Finding]
    setup: ServerSetup
    device: str | None
    server_lines: int
    other_lines: int


def analyze_log(lines: Iterable[str], written_at: float) -> LogReport:
    """Read a finished log in constant memory. `written_at` dates the lines that have no stamp."""
    parser, event_builder, analyzer = LogParser(written_at), EventBuilder(may_have_gaps=True), Analyzer()
    device, server_lines, other_lines = None, 0, 0
    usage, requests = UsageRow(), deque[Event]()

    def analyze(events: Iterable[Event]) -> None:
        requests.extend(each for each in map(analyzer.analyze, events) if isinstance(each, RequestEvent))

    def sum_all_but(kept: int) -> UsageRow:
        oldest = (requests.popleft() for _ in range(len(requests) - kept))
        return UsageRow.total([usage, *(work for _, work in work_in(oldest))])

    for record in parser.parse(lines):
        analyze(event_builder.fold([record]))
        if len(requests) > 2 * _REVISABLE_REQUESTS:
            usage = sum_all_but(_REVISABLE_REQUESTS)
        if isinstance(record, NonServerLine):
            other_lines += 1
        else:
            server_lines += 1
        if isinstance(record, Engine):
            device = device_name(record.text) or device
    analyze(event_builder.end_log())
    analyzer.finish()
    findings = analyzer.findings(stamps=StampStyle(parser.stamp_format, undated=written_at))
    return LogReport(
        event_builder.totals, sum_all_but(0), findings, analyzer.setup, device, server_lines, other_lines
    )
