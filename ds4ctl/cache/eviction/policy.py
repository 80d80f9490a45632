"""The governor's decisions, from files and requests' records. The daemon and the simulator both call this."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ds4ctl.cache.eviction.conversation import Conversation, ServedRequest
from ds4ctl.cache.eviction.lineage import Lineage, LineageNode
from ds4ctl.cache.eviction.ranking import Ranking
from ds4ctl.config.settings import CacheSettings

_SLACK_SHARE = 1 / 32
_RECENT_STORES = 8
# With no overdraft, only a fresh file that takes less of the budget than this is held back.
_SMALL_SHARE = 1 / 50
# The log's count of a conversation's tokens can leave out those that end its turn.
_END_OF_TURN_TOKENS = 16
_MOST_CONVERSATIONS = 1000
_REASONS = {"tip": "idle", "ancestor": "superseded", "anchor": "idle", "live": "no-room"}


@dataclass(frozen=True)
class Limits:
    budget: int
    overdraft: int = 0
    guard_seconds: float = CacheSettings().guard_seconds
    min_tokens: int = 512


class Victim(NamedTuple):
    checkpoint: LineageNode
    reason: str
    is_protected: bool = False
    """Whether it goes only when the next store would make the server evict."""


class Policy:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lineage = Lineage()
        self.running: Sequence[ServedRequest] = ()
        self.waiting: Sequence[str] = ()
        """The conversations whose requests wait for the server, in the order in which it will take them."""
        self.burst_bytes = 0
        """More headroom, while stores come faster than the governor can act."""
        self._slots = 1
        self._conversations: dict[str, Conversation] = {}
        """The one that was last served is last."""
        self._in_memory: list[str] = []
        self._smallest: tuple[int, int] | None = None
        self._largest = (0, 0)
        self._cold_sizes: deque[int] = deque([0], maxlen=_RECENT_STORES)

    def add(self, node: LineageNode) -> None:
        self.lineage.add(node)
        point = (node.tokens, node.size)
        self._smallest, self._largest = min(self._smallest or point, point), max(self._largest, point)
        if node.reason == "cold":
            self._cold_sizes.append(node.size)

    def served(self, request: ServedRequest) -> None:
        """The request has ended, and its conversation stays in the server's memory."""
        name = request.conversation
        self._conversations[name] = self._conversations.pop(name, Conversation()).after(request)
        self._in_memory = [*(other for other in self._in_memory if other != name), name][-self._slots :]
        if len(self._conversations) > _MOST_CONVERSATIONS + self._slots:
            del self._conversations[next(iter(self._conversations))]

    def left_memory(self, file: str, tokens: int) -> None:
        """The server has saved a whole conversation. Its log gives only the length."""
        for name in self._in_memory:
            if abs(self._conversations[name].tokens - tokens) <= _END_OF_TURN_TOKENS:
                self._conversations[name].file = file
                self._in_memory.remove(name)
                return

    def restarted(self, slots: int = 1) -> None:
        self._slots, self._in_memory = slots, []

    def _live(self) -> dict[str, Conversation]:
        """The conversations in the server's memory, with the running requests taken into account."""
        live = {name: self._conversations[name] for name in self._in_memory}
        for request in self.running:
            name = request.conversation
            live.pop(name, None)
            live[name] = self._conversations.get(name, Conversation()).after(request)
        return dict(list(live.items())[-self._slots :])

    def size_for(self, tokens: int) -> int:
        """The size of a checkpoint of this length, going by the shortest and the longest seen."""
        if not self._smallest:
            return 0
        (short, small), (long, large) = self._smallest, self._largest
        per_token = (
            min(max((large - small) / (long - short), 0), large / long) if long > short else large / long
        )
        return max(round(large + per_token * (tokens - long)), 0)

    def headroom(self) -> tuple[int, int]:
        """The bytes that the next store needs, and those with room for one more store added."""
        limits = self.limits
        sizes = (
            self.size_for(each.tokens) for each in self._live().values() if each.tokens >= limits.min_tokens
        )
        # The server does not even try to write a file that cannot fit.
        saves = sorted((size for size in sizes if size <= limits.budget + limits.overdraft), reverse=True)
        needed = saves[0] if saves else 0
        # Two slots can be saved one after the other while the governor waits for their lookups.
        slack = max(
            *saves[1:2], *self._cold_sizes, min(self._largest[1], round(limits.budget * _SLACK_SHARE))
        )
        return min(needed, limits.budget // 2), min(needed + slack + self.burst_bytes, limits.budget // 2)

    def guarded_until(self, node: LineageNode) -> float:
        if node.hits or (node.reason == "continued" and node.children):
            return 0
        return node.created_at + self.limits.guard_seconds

    def ranking(self, now: float) -> Ranking:
        live = self._live()
        return Ranking(self.lineage, self._conversations | live, live.keys(), self.waiting, now)

    def victims(self, total: int, now: float, spared: Collection[str] = ()) -> list[Victim]:
        """What to delete now. `total` is all that the server counts, whether or not it is in the lineage."""
        needed, wanted = self.headroom()
        target = self.limits.budget - wanted
        if total <= target:
            return []
        ranking, victims = self.ranking(now), []
        nodes = {node for node in self.lineage.nodes.values() if node.name not in spared}
        ceiling = self.limits.budget + self.limits.overdraft - needed
        left = len(nodes)
        for victim in self.order(ranking, nodes, now):
            if victim.is_protected and total <= ceiling:
                break
            # The last file is deleted only to meet the budget, never to make headroom.
            if left == 1 and total <= self.limits.budget:
                break
            ranking.give_up(victim.checkpoint)
            victims.append(victim)
            total, left = total - victim.checkpoint.size, left - 1
            if total <= target:
                break
        return victims

    def order(self, ranking: Ranking, nodes: set[LineageNode], now: float) -> Iterator[Victim]:
        """The files in the order of deletion. Call `ranking.give_up` for each before taking the next."""
        limits = self.limits
        fresh = {node for node in nodes if now < self.guarded_until(node) <= now + limits.guard_seconds + 1}
        held = {node for node in fresh if limits.overdraft or node.size < limits.budget * _SMALL_SHARE}
        awaited = [node for node in ranking.awaited if node in nodes]
        for group in (nodes - held, held):
            for node in ranking.candidates(group.difference(awaited)):
                if node in fresh:
                    yield Victim(node, "guard-yielded", is_protected=node in held)
                else:
                    role = ranking.role(node)
                    yield Victim(node, _REASONS.get(role, role))
        for node in reversed(awaited):
            yield Victim(node, "no-room", is_protected=True)
