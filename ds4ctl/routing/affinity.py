"""Where conversations went, and whether each node still has them. It holds digests and sizes only.

A conversation is known by its turns alone, so it is followed even when its checkpoints cannot be matched.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from ds4ctl.routing.node_report import NodeReport
from ds4ctl.routing.request import RoutedRequest

MOST_REQUESTS = 20_000
# A request counts as load from its routing until its node reports it, or for this long.
_ARRIVAL_SECONDS = 5
_LATEST_REQUESTS = 64
_RECENT_REQUESTS, _RECENT_SECONDS = 100, 15 * 60
_NOT_HEARD_FROM = NodeReport(unknown="not heard from yet")


@dataclass(eq=False, slots=True)
class Placement:
    """One conversation's time on one node."""

    node: str


@dataclass(eq=False, slots=True, frozen=True)
class PastRequest:
    placement: Placement
    size: int
    time: float


class NodeState:
    """One node's last report, and what it has been sent."""

    def __init__(self, report: NodeReport = _NOT_HEARD_FROM) -> None:
        self.report, self.has_reported = report, False
        self.latest: deque[PastRequest | None] = deque(maxlen=_LATEST_REQUESTS)
        """Each conversation's last request, newest first. None stands for an unrouted one, or a restart."""
        self.not_begun: deque[float] = deque(maxlen=_LATEST_REQUESTS)
        """The routing times of the requests that the node has not begun."""
        self._last_known: NodeReport | None = None

    def on_report(self, report: NodeReport) -> None:
        self.report, self.has_reported = report, True
        if report.unknown:
            return
        before, self._last_known = self._last_known, report
        if before and before.pid != report.pid:
            self.not_begun.clear()
            self.latest.extendleft([None] * min(report.slots, _LATEST_REQUESTS))
        elif before:
            for _ in range(min(report.started - before.started, 2 * _LATEST_REQUESTS)):
                # The newest is taken off, since an older one may have been refused and never begin.
                if self.not_begun:
                    self.not_begun.pop()
                else:
                    self.latest.appendleft(None)

    def in_memory(self, placement: Placement) -> PastRequest | None:
        """A conversation that a routed request is about to displace still counts: the server saves it."""
        held = list(self.latest)[: self.report.slots + len(self.not_begun)]
        return next((past for past in held if past and past.placement is placement), None)

    def load(self, now: float) -> int:
        return self.report.open + sum(now - routed < _ARRIVAL_SECONDS for routed in self.not_begun)


class AffinityTable:
    def __init__(self) -> None:
        self._requests = OrderedDict[int, PastRequest]()
        self._recent: deque[PastRequest] = deque(maxlen=_RECENT_REQUESTS)

    def find(self, request: RoutedRequest) -> PastRequest | None:
        """The last request that this one starts with. Equal first questions are different conversations."""
        if request.is_new:
            return None
        digests = request.digests[max(request.opening - 1, 0) :]
        return next(
            (self._requests[digest] for digest in reversed(digests) if digest in self._requests), None
        )

    def add(self, request: RoutedRequest, name: str, state: NodeState, now: float) -> None:
        before = self.find(request)
        placement = before.placement if before and before.placement.node == name else Placement(name)
        past = PastRequest(placement, request.size, now)
        if request.digests:
            # The opening is kept too, so that the conversation is found after its history is edited.
            opening = request.digests[max(request.opening - 1, 0)]
            self._requests.setdefault(opening, PastRequest(placement, 0, now))
            self._requests[request.digests[-1]] = past
            self._requests.move_to_end(request.digests[-1])
        while len(self._requests) > MOST_REQUESTS:
            self._requests.popitem(last=False)
        if earlier := state.in_memory(placement):
            state.latest.remove(earlier)
        state.latest.appendleft(past)
        state.not_begun.append(now)
        self._recent.append(past)

    def conversations(self, name: str, now: float) -> int:
        """How many conversations are under way on that node."""
        return len(
            {v.placement for v in self._recent if v.placement.node == name and now - v.time < _RECENT_SECONDS}
        )

    def last_routed(self, name: str) -> float:
        return next((past.time for past in reversed(self._recent) if past.placement.node == name), 0)
