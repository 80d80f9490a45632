"""The governor's decisions, from files and log events alone. The daemon and the simulator both call this."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ds4ctl.cache.eviction.lineage import Lineage, LineageNode
from ds4ctl.cache.eviction.ranking import Live, Ranking
from ds4ctl.config.settings import CacheSettings

_SLACK_SHARE = 1 / 32
_RECENT_STORES = 8
# Ranking this many files takes a while, so each ranking makes room for several stores.
_MANY_FILES = 2000
_BATCH_SHARE = 1 / 200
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


@dataclass(slots=True, eq=False)
class _Slot:
    """A conversation in the server's memory. `file` is the last checkpoint that it loaded or saved."""

    tokens: int
    active_at: float
    file: str | None = None
    busy: bool = True


class Policy:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.lineage = Lineage()
        self._slot_count = 1
        self._burst_bytes = 0
        self._slots: list[_Slot] = []
        self._left_at: float | None = None
        self._smallest: tuple[int, int] | None = None
        self._largest = (0, 0)
        self._cold_sizes: deque[int] = deque([0], maxlen=_RECENT_STORES)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits

    def set_burst(self, size: int) -> None:
        """Keep this many more bytes of headroom, while stores come faster than the governor can act."""
        self._burst_bytes = size

    def clear_lineage(self) -> None:
        self.lineage = Lineage()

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
        self._left_at = None
        if slot := self._slot_near(live_tokens):
            self._slots.remove(slot)
            self._left_at = slot.active_at
            self._touch(slot.file, slot.active_at)
        self._slots.append(_Slot(prompt_tokens, time))

    def stored(self, name: str, tokens: int, reason: str, time: float) -> None:
        if reason in ("cold", "continued"):
            slot = self._serving(tokens) or self._slot_near(tokens) or self._occupy(tokens, time)
            self._reach(slot, name, tokens, time)
        elif reason == "evict" and self._left_at is not None and (node := self.lineage.nodes.get(name)):
            # The file is new, but its conversation may have sat in memory for hours.
            node.active_at = self._left_at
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
        slot.tokens, slot.active_at, slot.busy = end, time, not output_tokens

    def restarted(self, slot_count: int = 1) -> None:
        self._slot_count = slot_count
        for slot in self._slots:
            self._touch(slot.file, slot.active_at)
        self._slots, self._left_at = [], None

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
        tokens = max((slot.tokens for slot in self._slots), default=0)
        needed = self.size_for(tokens) if tokens >= limits.min_tokens else 0
        if needed > limits.budget + limits.overdraft:
            needed = 0  # The server will not even try to write it.
        slack = max(*self._cold_sizes, min(self._largest[1], round(limits.budget * _SLACK_SHARE)))
        return min(needed, limits.budget // 2), min(needed + slack + self._burst_bytes, limits.budget // 2)

    def guarded_until(self, node: LineageNode) -> float:
        if node.hits or (node.reason == "continued" and node.children):
            return 0
        return node.created_at + self.limits.guard_seconds

    def ranking(self, now: float) -> Ranking:
        nodes = self.lineage.nodes
        live = [
            Live(nodes[slot.file], slot.tokens, slot.active_at) for slot in self._slots if slot.file in nodes
        ]
        return Ranking(self.lineage, live, now)

    def victims(self, total: int, now: float, spared: Collection[str] = ()) -> list[Victim]:
        """What to delete now. `total` is all that the server counts, whether or not it is in the lineage."""
        needed, wanted = self.headroom()
        target = self.limits.budget - wanted
        if total <= target:
            return []
        if len(self.lineage.nodes) >= _MANY_FILES:
            target -= round(self.limits.budget * _BATCH_SHARE)
        ranking, victims = self.ranking(now), []
        nodes = [node for node in self.lineage.nodes.values() if node.name not in spared]
        guarded = {
            node for node in nodes if now < self.guarded_until(node) <= now + self.limits.guard_seconds + 1
        }
        free = set(nodes) - guarded
        left = len(nodes)
        # The guard yields only as far as the server would evict even with every other file gone.
        forced = total - sum(node.size for node in free) + needed - self.limits.budget - self.limits.overdraft
        for group, excess in ((guarded, forced), (free, None)):
            excess = total - target if excess is None else excess
            cheapest = ranking.cheapest(group.__contains__)
            # The last file is deleted only to meet the budget, never to make headroom.
            while excess > 0 and (left > 1 or total > self.limits.budget) and (node := next(cheapest, None)):
                role = ranking.role(node)
                victims.append(
                    Victim(node, "guard-yielded" if group is guarded else _REASONS.get(role, role))
                )
                excess, total, left = excess - node.size, total - node.size, left - 1
        return victims
