"""The findings that are open on this node, kept level with the ledger."""

import asyncio
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.ledger.events import Event
from ds4ctl.daemon.tasks import start_task
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.finding import Finding, costliest_first
from ds4ctl.doctor.node_findings import node_setup, upkeep_findings
from ds4ctl.home import Home
from ds4ctl.server.launch import LaunchSpec

_WINDOW_SECONDS = 86400
_MOST_WARMING_EVENTS = 20_000
_UPKEEP_SECONDS = 600
# A finding that hovers at its threshold must not be raised at each crossing.
_QUIET_SECONDS = 6 * 3600

log = logging.getLogger(__name__)


class LiveFindings:
    def __init__(
        self,
        home: Home,
        indexer: Indexer,
        launch: Callable[[], LaunchSpec | None],
        alert: Callable[[str, str], None],
    ) -> None:
        """Made before the recorder's thread starts. Events come on that thread, and all else on the loop."""
        self._home, self._indexer, self._launch, self._alert = home, indexer, launch, alert
        self._analyzer, self._lock = Analyzer(_WINDOW_SECONDS), threading.Lock()
        self._upkeep: list[Finding] = []
        self._upkeep_task: asyncio.Task[None] | None = None
        self._upkept: tuple[float, object] = (-math.inf, None)
        self._open_at: dict[str, float] = {}
        with suppress(sqlite3.Error, ValueError):
            for event in self._past_events():
                self._see(event)
                if event.kind == "alert" and str(event.detail["alert"]).startswith("finding-"):
                    self._open_at[event.detail["alert"].removeprefix("finding-")] = time.time()
        self._open_at |= {finding.id: time.time() for finding in self._open()}
        indexer.on_event.append(self._see)
        indexer.on_resume.append(self._start_over)

    def _past_events(self) -> Iterable[Event]:
        return self._indexer.history.stream(time.time() - _WINDOW_SECONDS, _MOST_WARMING_EVENTS)

    def _start_over(self) -> None:
        with self._lock:
            self._analyzer = Analyzer(_WINDOW_SECONDS)
        with suppress(sqlite3.Error, ValueError):
            for event in self._past_events():
                self._see(event)

    def view(self) -> list[dict[str, Any]]:
        return [asdict(finding) for finding in self._open()]

    def review(self, events: list[Event], cache: dict[str, Any]) -> None:
        """Called with each update from the recorder."""
        if any(event.kind != "alert" for event in events):
            self._raise_new()
        # A store under way is an ignored file too, but its server is alive, so it never counts.
        state = (
            cache["dir"],
            cache["ignored_files"],
            self._indexer.scope.build,
            self._indexer.scope.running,
        )
        is_due = state != self._upkept[1] or time.monotonic() - self._upkept[0] > _UPKEEP_SECONDS
        if is_due:
            self._upkept = (time.monotonic(), state)
            if not self._upkeep_task or self._upkeep_task.done():
                self._upkeep_task = start_task(self._check_upkeep())

    async def _check_upkeep(self) -> None:
        checked = None
        while checked != self._upkept:
            checked = self._upkept
            await asyncio.sleep(1)  # Changes come in bursts.
            with suppress(OSError):
                # The copy is one step, so the recorder's thread cannot change it midway.
                scope, known = self._indexer.scope, self._indexer.mirror.files.copy().values()
                self._upkeep = await asyncio.to_thread(upkeep_findings, self._home, scope, known)
            self._raise_new()

    def _see(self, event: Event) -> None:
        try:
            with self._lock:
                self._analyzer.fold([event])
        except Exception:
            # The ledger matters more than its diagnosis, and the recorder is in the middle of a batch.
            log.exception("cannot examine a %s event", event.kind)

    def _open(self) -> list[Finding]:
        with self._lock:
            setup = node_setup(self._analyzer.setup, self._launch(), self._indexer.scope)
            return costliest_first([*self._analyzer.findings(time.time(), setup), *self._upkeep])

    def _raise_new(self) -> None:
        now = time.time()
        for finding in self._open():
            if now - self._open_at.get(finding.id, -math.inf) > _QUIET_SECONDS:
                self._alert(f"finding-{finding.id}", f"{finding.summary} {finding.remedy}")
            self._open_at[finding.id] = now
