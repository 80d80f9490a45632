"""Whether a load balancer should send this node a request."""

import time
from collections.abc import Callable

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.hang_detector import DOUBT_SHARE
from ds4ctl.daemon.supervision.state_machine import State

_LONGEST_QUIET_SECONDS = 2


class HealthCheck:
    def __init__(self, node: Node, why_unavailable: Callable[[], str | None]) -> None:
        """`why_unavailable` says whether an update or a pending restart needs traffic kept away."""
        self._node, self._why_unavailable = node, why_unavailable

    def unhealthy_reason(self) -> str | None:
        node, server = self._node, self._node.server
        if server.is_asleep:
            return node.fault or self._why_unavailable()
        if server.state != State.SERVING:
            return f"{server.state}: {server.reason}"
        if reason := node.fault or self._why_unavailable() or next(iter(node.holds.values()), None):
            return reason
        if node.hangs.is_in_doubt and self._is_quiet_for(node.hangs.limit * DOUBT_SHARE):
            return "it may be hung: a client is waiting, and the log is silent"
        return None

    def open_requests(self) -> int:
        """The sockets are looked at only while the log is silent, since that is costly."""
        node = self._node
        return len(
            node.running_requests() if self._is_quiet_for(_LONGEST_QUIET_SECONDS) else node.index.requests
        )

    def _is_quiet_for(self, seconds: float) -> bool:
        index = self._node.index
        return bool(index.requests) and time.monotonic() - index.request_seen_at > seconds
