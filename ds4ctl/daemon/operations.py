"""What clients can ask of the daemon. Each public coroutine is one operation of the control socket."""

import asyncio
import os
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds4ctl.api.bench import BenchProgress, BenchResult
from ds4ctl.api.builds import UpdateCheck, UpdateResult
from ds4ctl.api.cache import CacheListing
from ds4ctl.api.events import Event
from ds4ctl.api.host import DaemonProfile, HostReading
from ds4ctl.api.routing import RankedNode, VllmStatus
from ds4ctl.api.status import DaemonStatus
from ds4ctl.cache.indexer import Indexer
from ds4ctl.control.messages import Change, Refusal, Reloaded, WatchUpdate
from ds4ctl.daemon.bench.rounds import Bench
from ds4ctl.daemon.monitoring import profiler
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.reporter import reports
from ds4ctl.daemon.routing.scorer import Scorer
from ds4ctl.daemon.status import StatusReader
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.tasks import blocking_call
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.errors import Failed
from ds4ctl.host.macos import disk_access_hint
from ds4ctl.routing.node_report import encode_report
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.preflight import access_refusal
from ds4ctl.units import format_duration
from ds4ctl.update.provision import Provisioner

_FEED_EVENTS = 500
_FEED_PAUSE_SECONDS = 0.03


