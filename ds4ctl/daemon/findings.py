"""Alerts on the findings that open on this node, and looks for those on its disk from time to time."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from ds4ctl.api.events import AlertEvent
from ds4ctl.api.findings import Finding
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.daemon.tasks import start_task
from ds4ctl.doctor.analyzer import costliest_first
from ds4ctl.doctor.disk_findings import disk_findings
from ds4ctl.doctor.dismissals import read_dismissals, without_dismissed
from ds4ctl.doctor.rules.engine import with_card_reading
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.home import Home

_DISK_CHECK_SECONDS = 600
# A finding that hovers at its threshold must not raise an alert at each crossing.
_QUIET_SECONDS = 6 * 3600
_ALERT_PREFIX = "finding-"


class LiveFindings:
    def __init__(
        self,
        home: Home,
        index: IndexSnapshot,
        alerted: Iterable[str],
        files: Callable[[], Awaitable[list[CacheFile]]],
        alert: Callable[[str, str], None],
    ) -> None:
        """`alerted` has the subjects of recent alerts, which a new daemon must not repeat."""
        self._home, self._index, self._files, self._alert = home, index, files, alert
        self._on_disk: list[Finding] = []
        self._card_reading: str | None = None
        self._disk_task: asyncio.Task[None] | None = None
        self._disk_state: object = None
        self._disk_check_asked_at = -math.inf
        known = [*alerted, *(_ALERT_PREFIX + finding.id for finding in self.view())]
        self._last_open_at = dict.fromkeys(known, time.time())

    def view(self) -> list[Finding]:
        findings = costliest_first(
            with_card_reading([*self._index.findings, *self._on_disk], self._card_reading)
        )
        return without_dismissed(findings, read_dismissals(self._home), time.time())[0] if findings else []

    def note_card_reading(self, reading: str | None) -> None:
        """NVML's evidence that the running server's weights are off the GPU, or None."""
        if reading != self._card_reading:
            self._card_reading = reading
            self._alert_on_new()

    def review(self, index: IndexSnapshot) -> None:
        self._index, target = index, index.target
        if not all(isinstance(event, AlertEvent) for event in index.events):
            self._alert_on_new()
        # A file that is being stored becomes an orphan when its server stops, so `running` matters too.
        state = (target.directory, index.cache.ignored_files, target.build, target.running)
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
                known, target = await self._files(), self._index.target
                self._on_disk = await asyncio.to_thread(disk_findings, self._home, target, known)
            self._alert_on_new()

    def _alert_on_new(self) -> None:
        now = time.time()
        for finding in self.view():
            subject = _ALERT_PREFIX + finding.id
            if now - self._last_open_at.get(subject, -math.inf) > _QUIET_SECONDS:
                self._alert(subject, f"{finding.summary} {finding.remedy}")
            self._last_open_at[subject] = now
