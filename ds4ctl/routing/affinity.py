"""Where conversations went, and whether each node still has them. It holds digests and sizes only."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from ds4ctl.routing.node_report import NodeReport
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.units import KIB

MOST_VISITS = 20_000
# A request counts as load from its routing until its node tells of it, or for this long.
_ARRIVAL_SECONDS = 5
_LATEST_VISITS = 64
_RECENT_VISITS, _RECENT_SECONDS = 100, 15 * 60
# A checkpoint holds the reply and the server's own text as well as what we saw.
_LONGEST_ADDITION = 256 * KIB


@dataclass(eq=False, slots=True)
class Placement:
    """One conversation's time on one node."""

    node: str
    saved: dict[str, int] = field(default_factory=dict)
    """The checkpoints that seem to be its own, with their tokens."""


@dataclass(eq=False, slots=True, frozen=True)
class PastRequest:
    stay: Placement
    size: int
    time: float


class NodeState:
    """One node's last report, and what it has been sent."""

    def __init__(self) -> None:
        self.warmth = NodeReport(unknown="not heard from yet")
        self.is_heard = False
        self.names: frozenset[str] = frozenset()
        self.latest: deque[PastRequest | None] = deque(maxlen=_LATEST_VISITS)
        """Each conversation's last visit, newest first. None is a request of someone else's, or a restart."""
        self.unseen: deque[float] = deque(maxlen=_LATEST_VISITS)
        """When each request was routed that the node has not begun."""
        self._counted: NodeReport | None = None

    def hear(self, warmth: NodeReport) -> None:
        if warmth.checkpoints is not self.warmth.checkpoints:
            for checkpoint in warmth.checkpoints:
                if checkpoint.name not in self.names:
                    self._credit(checkpoint.name, checkpoint.text_bytes, checkpoint.tokens)
            self.names = frozenset(checkpoint.name for checkpoint in warmth.checkpoints)
        self.warmth, self.is_heard = warmth, True
        if warmth.unknown:
            return
        before, self._counted = self._counted, warmth
        if before and before.pid != warmth.pid:
            self.unseen.clear()
            self.latest.extendleft([None] * min(warmth.slots, _LATEST_VISITS))
        elif before:
            for _ in range(min(warmth.started - before.started, 2 * _LATEST_VISITS)):
                # The newest, since a request that the server refused never begins.
                if self.unseen:
                    self.unseen.pop()
                else:
                    self.latest.appendleft(None)

    def _credit(self, name: str, text_bytes: int, tokens: int) -> None:
        """A conversation is saved as it leaves memory. So its file is known even if we cannot render it."""
        leaving = [visit for visit in self.latest if visit][: len(self.unseen) + self.warmth.slots + 3]
        if fitting := [visit for visit in leaving if 0 <= text_bytes - visit.size <= _LONGEST_ADDITION]:
            stay = max(fitting, key=lambda visit: visit.size).stay
            stay.saved = {old: count for old, count in stay.saved.items() if old in self.names}
            stay.saved[name] = tokens

    def in_memory(self, stay: Placement) -> PastRequest | None:
        """One that a request on its way will displace counts, since the server will save it."""
        held = list(self.latest)[: self.warmth.slots + len(self.unseen)]
        return next((visit for visit in held if visit and visit.stay is stay), None)

    def saved_tokens(self, stay: Placement) -> int:
        return max((tokens for name, tokens in stay.saved.items() if name in self.names), default=0)

    def load(self, now: float) -> int:
        return self.warmth.open + sum(now - routed < _ARRIVAL_SECONDS for routed in self.unseen)


class AffinityTable:
    def __init__(self) -> None:
        self._visits = OrderedDict[int, PastRequest]()
        self._recent: deque[PastRequest] = deque(maxlen=_RECENT_VISITS)

    def __len__(self) -> int:
        return len(self._visits)

    def recall(self, question: RoutedRequest) -> PastRequest | None:
        """The last request that this one starts with. Equal first questions are different conversations."""
        if question.is_new:
            return None
        marks = question.marks[max(question.opening - 1, 0) :]
        return next((self._visits[mark] for mark in reversed(marks) if mark in self._visits), None)

    def note(self, question: RoutedRequest, name: str, trail: NodeState, now: float) -> None:
        before = self.recall(question)
        stay = before.stay if before and before.stay.node == name else Placement(name)
        visit = PastRequest(stay, question.size, now)
        if question.marks:
            # The opening too, for a conversation that we joined late and whose history is then edited.
            opening = question.marks[max(question.opening - 1, 0)]
            self._visits.setdefault(opening, PastRequest(stay, 0, now))
            self._visits[question.marks[-1]] = visit
            self._visits.move_to_end(question.marks[-1])
        while len(self._visits) > MOST_VISITS:
            self._visits.popitem(last=False)
        if earlier := trail.in_memory(stay):
            trail.latest.remove(earlier)
        trail.latest.appendleft(visit)
        trail.unseen.append(now)
        self._recent.append(visit)

    def conversations(self, name: str, now: float) -> int:
        """How many are under way on that node."""
        return len({v.stay for v in self._recent if v.stay.node == name and now - v.time < _RECENT_SECONDS})

    def last_routed(self, name: str) -> float:
        return next((visit.time for visit in reversed(self._recent) if visit.stay.node == name), 0)
