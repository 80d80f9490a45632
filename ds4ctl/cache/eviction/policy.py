"""The governor's decisions, from files and log events alone. The daemon and the simulator both call this."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ds4ctl.cache.eviction.lineage import Lineage, LineageNode
from ds4ctl.cache.eviction.queue import QueuedRequest, place_in_queue
from ds4ctl.cache.eviction.ranking import Live, Ranking
from ds4ctl.config.settings import CacheSettings

_SLACK_SHARE = 1 / 32
_RECENT_STORES = 8
# Without an overdraft, a fresh file goes before one that is worth this many times as much.
_GUARD_WEIGHT = 2
# A fresh file that takes less of the budget than this costs too little to be weighed.
_SMALL_SHARE = 1 / 50
# The log's counts and a slot's true length differ by end-of-turn tokens.
_SAME_SLOT_TOKENS = 16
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


@dataclass(slots=True, eq=False)
class _Slot:
    """A conversation in the server's memory. `file` is the last checkpoint that it loaded or saved."""

    tokens: int
    active_at: float
    file: str | None = None
    reply_tokens: int = 0
    """0 while its prompt is being prefilled."""

    @property
    def busy(self) -> bool:
        return not self.reply_tokens


class Policy:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lineage = Lineage()
        self._slot_count = 1
        self._burst_bytes = 0
        self._queue: Sequence[QueuedRequest] = ()
        self._slots: list[_Slot] = []
        self._displaced: _Slot | None = None
        self._smallest: tuple[int, int] | None = None
        self._largest = (0, 0)
        self._cold_sizes: deque[int] = deque([0], maxlen=_RECENT_STORES)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits

    def set_burst(self, size: int) -> None:
        """Keep this many more bytes of headroom, while stores come faster than the governor can act."""
        self._burst_bytes = size

    def set_queue(self, queue: Sequence[QueuedRequest]) -> None:
        """The requests that wait for the server, in the order in which it will take them."""
        self._queue = queue

    def add(self, node: LineageNode) -> None:
        self.lineage.add(node)
        point = (node.tokens, node.size)
        self._smallest, self._largest = min(self._smallest or point, point), max(self._largest, point)
        if node.reason == "cold":
            self._cold_sizes.append(node.size)

    def remove(self, name: str) -> None:
        node = self.lineage.nodes[name]
        self.lineage.remove(name)
        if parent := node.parent:
            parent.active_at = max(parent.active_at, node.active_at)
        for slot in self._slots:
            if slot.file == name:
                slot.file = parent.name if parent else None

    def missed(self, live_tokens: int, prompt_tokens: int, time: float) -> None:
        """A conversation leaves the server's memory, and another takes its place."""
        self._displaced = self._slot_near(live_tokens)
        if slot := self._displaced:
            self._slots.remove(slot)
            self._touch(slot.file, slot.active_at)
        self._slots.append(_Slot(prompt_tokens, time))

    def stored(self, name: str, tokens: int, reason: str, time: float) -> None:
        if reason in ("cold", "continued"):
            slot = self._serving(tokens) or self._slot_near(tokens) or self._occupy(tokens, time)
            self._reach(slot, name, tokens, time)
        elif reason == "evict" and self._displaced and (node := self.lineage.nodes.get(name)):
            # The file is new, but its conversation may have sat in memory for hours.
            node.active_at, node.reply_tokens = self._displaced.active_at, self._displaced.reply_tokens
        elif reason == "shutdown" and (saved := self._slot_near(tokens)):
            # If the slot stayed at its earlier checkpoint, the new file would look like a dead branch.
            self._slots.remove(saved)
            self._touch(saved.file, saved.active_at)

    def reached(self, name: str, tokens: int, time: float) -> None:
        """The conversation being served was loaded from this checkpoint, or has just saved it."""
        self._reach(self._serving(tokens) or self._occupy(tokens, time), name, tokens, time)

    def _serving(self, tokens: int) -> _Slot | None:
        fits = [slot for slot in reversed(self._slots) if slot.busy and slot.tokens >= tokens]
        return max(fits, key=lambda slot: slot.active_at, default=None)

    def _reach(self, slot: _Slot, name: str, tokens: int, time: float) -> None:
        slot.file, slot.tokens = name, max(slot.tokens, tokens)
        self._touch(name, time)

    def served(self, cached_tokens: int, prompt_tokens: int, output_tokens: int, time: float) -> None:
        """A request is under way or done. A hit in memory shows only here: it never touches a file."""
        end = prompt_tokens + output_tokens

        def distance(slot: _Slot) -> int:
            under_way = max(prompt_tokens - slot.tokens, slot.tokens - end, 0)
            return min(under_way, abs(slot.tokens - cached_tokens)) if cached_tokens else under_way

        slot = min(self._slots, key=lambda slot: (distance(slot), not slot.busy), default=None)
        if slot is None or distance(slot) > _SAME_SLOT_TOKENS:
            slot = self._occupy(prompt_tokens, time)
        slot.tokens, slot.active_at, slot.reply_tokens = end, time, output_tokens

    def restarted(self, slot_count: int = 1) -> None:
        self._slot_count = slot_count
        for slot in self._slots:
            self._touch(slot.file, slot.active_at)
        self._slots, self._displaced = [], None

    def _occupy(self, tokens: int, time: float) -> _Slot:
        if len(self._slots) < self._slot_count:
            self._slots.append(_Slot(tokens, time))
        del self._slots[: -self._slot_count]
        return self._slot_near(tokens) or self._slots[-1]

    def _slot_near(self, tokens: int) -> _Slot | None:
        return min(self._slots, key=lambda slot: abs(slot.tokens - tokens), default=None)

    def _touch(self, name: str | None, time: float) -> None:
        if node := self.lineage.nodes.get(name or ""):
            node.active_at = max(node.active_at, time)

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
        sizes = (self.size_for(slot.tokens) for slot in self._slots if slot.tokens >= limits.min_tokens)
        # The server does not even try to write a file that cannot fit.
        saves = sorted((size for size in sizes if size <= limits.budget + limits.overdraft), reverse=True)
        needed = saves[0] if saves else 0
        # Two slots can be saved one after the other while the governor waits for their lookups.
        slack = max(
            *saves[1:2], *self._cold_sizes, min(self._largest[1], round(limits.budget * _SLACK_SHARE))
        )
        return min(needed, limits.budget // 2), min(needed + slack + self._burst_bytes, limits.budget // 2)

    def guarded_until(self, node: LineageNode) -> float:
        if node.hits or (node.reason == "continued" and node.children):
            return 0
        return node.created_at + self.limits.guard_seconds

    def ranking(self, now: float) -> Ranking:
        nodes = self.lineage.nodes
        live = [
            Live(nodes[slot.file], slot.tokens, slot.reply_tokens, slot.active_at)
            for slot in self._slots
            if slot.file in nodes
        ]
        return Ranking(self.lineage, live, now)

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
        awaited: dict[LineageNode, int] = {}
        for group in (nodes - held, held):
            for node in ranking.candidates(group, lambda node: _GUARD_WEIGHT if node in fresh else 1):
                if (place := place_in_queue(self._queue, node)) is not None:
                    awaited[node] = place
                elif node in fresh:
                    yield Victim(node, "guard-yielded", is_protected=node in held)
                else:
                    role = ranking.role(node)
                    yield Victim(node, _REASONS.get(role, role))
        for node in sorted(awaited, key=awaited.__getitem__, reverse=True):
            yield Victim(node, "no-room", is_protected=True)
