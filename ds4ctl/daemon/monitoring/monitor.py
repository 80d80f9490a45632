"""Telemetry: takes the readings, and warns of what they show."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import asdict

from ds4ctl.api.events import Event
from ds4ctl.api.host import Disk, Gpu, HostReading, Machine, Usage
from ds4ctl.cache.event_builder import ServerBanner
from ds4ctl.daemon.monitoring.alerts import AlertSender
from ds4ctl.daemon.monitoring.warnings import ServerWarnings, disk_shortage
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import blocking_call, start_task
from ds4ctl.host.gpu import GpuReader
from ds4ctl.host.system import MachineReader, UsageReader, read_disk
from ds4ctl.server.card_checks import weights_off_card
from ds4ctl.server.preflight import cache_failure
from ds4ctl.units import format_duration

T = TypeVar("T")

PERIOD_SECONDS = 15
KEPT_READINGS = 240
_READING_SECONDS = 3
# While one of these warnings stands, clients get no answer, whatever the state of the server.
_OUTAGE_WARNINGS = ("frozen", "cache-disk", "proxy")


def _read_storage(directory: Path) -> tuple[Disk, str | None]:
    failure = cache_failure(directory)
    return read_disk(directory), failure.reason if failure else None


class Monitor:
    def __init__(self, node: Node, period: float = PERIOD_SECONDS) -> None:
        self._node, self._period = node, period
        self._sender = AlertSender(lambda: node.config.alerts.command, node.home.config.parent, node.tasks)
        self.alert_counts = Counter[str]()
        self._machine, self._usage, self._gpus = MachineReader(), UsageReader(), GpuReader()
        self._latest = HostReading()
        self._history: deque[HostReading] = deque(maxlen=KEPT_READINGS)
        self._kept_at: float | None = None
        self._situation_read: object = None
        self._weighed_pid: int | None = None
        self._server = ServerWarnings()
        self._task: asyncio.Task[None] | None = None
        self._recovery: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._node.on_alert.add(self._on_alert)
        self._node.on_events.add(self._on_events)
        self._task = self._node.tasks.repeat("reading of the machine", self._read_and_wait)

    async def close(self) -> None:
        for task in filter(None, (self._task, self._recovery)):
            task.cancel()
            await asyncio.wait([task])
        self._node.on_events.discard(self._on_events)
        self._node.on_alert.discard(self._on_alert)
        await self._sender.close()

    def view(self) -> HostReading:
        return self._latest

    async def until_current(self) -> None:
        """Waits briefly until a new server's log and GPU have been read, so that `up` can tell of them."""
        node, launch = self._node, self._node.supervisor.launch

        def is_current() -> bool:
            return bool(self._banner().url) and self._situation_read == self._situation()

        if node.server.state == State.SERVING and launch and not launch.flags.is_worker:
            await node.changes.until(is_current, _READING_SECONDS)

    def history(self) -> list[HostReading]:
        """Oldest first, a period apart."""
        return list(self._history)

    def _on_alert(self, subject: str, message: str) -> None:
        self.alert_counts[subject] += 1
        self._sender.send(subject, message)
        failure = self._node.server.failure
        if subject in ("failed", *_OUTAGE_WARNINGS) or (failure and subject == failure.cause):
            self._sender.withdraw("recovered")
            if self._recovery is None or self._recovery.done():
                self._recovery = start_task(self._alert_recovery(subject))

    async def _alert_recovery(self, subject: str) -> None:
        node, began = self._node, time.monotonic()
        await node.changes.until(
            lambda: node.server.state == State.SERVING and node.warnings.keys().isdisjoint(_OUTAGE_WARNINGS)
        )
        away = format_duration(time.monotonic() - began)
        node.alert("recovered", f"The server is serving again, {away} after the `{subject}` alert.")

    def _on_events(self, events: list[Event]) -> None:
        server, run = self._current_server(), self._node.saved.run
        for event in events:
            # A new daemon may first read what earlier servers logged. Their stamps are whole seconds.
            if run and event.time >= int(run.started_at):
                server.on_event(event)

    def _current_server(self) -> ServerWarnings:
        process = self._node.supervisor.process
        pid = process.pid if process else None
        if pid != self._server.pid:
            self._server = ServerWarnings(pid)
        return self._server

    def _banner(self) -> ServerBanner:
        """The running server's start-up lines, once the indexer has reached its log."""
        index = self._node.index
        return index.banner if index.log == self._node.supervisor.log else ServerBanner()

    def _situation(self) -> object:
        """When this changes, the next reading does not wait for its time."""
        node, server = self._node, self._current_server()
        return (
            (node.server.state, server.pid, self._banner(), server.failed_stores),
            (node.index.cache.dir, node.index.cache.budget_bytes),
        )

    async def _read_and_wait(self) -> None:
        situation = self._situation()
        await self._read()
        if situation != self._situation_read:
            self._situation_read = situation
            self._node.changes.announce()
        due = (self._kept_at or time.monotonic()) + self._period - time.monotonic()
        timeout = due if due > 0 else self._period
        await self._node.changes.until(lambda: self._situation() != situation, timeout)

    async def _take(self, reading: Callable[..., T], *args: object) -> T | None:
        """None if the reading fails or takes too long, as it does on a wedged driver or a lost disk."""
        try:
            return await blocking_call(_READING_SECONDS, reading, *args)
        except Exception:
            return None

    def _read_gpus(self) -> list[Gpu]:
        """Takes no pid, so that a wedged driver holds one thread however often the server restarts."""
        return self._gpus.read(self._server.pid)

    async def _read(self) -> None:
        node, server, began = self._node, self._current_server(), time.monotonic()
        launch, serving = node.supervisor.launch, node.server.state == State.SERVING
        directory = (launch and launch.flags.cache_dir) or node.config.cache.dir or node.home.caches
        machine, usage, storage, gpus = await asyncio.gather(
            self._take(self._machine.read),
            self._take(self._usage.read, server.pid),
            self._take(_read_storage, directory),
            self._take(self._read_gpus),
        )
        disk, unwritable = storage or (Disk(), None)
        self._latest = HostReading(
            **asdict(machine or Machine()),
            time=round(time.time(), 3),
            server=usage or Usage(),
            disk=disk,
            gpus=gpus,
        )
        if self._kept_at is None or began - self._kept_at >= self._period * 0.99:
            self._kept_at = began
            self._history.append(self._latest)
        if server is not self._current_server():
            return
        if serving and usage and usage.private_bytes:
            on_gpus = sum(gpu.server_bytes or 0 for gpu in gpus or ())
            server.measure(began, usage.private_bytes + on_gpus, node.index.requests)
        if not serving:
            self._weighed_pid = None
            node.findings.note_card_reading(None)
        elif launch and gpus and any(gpu.server_bytes for gpu in gpus) and self._weighed_pid != server.pid:
            # The weights do not move after the load, so the model's disk is asked once for each server.
            self._weighed_pid = server.pid
            node.findings.note_card_reading(await self._take(weights_off_card, launch, gpus))
        node.warn("memory-growth", server.memory_growth(self._banner()))
        if disk.free_bytes is not None:
            shortage = disk_shortage(disk.free_bytes, node.index.cache, "disk-short" in node.warnings)
            node.warn("disk-short", shortage)
        if not serving or (launch and launch.flags.is_worker):
            node.warn("no-cache", None)
        elif storage:
            node.warn("no-cache", server.missing_cache(self._banner(), unwritable))
