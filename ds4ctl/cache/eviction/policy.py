"""The governor's decisions, from files and requests' records. The daemon and the simulator both call this."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ds4ctl.api.events import GUESS
from ds4ctl.cache.eviction.conversation import Conversations, ServedRequest
from ds4ctl.cache.eviction.lineage import Lineage, LineageNode
from ds4ctl.cache.eviction.ranking import Ranking
from ds4ctl.config.settings import CacheSettings

_SLACK_SHARE = 1 / 32
# Ranking thousands of files is slow, so small files of little worth go in batches of up to this share.
_BATCH_SHARE = 1 / 256
_RECENT_STORES = 8
# With no overdraft, only a fresh file that takes less of the budget than this is held back.
_SMALL_SHARE = 1 / 50
# Spare room is a precaution, so it may cost only this share of what an expected conversation is worth.
_SPARE_ROOM_WORTH = 0.03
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
        self._conversations = Conversations()
        self._running: Sequence[ServedRequest] = ()
        self._waiting: Sequence[str] = ()
        self._burst_bytes = 0
        self._smallest: tuple[int, int] | None = None
        self._largest = (0, 0)
        self._cold_sizes: deque[int] = deque([0], maxlen=_RECENT_STORES)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits

    def add(self, node: LineageNode) -> None:
        self.lineage.add(node)
        point = (node.tokens, node.size)
        self._smallest, self._largest = min(self._smallest or point, point), max(self._largest, point)
        if node.reason == "cold":
            self._cold_sizes.append(node.size)

    def set_open(self, running: Sequence[ServedRequest], waiting: Sequence[str] = ()) -> None:
        """The requests at work, and the conversations of those that wait, in the order of the queue."""
        self._running, self._waiting = running, waiting

    def set_burst(self, size: int) -> None:
        """Keep this many more bytes spare, while stores come faster than the governor can act."""
        self._burst_bytes = size

    def served(self, request: ServedRequest) -> None:
        """The request has ended, and its conversation stays in the server's memory."""
        self._conversations.served(request)
        self._claim(request.conversation, request.file)

    def left_memory(self, file: str, tokens: int) -> None:
        """The server has saved a whole conversation."""
        self._claim(self._conversations.left_memory(file, tokens), file)

    def _claim(self, conversation: str | None, file: str | None) -> None:
        # After a wrong guess, a checkpoint that is in use would look abandoned.
        if conversation and not conversation.startswith(GUESS):
            self.lineage.claim(file)

    def restarted(self, slots: int = 1) -> None:
        self._conversations.restarted(slots)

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
        in_memory = self._conversations.after(self._running).in_memory
        sizes = (self.size_for(each.tokens) for each in in_memory if each.tokens >= limits.min_tokens)
        # The server does not even try to write a file that cannot fit.
        saves = sorted((size for size in sizes if size <= limits.budget + limits.overdraft), reverse=True)
        needed = saves[0] if saves else 0
        # Two slots can be saved one after the other while the governor waits for their lookups.
        slack = max(
            *saves[1:2], *self._cold_sizes, min(self._largest[1], round(limits.budget * _SLACK_SHARE))
        )
        return needed, max(needed, min(needed + slack + self._burst_bytes, limits.budget // 2))

    def guarded_until(self, node: LineageNode) -> float:
        if node.hits or (node.reason == "continued" and node.children):
            return 0
        return node.created_at + self.limits.guard_seconds

    def ranking(self, now: float) -> Ranking:
        self._conversations.fall_back(self.lineage)
        forecasts = self._conversations.after(self._running).forecasts(self._waiting)
        return Ranking(self.lineage, forecasts, now)

    def victims(self, total: int, now: float, spared: Collection[str] = ()) -> list[Victim]:
        """What to delete now. `total` is all that the server counts, whether or not it is in the lineage."""
        limits, (needed, wanted) = self.limits, self.headroom()
        if total + wanted <= limits.budget:
            return []
        ranking, victims = self.ranking(now), list[Victim]()
        nodes = {node for node in self.lineage.nodes.values() if node.name not in spared}
        guarded = sum(node.size for node in self._fresh(nodes, now))
        for victim in self.order(ranking, nodes, now):
            extra = limits.budget - total - wanted
            if extra >= 0 and extra + victim.checkpoint.size > limits.budget * _BATCH_SHARE:
                break
            if victim.is_protected and total + needed <= limits.budget + min(limits.overdraft, guarded):
                break
            is_guarded = victim.reason == "guard-yielded"
            if is_guarded and victim.is_protected and total + needed <= limits.budget + limits.overdraft:
                continue
            # The last file is deleted only to meet the budget, never to make headroom.
            if len(victims) == len(nodes) - 1 and total <= limits.budget:
                break
            ranking.give_up(victim.checkpoint)
            victims.append(victim)
            total -= victim.checkpoint.size
            guarded -= victim.checkpoint.size if is_guarded else 0
        if victims and victims[-1].is_protected:
            # A large file can free so much that the cheaper ones before it need not go after all.
            for victim in victims[::-1]:
                if total + victim.checkpoint.size + needed <= limits.budget:
                    total += victim.checkpoint.size
                    victims.remove(victim)
        return victims

    def order(self, ranking: Ranking, nodes: set[LineageNode], now: float) -> Iterator[Victim]:
        """The files in the order of deletion. Call `ranking.give_up` for each before taking the next."""
        limits, fresh, left = self.limits, self._fresh(nodes, now), set(nodes)
        held = {node for node in fresh if limits.overdraft or node.size < limits.budget * _SMALL_SHARE}

        def victim(node: LineageNode, is_protected: bool) -> Victim:
            role = ranking.role(node)
            return Victim(node, "guard-yielded" if node in fresh else _REASONS.get(role, role), is_protected)

        for node in ranking.candidates(nodes - held):
            if ranking.worth(node) >= ranking.least_expected * _SPARE_ROOM_WORTH:
                break
            left.remove(node)
            yield victim(node, is_protected=False)
        for node in ranking.candidates(left):
            yield victim(node, is_protected=True)

    def _fresh(self, nodes: set[LineageNode], now: float) -> set[LineageNode]:
        """A time far ahead comes from a wrong clock, and must not keep a file fresh until then."""
        return {
            node for node in nodes if now < self.guarded_until(node) <= now + self.limits.guard_seconds + 1
        }
