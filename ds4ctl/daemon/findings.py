"""Alerts on the findings that open on this node, and looks for those on its disk from time to time."""

import asyncio
import math
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

from ds4ctl.api.events import AlertEvent, Event
from ds4ctl.api.findings import Finding
from ds4ctl.cache.indexer import Indexer
from ds4ctl.config.settings import Config
from ds4ctl.daemon.tasks import start_task
from ds4ctl.doctor.analyzer import costliest_first
from ds4ctl.doctor.disk_findings import disk_findings
from ds4ctl.doctor.dismissals import read_dismissals, without_dismissed
from ds4ctl.doctor.pipeline import LogAnalysis
from ds4ctl.home import Home
from ds4ctl.server.launch import LaunchSpec

FINDINGS_WINDOW_SECONDS = 86400
_DISK_CHECK_SECONDS = 600
# A finding that hovers at its threshold must not raise an alert at each crossing.
_QUIET_SECONDS = 6 * 3600
_ALERT_PREFIX = "finding-"


class LiveFindings:
    def __init__(
        self,
        home: Home,
        indexer: Indexer,
        analysis: LogAnalysis,
        launch: Callable[[], LaunchSpec | None],
        config: Callable[[], Config],
        alert: Callable[[str, str], None],
    ) -> None:
        """This reads the ledger, so it must be made before the indexer's thread starts."""
        self._home, self._indexer, self._analysis = home, indexer, analysis
        self._launch, self._config, self._alert = launch, config, alert
        self._on_disk: list[Finding] = []
        self._disk_task: asyncio.Task[None] | None = None
        self._disk_state: object = None
        self._disk_check_asked_at = -math.inf
        # A new daemon must not repeat the alerts of the last one.
        known = [*self._alerted_before(), *(finding.id for finding in self.view())]
        self._last_open_at = dict.fromkeys(known, time.time())

    def _alerted_before(self) -> list[str]:
        with suppress(sqlite3.Error, ValueError):
            return [
                event.alert.removeprefix(_ALERT_PREFIX)
                for event in self._analysis.replayed_events(self._indexer.history)
                if isinstance(event, AlertEvent) and event.alert.startswith(_ALERT_PREFIX)
            ]
        return []

    def view(self) -> list[Finding]:
        setup = self._analysis.setup.on_node(self._launch(), self._indexer.target, self._config())
        findings = costliest_first([*self._analysis.findings(setup), *self._on_disk])
        return without_dismissed(findings, read_dismissals(self._home), time.time())[0] if findings else []

    def review(self, events: list[Event], ignored_files: int | None) -> None:
        """Called with each snapshot from the indexer."""
        if not all(isinstance(event, AlertEvent) for event in events):
            self._alert_on_new()
        # A file that is being stored becomes an orphan when its server stops, so `running` matters too.
        target = self._indexer.target
        state = (target.directory, ignored_files, target.build, target.running)
        if state != self._disk_state or time.monotonic() - self._disk_check_asked_at > _DISK_CHECK_SECONDS:
            self._disk_state, self._disk_check_asked_at = state, time.monotonic()
            if not self._disk_task or self._disk_task.done():
                self._disk_task = start_task(self._check_disk())

    async def _check_disk(self) -> None:
        answered = None
        while answered != self._disk_check_asked_at:
            answered = self._disk_check_asked_at
            await asyncio.sleep(1)  # Changes come in bursts.
            with suppress(OSError):
                # `copy` is atomic, so the indexer's thread cannot change the files while they are read.
                target, known = self._indexer.target, self._indexer.index.files.copy().values()
                self._on_disk = await asyncio.to_thread(disk_findings, self._home, target, known)
            self._alert_on_new()

    def _alert_on_new(self) -> None:
        now = time.time()
        for finding in self.view():
            if now - self._last_open_at.get(finding.id, -math.inf) > _QUIET_SECONDS:
                self._alert(_ALERT_PREFIX + finding.id, f"{finding.summary} {finding.remedy}")
            self._last_open_at[finding.id] = now
