"""Keeps a Mac awake while its server works, and on mains power while other machines may call it."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.host.macos import Awake, find_caffeinate, staying_awake
from ds4ctl.proxy.web_guard import is_loopback
from ds4ctl.server.launch import configured_flags


class KeepAwake:
    """A build keeps the machine awake by itself, since it may run with no daemon."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def start(self) -> None:
        if not find_caffeinate():
            return
        node = self._node
        # An agent runs its tools between two requests, and a sleep in that pause would end its turn.
        busy = partial(self._hold, Awake.ALWAYS, self._is_busy, node.timings.awake_after_work)
        node.tasks.repeat("keeping awake for work", busy)
        node.tasks.repeat(
            "keeping awake for others", partial(self._hold, Awake.ON_MAINS, self._serves_others)
        )

    async def _hold(self, when: Awake, is_needed: Callable[[], bool], linger: float = 0) -> None:
        node, loop = self._node, asyncio.get_running_loop()
        await node.changes.until(lambda: node.config.server.keep_awake and is_needed())
        with staying_awake(when):
            needed_at = loop.time()
            while node.config.server.keep_awake:
                if is_needed():
                    needed_at = loop.time()
                elif loop.time() - needed_at >= linger:
                    return
                # Nothing announces that a client has hung up, so this looks again by the clock.
                await asyncio.sleep(node.timings.idle / 2)

    def _is_busy(self) -> bool:
        node = self._node
        if node.server.state in (State.STARTING, State.STOPPING):
            return True
        # A short request can begin and end between two looks.
        is_recent = time.monotonic() - node.index.request_seen_at < node.timings.idle
        return is_recent or bool(node.proxy.pending or node.running_requests())

    def _serves_others(self) -> bool:
        node = self._node
        if node.server.state == State.STOPPED:
            return False
        # Behind the proxy, only the config has the address that clients use.
        flags = [configured_flags(node.config, node.home.state)]
        if launch := node.supervisor.launch:
            flags.append(launch.flags)
        return any(each.is_worker or not is_loopback(each.host) for each in flags)
