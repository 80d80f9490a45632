"""The last stage of the pipeline from log lines to records, to events, to analyzed events and findings.

The daemon and `tui --log` follow a growing log: their `Indexer` runs the stages, and is given a
`LogAnalysis`. `report` runs the same stages over a finished log, with `analyze_log`.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

from ds4ctl.api.events import Event
from ds4ctl.api.findings import Finding
from ds4ctl.api.status import Totals
from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.counts import StampStyle
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.phrases import device_name
from ds4ctl.ds4.log.records import Engine, NonServerLine
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.requests.tracker import RequestTracker

_MOST_REPLAYED_EVENTS = 20_000

log = logging.getLogger(__name__)


class LogAnalysis:
    """The indexer's thread feeds it events, and any thread may ask for its findings."""

    def __init__(self, window: float | None = None) -> None:
        """With a window, in seconds, older events cease to count, and findings that are cured close."""
        self._window = window
        self._analyzer, self._lock = Analyzer(window, closes=bool(window)), threading.Lock()

    def analyze(self, event: Event) -> Event:
        try:
            with self._lock:
                return self._analyzer.analyze(event)
        except Exception:
            # An event without its diagnosis is better than a gap in the ledger.
            log.exception("cannot analyze a %s event", event.kind)
            return event

    def resume(self, history: LedgerReader) -> None:
        """Start again from the events that the ledger holds."""
        with self._lock:
            self._analyzer = Analyzer(self._window, closes=bool(self._window))
        with suppress(sqlite3.Error, ValueError):
            for event in self.replayed_events(history):
                self.analyze(event)
        self.take_revised()

    def take_revised(self) -> Sequence[tuple[Event, float]]:
        revised = [*self._analyzer.revised]
        self._analyzer.revised.clear()
        return revised

    def replayed_events(self, history: LedgerReader) -> Iterable[Event]:
        return history.stream(time.time() - self._window if self._window else 0, _MOST_REPLAYED_EVENTS)

    @property
    def setup(self) -> ServerSetup:
        return self._analyzer.setup

    def findings(self, setup: ServerSetup | None = None) -> list[Finding]:
        with self._lock:
            return self._analyzer.findings(time.time(), setup)

    def findings_if_ended(self, requests: RequestTracker) -> list[Finding]:
        """The findings for someone else's log, which may be an excerpt that will never grow.

        An excerpt is judged on a copy, as if it ended here. `requests` holds its open requests.
        """
        with self._lock:
            if not self._analyzer.is_excerpt:
                return self._analyzer.findings()
            analyzer = deepcopy(self._analyzer)
        _end_log(EventBuilder(requests=deepcopy(requests)), analyzer)
        return analyzer.findings()


@dataclass(frozen=True)
class LogReport:
    totals: Totals
    findings: list[Finding]
    setup: ServerSetup
    device: str | None
    server_lines: int
    other_lines: int


def analyze_log(lines: Iterable[str], written_at: float) -> LogReport:
    """Read a finished log in constant memory. `written_at` dates the lines that have no stamp."""
    parser, event_builder, analyzer = LogParser(written_at), EventBuilder(may_have_gaps=True), Analyzer()
    device, server_lines, other_lines = None, 0, 0
    for record in parser.parse(lines):
        analyzer.analyze_all(event_builder.fold([record]))
        if isinstance(record, NonServerLine):
            other_lines += 1
        else:
            server_lines += 1
        if isinstance(record, Engine):
            device = device_name(record.text) or device
    _end_log(event_builder, analyzer)
    findings = analyzer.findings(stamps=StampStyle(parser.stamp_format, undated=written_at))
    return LogReport(event_builder.totals, findings, analyzer.setup, device, server_lines, other_lines)


def _end_log(event_builder: EventBuilder, analyzer: Analyzer) -> None:
    analyzer.analyze_all(event_builder.end_log())
    analyzer.finish()
