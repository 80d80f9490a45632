"""What clients can ask of the daemon. Each public coroutine is one operation of the control socket."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from ds4ctl.api.builds import UpdateCheck, UpdateResult
from ds4ctl.api.cache import CacheListing
from ds4ctl.api.host import HostReading
from ds4ctl.api.profile import DaemonProfile
from ds4ctl.api.routing import RankedNode
from ds4ctl.api.status import (
    DaemonStatus,
)
from ds4ctl.api.vllm import VllmStatus
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.ledger.events import Event
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.control.messages import (
    Reloaded,
    WatchUpdate,
)
from ds4ctl.daemon.monitoring import profiler
from ds4ctl.daemon.monitoring.monitor import Monitor
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.routing.loader import ScorerLoader
from ds4ctl.daemon.status import build_status
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.errors import BadInput, Failed
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.preflight import flag_obstacle, model_obstacle
from ds4ctl.update.request import UpdateRequest, describe_prepared, list_new_commits

_FEED_EVENTS = 500
_FEED_PAUSE_SECONDS = 0.03


class Operations:
    def __init__(self, node: Node, updater: Updater, monitor: Monitor, routing: ScorerLoader) -> None:
        self._node, self._updater, self._monitor, self._routing = node, updater, monitor, routing
        self.finished = asyncio.Event()

    def begin(self, start: bool) -> None:
        node = self._node
        left = node.record.run
        node.supervisor.adopt()
        reason = "the daemon started"
        if not node.phase.has_process:
            node.indexer_thread.submit(lambda indexer: indexer.end_run(indexer.log))
            if left:
                reason = f"pid {left.identity.pid} ended while no daemon ran"
        if not node.record.wanted:
            node.supervisor.dispatch(m.Stop("stopped by the operator"))
        elif start:
            self._updater.converge(reason)

    def _describe(self) -> DaemonStatus:
        return build_status(
            self._node, self._updater, msgspec.convert(self._monitor.view(), HostReading)
        )  # BRIDGE

    async def ping(self) -> int:
        return os.getpid()

    async def status(self) -> DaemonStatus:
        # A command that follows a request at once should see it. A stuck disk must not hide the rest.
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self._node.with_indexer(lambda _: None)
        return self._describe()

    async def readings(self) -> list[HostReading]:
        return msgspec.convert(self._monitor.history(), list[HostReading])  # BRIDGE

    async def start(self, retry: bool = True, yes: bool = False) -> DaemonStatus:
        """Without `retry`, the start that a new daemon makes by itself counts, even if it has failed."""
        if retry or yes or not self._node.record.wanted:
            return await self._run_server("started by the operator", restart=False, yes=yes)
        await self._updater.until_serving()
        return await self.status()

    async def restart(self, yes: bool = False) -> DaemonStatus:
        return await self._run_server("restarted by the operator", restart=True, yes=yes)

    async def _run_server(self, reason: str, restart: bool, yes: bool) -> DaemonStatus:
        await self._load_config(yes)
        self._want(True)
        self._updater.run_server(reason, restart, yes)
        await self._updater.until_serving()
        return await self.status()

    async def stop(self) -> DaemonStatus:
        self._want(False)
        await self._stop_server("stopped by the operator")
        return await self.status()

    async def down(self, reason: str = "ds4ctl down") -> None:
        """Stop both. The next daemon starts the server again, unless the operator had stopped it."""
        self._updater.close()
        await self._stop_server(reason)
        self._node.supervisor.forget_restarts()
        await self._monitor.close()
        await self._routing.close()
        self.finished.set()

    async def detach(self) -> None:
        """End the daemon and leave the server for the next one."""
        self._updater.close()
        await self._monitor.close()
        await self._routing.close()
        self.finished.set()

    async def _stop_server(self, reason: str) -> None:
        node = self._node
        self._updater.abandon()
        if node.phase.state != State.STOPPED:
            node.supervisor.dispatch(m.Stop(reason))
        await node.changes.until(lambda: node.phase.state != State.STOPPING)

    def _want(self, running: bool) -> None:
        self._require_staying()
        self._node.saved.set_wanted(running)

    def _require_staying(self) -> None:
        if self._updater.closed:
            raise Failed("The daemon is shutting down.", "Run `ds4ctl up` once it has.")

    async def reload(self) -> Reloaded:
        await self._load_config()
        self._updater.converge("the config was reloaded")
        return Reloaded(self._updater.pending.names)

    async def _load_config(self, yes: bool = False, same_build: bool = True) -> None:
        node = self._node
        self._require_staying()
        try:
            config = load_config(node.home.config)
            await self._check_against_running(config, yes, same_build)
        except Failed as error:
            node.warn("config", f"The edited config was rejected, and the old one stays. {error}")
            raise
        node.configure(config)
        node.warn("config", None)

    async def _check_against_running(self, config: Config, yes: bool, same_build: bool) -> None:
        """A server that works is not given up for settings that are known not to."""
        node = self._node
        if not (running := node.supervisor.launch):
            return
        wanted = plan_launch(node.home, config, running.build)
        changed = running.differences(wanted)
        obstacle = model_obstacle(wanted) if "server.model" in changed else None
        # New flags may be meant for a new build, which is asked about them before the switch.
        if (
            changed
            and same_build
            and (config.source, config.build) == (node.config.source, node.config.build)
        ):
            obstacle = obstacle or await asyncio.to_thread(flag_obstacle, wanted)
        if obstacle:
            raise BadInput(
                f"The server would not start: {obstacle.reason}.", "Correct the config, and reload it."
            )
        check_takeover(node.home, wanted, yes)

    async def change(
        self, command: str, ref: str | None = None, now: bool = False, yes: bool = False
    ) -> UpdateResult:
        await self._load_config(yes, same_build=False)
        prepared = await self._updater.change(UpdateRequest(command, ref, now, yes))
        return describe_prepared(prepared, self._node.phase.state == State.SERVING)

    async def check_update(self) -> UpdateCheck:
        return await self._updater.build_worker.do(list_new_commits)

    async def cache(self, by_worth: bool = False) -> CacheListing:
        def listing(indexer: Indexer) -> dict[str, Any]:
            indexer.mirror.rescan()
            return {**indexer.view()["cache"], "files": self._node.indexer_thread.governor.listing(by_worth)}

        found = await self._node.with_indexer(listing)
        return msgspec.convert(found | {"dir": found["dir"] or ""}, CacheListing)  # BRIDGE

    async def delete(self, directory: str, reasons: dict[str, str]) -> list[str] | None:
        """The names that went, or None if that is not this node's cache directory."""
        governor = self._node.indexer_thread.governor
        return await self._node.with_indexer(lambda _: governor.delete_for_operator(Path(directory), reasons))

    async def vllm(self) -> dict[str, VllmStatus]:
        scorer = await self._routing.current()
        return scorer.vllm_statuses() if scorer else {}

    async def route(self, file: str) -> list[RankedNode] | None:
        scorer = await self._routing.current()
        return await scorer.explain(Path(file)) if scorer else None

    async def warmth(self, send: Callable[[object], Awaitable[None]], once: bool = False) -> object:
        """Push what a router needs to know of this node, as it changes."""
        from ds4ctl.daemon.routing.reporter import reports
        from ds4ctl.routing.node_report import encode_delta

        last_sent = None
        async for report in reports(self._node, self._monitor.health):
            if once:
                return encode_delta(None, report)
            await send(encode_delta(last_sent, report))
            last_sent = report
        return None

    async def profile(self, seconds: float) -> DaemonProfile:
        return await profiler.profile(seconds)

    async def watch(self, send: Callable[[object], Awaitable[None]]) -> None:
        """Push the status and new events whenever either changes, starting with recent history."""
        node = self._node
        unsent: deque[Event] = deque(maxlen=_FEED_EVENTS)
        node.on_events.add(unsent.extend)
        try:
            events = await node.with_indexer(lambda indexer: indexer.recent(_FEED_EVENTS))
            shown, last_id = None, 0
            while True:
                events = [event for event in (*events, *unsent) if (event.id or 0) > last_id]
                events = list({event.id: event for event in events}.values())
                unsent.clear()
                status = self._describe()
                if events or status != shown:
                    shown, last_id = status, max([last_id, *(event.id or 0 for event in events)])
                    await send(WatchUpdate(time.time(), status, [event.to_json() for event in events]))
                    await asyncio.sleep(_FEED_PAUSE_SECONDS)
                else:
                    await node.changes.wait()
        finally:
            node.on_events.discard(unsent.extend)
