"""Unloads a server that has been idle for `proxy.idle_unload_seconds`, and wakes it for a completion."""

import time
from collections.abc import Callable

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.errors import Failed
from ds4ctl.server.launch import uses_proxy
from ds4ctl.server.stop_check import check_may_stop
from ds4ctl.units import format_duration


class Sleeper:
    def __init__(self, node: Node, is_updating: Callable[[], bool]) -> None:
        self._node, self._is_updating = node, is_updating
        self._quiet_from = 0.0
        node.on_input.add(lambda _given, _before: self._restart_timer())

    def _restart_timer(self) -> None:
        self._quiet_from = time.monotonic()

    def start(self) -> None:
        self._node.tasks.repeat("idle timer", self._sleep_when_idle)
        self._node.tasks.repeat("wait to wake the server", self._wake_when_needed, essential=True)

    def _reason_to_wake(self) -> str | None:
        node = self._node
        if not node.server.is_asleep:
            return None
        # A request that names another preset has that one loaded.
        if (pending := node.proxy.pending) and pending[0].preset in (None, node.preset):
            return "woken by a request"
        if not (node.config.proxy.idle_unload_seconds and uses_proxy(node.config)):
            return "woken, since the config has turned sleeping off"
        return None

    async def _wake_when_needed(self) -> None:
        await self._node.changes.until(self._reason_to_wake)
        if reason := self._reason_to_wake():
            self._node.supervisor.dispatch(m.Wake(reason))

    def _seconds_until_sleep(self) -> float | None:
        """None while the timer does not run. It runs from the end of the last request."""
        node, limit = self._node, self._node.config.proxy.idle_unload_seconds
        if not (limit and node.server.state == State.SERVING and node.proxy.is_in_front):
            return None
        if node.proxy.pending or node.holds or self._is_updating():
            return None
        used_at = max(self._quiet_from, node.proxy.used_at, node.index.request_seen_at)
        return limit - (time.monotonic() - used_at)

    def _is_due(self) -> bool:
        seconds = self._seconds_until_sleep()
        return seconds is not None and seconds <= 0

    async def _sleep_when_idle(self) -> None:
        node = self._node
        if not self._is_due():
            if not (node.config.proxy.idle_unload_seconds and node.proxy.is_in_front):
                node.warn("sleep-blocked", None)
            await node.changes.wait(self._seconds_until_sleep())
            return
        if await self._could_start_again():
            with node.proxy.paused():
                await node.changes.until(
                    lambda: node.proxy.is_drained or not self._is_due(), node.timings.proxy_timeout
                )
                if self._is_due() and not node.busy_with():
                    idle = format_duration(node.config.proxy.idle_unload_seconds)
                    node.supervisor.dispatch(m.Sleep(f"idle for {idle}, and the next completion wakes it"))
        self._restart_timer()

    async def _could_start_again(self) -> bool:
        node, running = self._node, self._node.supervisor.launch
        assert running
        try:
            wanted = await node.plan_launch()
            await node.on_disk(check_may_stop, node.home, running, wanted, False, node.proxy.port)
        except Failed as error:
            node.warn("sleep-blocked", f"The idle server was not unloaded. {error}")
            return False
        node.warn("sleep-blocked", None)
        return True