class Operations:
    def __init__(
        self, node: Node, updater: Updater, monitor: Monitor, scorer: Scorer, status: StatusReader
    ) -> None:
        self._node, self._updater, self._monitor, self._scorer = node, updater, monitor, scorer
        self._describe = status.read
        self.finished = asyncio.Event()

    def begin(self, start: bool) -> None:
        node = self._node
        left = node.saved.run
        node.supervisor.adopt()
        reason = "the daemon started"
        if not node.server.has_process:
            node.indexer_thread.submit(lambda indexer: indexer.end_run(indexer.log))
            if left:
                reason = f"pid {left.identity.pid} ended while no daemon ran"
        if start:
            node.proxy.start(node.tasks)
        if not node.saved.wanted:
            node.supervisor.dispatch(m.Stop("stopped by the operator"))
        if start:
            self._updater.begin(reason)

    async def ping(self) -> int:
        return os.getpid()

    async def status(self) -> DaemonStatus:
        # A command that follows a request at once should see it. A stuck disk must not hide the rest.
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._node.with_indexer(lambda _: None)
                await self._node.supervisor.until_stored()
        return await self._describe()

    async def readings(self) -> list[HostReading]:
        return self._monitor.history()

    async def start(self, retry: bool = True, yes: bool = False) -> DaemonStatus:
        if retry or yes or not self._node.saved.wanted:
            await self._updater.start(restart=False, confirmed=yes)
        else:
            await self._updater.until_started()
        await self._monitor.until_current()
        return await self.status()

    async def restart(self, yes: bool = False, now: bool = False) -> DaemonStatus:
        await self._updater.start(restart=True, confirmed=yes, now=now)
        return await self.status()

    async def stop(self, when_idle: bool = False) -> DaemonStatus:
        """A client that hangs up during the wait for an idle server calls the stop off."""
        if when_idle:
            with self._node.holding("draining: it stops once it is idle"):
                await self._node.until_idle()
        self._updater.require_open()
        self._node.saved.change(wanted=False)
        self._updater.call_off_starts()
        await self._stop_server("stopped by the operator")
        return await self.status()

    async def cancel(self, request_id: str) -> str | None:
        if any(r.request_id == request_id and r.client_left for r in self._node.running_requests()):
            raise Failed(
                "That request's connection has been reset already, but the server still works on it.",
                "Let it finish, or run `ds4ctl restart --now`.",
            )
        return (await self._node.proxy.cancel(request_id)).client

    async def down(self, reason: str = "ds4ctl down") -> None:
        """Stop both. The next daemon starts the server again, unless the operator had stopped it."""
        await self._leave(reason)

    async def save_and_stop(self) -> None:
        self._updater.call_off_starts()
        await self._stop_server("ds4ctl down")

    async def check_access(self) -> Refusal | None:
        node, timeout = self._node, self._node.timings.disk_timeout
        flags = configured_flags(node.config, node.home.state)
        try:
            failure = await blocking_call(
                timeout, access_refusal, flags.model, flags.cache_dir or node.home.caches
            )
        except TimeoutError:
            hint = "Check that their disks are mounted and reachable."
            if sys.platform == "darwin":
                hint += f" macOS may be waiting for your consent on its screen. {disk_access_hint()}"
            return Refusal(f"opening the model or the cache has taken over {format_duration(timeout)}", hint)
        return Refusal(failure.reason, failure.hint) if failure else None

    async def detach(self) -> None:
        """End the daemon and leave the server for the next one."""
        await self._leave(None)

    async def _leave(self, stop_reason: str | None) -> None:
        """A closed updater refuses all work, so nothing may keep the daemon from exiting after that."""
        self._updater.close()
        try:
            if stop_reason:
                await self._stop_server(stop_reason)
                self._node.saved.change(restarts=0)
            await self._node.proxy.close(end_proxy=bool(stop_reason))
            await self._monitor.close()
            await self._scorer.close()
            await self._node.supervisor.until_stored()
        finally:
            self.finished.set()

    async def _stop_server(self, reason: str) -> None:
        node = self._node
        if node.server.state != State.STOPPED:
            node.supervisor.dispatch(m.Stop(reason))
        await node.changes.until(lambda: node.server.state != State.STOPPING)

    async def reload(self) -> Reloaded:
        await self._updater.reload()
        return Reloaded(self._updater.pending)

    async def change(self, **fields: Any) -> UpdateResult:
        return (await self._updater.change(Change(**fields))).result(self._node.server.takes_requests)

    async def use(
        self, preset: str | None, now: bool = False, yes: bool = False, model: str | None = None
    ) -> DaemonStatus:
        await self._updater.use(preset, model, now, yes)
        return await self.status()

    async def check_update(self) -> UpdateCheck:
        return await self._updater.builds.run(Provisioner.check_update)

    async def bench(
        self, send: Callable[[object], Awaitable[None]], against: str | None, seconds: float
    ) -> BenchResult:
        if self._updater.is_busy:
            await send(BenchProgress("Waiting for the change that is under way"))
        return await self._updater.run_command(Bench(self._node, self._updater, send).run(against, seconds))

    async def cache(self, by_worth: bool = False) -> CacheListing:
        def listing(indexer: Indexer) -> CacheListing:
            indexer.index.rescan()
            return self._node.indexer_thread.governor.cache_listing(by_worth)

        return await self._node.with_indexer(listing)

    async def delete(self, directory: str, reasons: dict[str, str]) -> list[str] | None:
        """The names that went, or None if that is not this node's cache directory."""
        governor = self._node.indexer_thread.governor
        return await self._node.with_indexer(lambda _: governor.delete_for_operator(Path(directory), reasons))

    async def vllm(self) -> dict[str, VllmStatus]:
        return self._scorer.vllm_statuses() if await self._scorer.has_nodes() else {}

    async def route(self, file: str) -> list[RankedNode] | None:
        return await self._scorer.explain(Path(file)) if await self._scorer.has_nodes() else None

    async def warmth(self, send: Callable[[object], Awaitable[None]], once: bool = False) -> object:
        """Push what a router needs to know of this node, as it changes."""
        async for report in reports(self._node):
            if once:
                return encode_report(report)
            await send(encode_report(report))
        return None

    async def profile(self, seconds: float) -> DaemonProfile:
        return await profiler.profile(seconds)

    async def watch(self, send: Callable[[object], Awaitable[None]]) -> None:
        """Push the status and new events whenever either changes, starting with recent history."""
        node = self._node
        unsent: deque[Event] = deque(maxlen=_FEED_EVENTS)
        revised: deque[Event] = deque(maxlen=_FEED_EVENTS)
        node.on_events.add(unsent.extend)
        node.on_revised.add(revised.extend)
        try:
            events = await node.with_indexer(lambda indexer: indexer.recent(_FEED_EVENTS))
            shown, last_id = None, 0
            while True:
                changed = node.changes.next()
                status = await self._describe()
                events = [event for event in (*events, *unsent) if (event.id or 0) > last_id]
                events = list({event.id: event for event in (*events, *revised)}.values())
                unsent.clear()
                revised.clear()
                if events or status != shown:
                    shown, last_id = status, max([last_id, *(event.id or 0 for event in events)])
                    await send(WatchUpdate(time.time(), status, [event.to_json() for event in events]))
                    events = []
                    await asyncio.sleep(_FEED_PAUSE_SECONDS)
                else:
                    await changed.wait()
        finally:
            node.on_events.discard(unsent.extend)
            node.on_revised.discard(revised.extend)
