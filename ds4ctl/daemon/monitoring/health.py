"""Whether a load balancer should send this node a request."""

import time

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.hang_detector import DOUBT_SHARE
from ds4ctl.daemon.supervision.state_machine import State

_LONGEST_QUIET_SECONDS = 2


def unhealthy_reason(node: Node) -> str | None:
    if not node.server.takes_requests:
        return f"{node.server.state}: {node.server.reason}"
    if reason := node.fault or next(iter(node.holds.values()), None):
        return reason
    hangs = node.hangs
    if (
        node.server.state == State.SERVING
        and hangs.is_in_doubt
        and _is_quiet(node, hangs.limit * DOUBT_SHARE)
    ):
        return "it may be hung: a client is waiting, and the log is silent"
    return None


def open_requests(node: Node) -> int:
    """The sockets are looked at only while the log is silent, since that is costly."""
    return len(node.running_requests() if _is_quiet(node, _LONGEST_QUIET_SECONDS) else node.index.requests)


def _is_quiet(node: Node, seconds: float) -> bool:
    return bool(node.index.requests) and time.monotonic() - node.index.request_seen_at > seconds
