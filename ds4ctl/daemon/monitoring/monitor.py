"""Telemetry: takes the readings, warns of what they show, and serves them on `metrics.listen`."""

import asyncio
import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ds4ctl.cache.ledger.events import Event
from ds4ctl.daemon.http import Response, Route, WebServer
from ds4ctl.daemon.monitoring.alerts import AlertSender
from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.monitoring.metrics import CONTENT_TYPE, render_metrics
from ds4ctl.daemon.monitoring.warnings import ServerWarnings, disk_shortage
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import start_task
from ds4ctl.host.gpu import Gpu, GpuReader
from ds4ctl.host.system import Disk, Machine, MachineReader, Usage, UsageReader, read_disk, why_unwritable
from ds4ctl.host.timed_reader import TimedReader

PERIOD_SECONDS = 15
KEPT_READINGS = 240
_PATIENCE_SECONDS = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    time: float | None = None
    machine: Machine = field(default_factory=Machine)
    server: Usage = field(default_factory=Usage)
    disk: Disk = field(default_factory=Disk)
    gpus: list[Gpu] | None = None

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"time": fields.pop("time"), **fields.pop("machine"), **fields}


class Monitor:
    def __init__(
        self,
        node: Node,
        health: HealthCheck,
        describe: Callable[[], dict[str, Any]],
        period: float = PERIOD_SECONDS,
    ) -> None:
        self._node, self._describe, self._period = node, describe, period
        self.routes = {"/health": Route("GET", self._health), "/metrics": Route("GET", self._metrics)}
        self.health = health
        self._web = WebServer(self.routes)
        self._notifier = AlertSender(lambda: node.config.alerts.command, node.home.config.parent)
        self._alerts = Counter[str]()
        self._machine, self._usage, self._gpus = MachineReader(), UsageReader(), GpuReader()
        self._gauges = [TimedReader(name, _PATIENCE_SECONDS) for name in ("machine", "server", "disk", "gpu")]
        self._latest = Reading()
        self._history: deque[Reading] = deque(maxlen=KEPT_READINGS)
        self._kept_at: float | None = None
        self._watch = ServerWarnings()
        self._listenings = 0
        self._tasks: list[asyncio.Task[None]] = []
        self._asking: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._node.on_alert.add(self._alerted)
        self._node.on_events.add(self._logged)
        self._tasks = [start_task(self._keep_listening()), start_task(self._keep_reading())]

    async def close(self) -> None:
        tasks = [*self._tasks, *filter(None, [self._asking])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._web.close()
        self._node.on_events.discard(self._logged)
        self._node.on_alert.discard(self._alerted)
        await self._notifier.close()

    def view(self) -> dict[str, Any]:
        return self._latest.to_json()

    def history(self) -> list[dict[str, Any]]:
        """Oldest first, a period apart."""
        return [reading.to_json() for reading in self._history]

    def _alerted(self, subject: str, message: str) -> None:
        self._alerts[subject] += 1
        self._notifier.send(subject, message)

    def _logged(self, events: list[Event]) -> None:
        watch = self._current_watch()
        run = self._node.record.run
        for event in events:
            if event.kind == "listening":
                watch.run = replace(watch.run, url=None)
                self._listenings += 1
            # A new daemon may first read what earlier servers logged. Their stamps are whole seconds.
            elif run and event.time >= int(run.started_at):
                watch.see(event)

    def _current_watch(self) -> ServerWarnings:
        process = self._node.supervisor.process
        pid = process.pid if process else None
        if pid != self._watch.pid:
            self._watch = ServerWarnings(pid)
        return self._watch

    def _situation(self) -> object:
        """When this changes, the next reading does not wait for its time."""
        node, watch = self._node, self._current_watch()
        cache = node.recorded.view["cache"]
        return (
            (node.phase.state, self._listenings, watch.pid, watch.run.url, watch.failed_stores),
            (cache["dir"], cache["budget_bytes"]),
        )

    async def _until_changed(
        self, value: Callable[[], object], before: object, timeout: float | None
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._node.changes.until(lambda: value() != before)

    async def _keep_reading(self) -> None:
        while True:
            situation = self._situation()
            try:
                await self._read()
            except Exception:
                log.exception("a reading failed")
            due = (self._kept_at or time.monotonic()) + self._period - time.monotonic()
            await self._until_changed(self._situation, situation, due if due > 0 else self._period)

    async def _read(self) -> None:
        node, watch, began = self._node, self._current_watch(), time.monotonic()
        launch, serving = node.supervisor.launch, node.phase.state == State.SERVING
        if serving and not watch.run.url and (self._asking is None or self._asking.done()):
            self._asking = start_task(self._learn_run(watch))
        directory = (launch and launch.flags.cache_dir) or node.config.cache.dir or node.home.caches
        machine, usage, storage, gpus = await asyncio.gather(
            self._gauges[0].read(self._machine.read),
            self._gauges[1].read(lambda: self._usage.read(watch.pid)),
            self._gauges[2].read(lambda: (read_disk(directory), why_unwritable(directory))),
            self._gauges[3].read(lambda: self._gpus.read(watch.pid)),
        )
        disk, unwritable = storage or (Disk(), None)
        self._latest = Reading(round(time.time(), 3), machine or Machine(), usage or Usage(), disk, gpus)
        if self._kept_at is None or began - self._kept_at >= self._period * 0.99:
            self._kept_at = began
            self._history.append(self._latest)
        if watch is not self._current_watch():
            return
        view = node.recorded.view
        if serving and usage and usage.private_bytes:
            on_gpus = sum(gpu.server_bytes or 0 for gpu in gpus or ())
            watch.measure(began, usage.private_bytes + on_gpus, view["requests"])
        node.warn("memory-growth", watch.memory_growth())
        if disk.free_bytes is not None:
            shortage = disk_shortage(disk.free_bytes, view["cache"], "disk-short" in node.warnings)
            node.warn("disk-short", shortage)
        if not serving or (launch and launch.flags.is_worker):
            node.warn("no-cache", None)
        elif storage:
            node.warn("no-cache", watch.missing_cache(unwritable))

    async def _learn_run(self, watch: ServerWarnings) -> None:
        """From the recorder, since an adopted server's start-up lines were read by an earlier daemon."""
        path = self._node.supervisor.log
        run = await self._node.with_indexer(lambda r: replace(r.event_builder.run) if r.log == path else None)
        if run:
            watch.run = run
            self._node.changes.announce()

    async def _keep_listening(self) -> None:
        def wanted() -> tuple[str, int] | None:
            return self._node.config.metrics.listen

        while True:
            address = wanted()
            problem = await self._listen(address)
            self._node.warn("metrics", problem)
            await self._until_changed(wanted, address, self._period if problem else None)

    async def _listen(self, address: tuple[str, int] | None) -> str | None:
        """Returns why it cannot."""
        self._web.close()
        try:
            if address:
                await self._web.open(address)
        except (OSError, ValueError) as error:
            assert address
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else error
            return (
                f"Cannot serve metrics on {address[0]} port {address[1]}: {cause}. "
                "The daemon keeps trying; free the port, or change metrics.listen."
            )
        return None

    async def _health(self, _body: bytes) -> Response:
        reason = self.health.unhealthy_reason()
        health = {"healthy": reason is None, "state": self._node.phase.state, "reason": reason}
        return Response.json(200 if reason is None else 503, health)

    async def _metrics(self, _body: bytes) -> Response:
        healthy = self.health.unhealthy_reason() is None
        text = render_metrics(self._describe(), healthy, list(self._node.warnings), self._alerts)
        return Response(200, text, CONTENT_TYPE)
