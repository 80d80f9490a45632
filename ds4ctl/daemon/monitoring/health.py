"""Whether a load balancer should send this node a request. It says no sooner than supervision would act."""

import time
from collections.abc import Callable

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.server.stall import stall_limit

# A restart needs certainty, and sending the next request elsewhere does not.
_DOUBT_SHARE = 0.25
_LOOK_SECONDS = 0.25
_LONGEST_QUIET_SECONDS = 2


class HealthCheck:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.is_draining: Callable[[], bool] = lambda: False
        """Whether a restart waits for the server to be idle, which steady traffic would never let it be."""
        self._looked_at = 0.0
        self._clients: frozenset[object] | None = frozenset()
        self._waiting = False

    def unhealthy_reason(self) -> str | None:
        node, phase = self._node, self._node.phase
        if phase.state != State.SERVING:
            return f"{phase.state}: {phase.reason}"
        if node.unhealthy:
            return node.unhealthy
        if self.is_draining():
            return "draining: it restarts once it is idle"
        limit = stall_limit(node.config.server.stall_seconds, node.recorded.longest_gap)
        if self._is_quiet_for(limit * _DOUBT_SHARE) and "log-silenced" not in node.warnings:
            self._look()
            if self._waiting:
                return "it may be hung: a client is waiting, and the log is silent"
        else:
            self._waiting = False
        return None

    def open_requests(self) -> int:
        """A cancelled request logs no end, so a silent one counts only while it has a client."""
        if self._is_quiet_for(_LONGEST_QUIET_SECONDS):
            self._look()
            if self._clients == frozenset():
                return 0
        return len(self._node.recorded.view["requests"])

    def _is_quiet_for(self, seconds: float) -> bool:
        recorded = self._node.recorded
        return bool(recorded.view["requests"]) and time.monotonic() - recorded.request_seen_at > seconds

    def _look(self) -> None:
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            before, self._clients = self._clients, self._node.supervisor.clients()
            # Seen twice, since a health check that happens to be passing is not a waiting client.
            self._waiting = bool(before and self._clients and before & self._clients)
            self._looked_at = time.monotonic()
