"""What each checkpoint is worth: the prefill that it can be expected to save, per byte and second.

The constants describe coding agents. They were read off the traces that benchmarks/policies.py replays.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ds4ctl.cache.eviction.lineage import Lineage, LineageNode

# A conversation's next turn is less likely the longer it has been quiet.
_USUAL_PAUSE_SECONDS = 30
_COOLING = 1.2
# The longer a reply, the likelier the client is to send it back changed. At this length, half of them are.
_OFTEN_REWRITTEN_REPLY_TOKENS = 700
_USUAL_REPLY_TOKENS = 150
# A few rewrites reach a little way into the prompt before that reply.
_PROMPT_REWRITES = 0.02
_USUAL_REWRITE_TOKENS = 250
# A few cut it much further back, as far as the system prompt.
_DEEP_REWRITES = 0.01
_RESTARTS = 0.01
# A conversation in memory can lose its place, and its save can fail.
_SERVED_FROM_MEMORY = 0.9
_ONE_TURN_TOKENS = 2000
_DEAD_BRANCH_WEIGHT = 0.01
_ANCHOR_PAUSE_SECONDS = 1800
_MOST_SHARERS = 4
_UNPROVEN_SHARERS = 0.25
# Agents start several conversations at once, so a hit on a system prompt announces more.
_STARTED_TOGETHER = 3


@dataclass(frozen=True)
class Live:
    """A conversation in the server's memory, and the last checkpoint that it loaded or saved."""

    checkpoint: LineageNode
    tokens: int
    reply_tokens: int
    active_at: float


class Ranking:
    """Gives up checkpoints cheapest first. Each one that goes makes its neighbours worth more."""

    def __init__(self, lineage: Lineage, live: Sequence[Live], now: float) -> None:
        self._live = [conversation.checkpoint for conversation in live]
        self._dead = lineage.dead_branches(self._live)
        self._parent = {node: node.parent for node in lineage.nodes.values()}
        self._children: dict[LineageNode, set[LineageNode]] = {}
        # How often each checkpoint is the longest that matches a request.
        self._use = dict.fromkeys(self._parent, 0.0)
        for conversation in live:
            rate = _rate(now - conversation.active_at, _USUAL_PAUSE_SECONDS)
            reply = conversation.reply_tokens
            end = conversation.tokens if reply else conversation.tokens + _USUAL_REPLY_TOKENS
            self._spread(conversation.checkpoint, end, reply, rate, in_memory=True)
        for node in self._parent:
            if node.text.opening is None:
                self._use[node] += _anchor_rate(node, now)
            if not node.children and node not in self._live:
                rate = _rate(now - node.active_at, _USUAL_PAUSE_SECONDS)
                # Only a save of a whole conversation, which nothing has matched yet, is known to be its end.
                is_end = not node.hits and node.reason in ("evict", "shutdown")
                end = node.tokens if is_end else node.tokens + _ONE_TURN_TOKENS
                self._spread(
                    node, end, node.reply_tokens, rate * _DEAD_BRANCH_WEIGHT if node in self._dead else rate
                )

    def _spread(self, last: LineageNode, end: int, reply: int, rate: float, in_memory: bool = False) -> None:
        """Share a conversation's next request among the checkpoints that it may fall back on."""
        use, node = self._use, last
        reply = reply or _USUAL_REPLY_TOKENS
        rewrites = max(reply / (reply + _OFTEN_REWRITTEN_REPLY_TOKENS), _PROMPT_REWRITES)
        served = (1 - rewrites - _DEEP_REWRITES - _RESTARTS) * _SERVED_FROM_MEMORY if in_memory else 0.0
        end = max(end, last.tokens + 1 if in_memory else last.tokens, 1)
        while True:
            before_reply = end - reply - node.tokens
            lost = (
                rewrites
                if before_reply < 0
                else _PROMPT_REWRITES / (1 + before_reply / _USUAL_REWRITE_TOKENS)
            )
            lost += _DEEP_REWRITES * min(node.tokens / end, 1)
            matches = 1 - lost - (0 if node.text.opening is None else _RESTARTS)
            use[node] += rate * max(matches - served, 0)
            if not node.parent:
                return
            node, served = node.parent, matches

    def worth(self, node: LineageNode) -> float:
        parent = self._parent[node]
        saved: float = node.tokens - (parent.tokens if parent else 0)
        if parent and saved <= 0:
            # The parent's tokens include reasoning that its text leaves out.
            saved = node.tokens * (1 - parent.text.length / node.text.length)
        return self._use[node] * saved / node.size

    def role(self, node: LineageNode) -> str:
        if node in self._dead:
            return "dead-branch"
        if node in self._live:
            return "live"
        if node.text.opening is None:
            return "anchor"
        return "ancestor" if node.children else "tip"

    def candidates(
        self, nodes: Iterable[LineageNode], weight: Callable[[LineageNode], float]
    ) -> Iterator[LineageNode]:
        """Lowest weighted worth first. Call `give_up` for each one that goes, before taking the next."""
        heap = [(self.worth(node) * weight(node), node.name, node) for node in nodes]
        heapq.heapify(heap)
        while heap:
            worth, name, node = heapq.heappop(heap)
            # Worth only ever rises as others go, so an entry that is still right is the cheapest.
            if (now := self.worth(node) * weight(node)) > worth:
                heapq.heappush(heap, (now, name, node))
            else:
                yield node

    def give_up(self, node: LineageNode) -> None:
        parent, children = self._parent[node], self._children_of(node)
        for child in children:
            self._parent[child] = parent
        if parent:
            self._use[parent] += self._use[node]
            self._children_of(parent).discard(node)
            self._children_of(parent).update(children)

    def _children_of(self, node: LineageNode) -> set[LineageNode]:
        if node not in self._children:
            self._children[node] = set(node.children.values())
        return self._children[node]


def _rate(idle: float, pause: float) -> float:
    return float((max(idle, 0) + pause) ** -_COOLING)


def _anchor_rate(anchor: LineageNode, now: float) -> float:
    """How often conversations that have yet to begin will start from this system prompt."""
    sharers = min(anchor.hits, _MOST_SHARERS) or _UNPROVEN_SHARERS
    rate = _rate(now - anchor.active_at, _ANCHOR_PAUSE_SECONDS) * sharers
    if now - anchor.hit_at < _USUAL_PAUSE_SECONDS and anchor.hits:
        rate += _rate(0, _USUAL_PAUSE_SECONDS) * _STARTED_TOGETHER
    return rate
