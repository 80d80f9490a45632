"""What each checkpoint is worth: the prefill that it can be expected to save, per byte and second.

The constants describe coding agents. They were read off the traces that benchmarks/policies.py replays.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

from ds4ctl.cache.eviction.conversation import (
    USUAL_PAUSE_SECONDS,
    USUAL_REPLY_TOKENS,
    Conversation,
    Forecast,
    rewrite_chance,
)
from ds4ctl.cache.eviction.lineage import Lineage, LineageNode

# Pauses have a long tail, so the chance of a request falls a little faster than the wait for it grows.
_COOLING = 1.2
# A few rewrites reach a little way into the prompt before the last reply.
_PROMPT_REWRITES = 0.02
_USUAL_REWRITE_TOKENS = 250
# A few cut it much further back, as far as the system prompt.
_DEEP_REWRITES = 0.01
# The server can crash, and a save can fail.
_LOST_FROM_MEMORY = 0.1
_DEAD_BRANCH_WEIGHT = 0.01
_ANCHOR_PAUSE_SECONDS = 1800
_MOST_SHARERS = 4
_UNPROVEN_SHARERS = 0.25


class Ranking:
    """Gives up checkpoints cheapest first. Each one that goes makes its neighbours worth more."""

    def __init__(self, lineage: Lineage, forecasts: Sequence[Forecast], now: float) -> None:
        ends = [(node, each) for each in forecasts if (node := lineage.nearest(each.conversation.file))]
        density = max((node.tokens / node.size for node in lineage.nodes.values()), default=1)
        rates = (_rate(each.seconds) for each in forecasts if each.is_expected)
        self.least_expected = min(rates, default=math.inf) * density
        """The worth of keeping the conversation that is expected last, even if it has no file just now."""
        self._live = [node for node, each in ends if each.is_in_memory]
        known = {node for node, _ in ends}
        self._dead = lineage.dead_branches(self._live) - known
        self._parent = {node: node.parent for node in lineage.nodes.values()}
        self._children: dict[LineageNode, set[LineageNode]] = {}
        # How often each checkpoint is the longest that matches a request.
        self._use = dict.fromkeys(self._parent, 0.0)
        for node, each in ends:
            rate = _rate(each.seconds)
            self._spread(node, each.conversation, rate, each.rewrite_chance, each.is_in_memory)
            if each.is_in_memory:
                self._use[node] += rate * _LOST_FROM_MEMORY
        for node in self._parent:
            idle = max(now - node.active_at, 0)
            if node.text.opening is None:
                # Conversations that have yet to begin may start from this system prompt.
                sharers = min(node.hits, _MOST_SHARERS) + _UNPROVEN_SHARERS
                self._use[node] += _rate(idle + _ANCHOR_PAUSE_SECONDS) * sharers
            if not node.children and node not in known:
                # Either no record tells of its conversation, or that has gone on without it.
                weight = _DEAD_BRANCH_WEIGHT if node.is_claimed or node in self._dead else 1
                rate = _rate(idle + USUAL_PAUSE_SECONDS) * weight
                self._spread(node, Conversation(), rate, rewrite_chance(USUAL_REPLY_TOKENS))

    def _spread(
        self,
        last: LineageNode,
        conversation: Conversation,
        rate: float,
        rewrites: float,
        in_memory: bool = False,
    ) -> None:
        """Share a conversation's next request among the checkpoints that it may fall back on."""
        served = 1 - rewrites - _DEEP_REWRITES if in_memory else 0.0
        end = max(conversation.tokens, last.tokens, 1)
        node: LineageNode | None = last
        while node:
            before_reply, lost = end - conversation.reply_tokens - node.tokens, rewrites
            if before_reply >= 0:
                lost = min(_PROMPT_REWRITES, rewrites) / (1 + before_reply / _USUAL_REWRITE_TOKENS)
            matches = 1 - lost - _DEEP_REWRITES * min(node.tokens / end, 1)
            self._use[node] += rate * max(matches - served, 0)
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

    def candidates(self, nodes: Iterable[LineageNode]) -> Iterator[LineageNode]:
        """Lowest worth first. Call `give_up` for each one that goes, before taking the next."""
        heap = [(self.worth(node), node.name, node) for node in nodes]
        heapq.heapify(heap)
        while heap:
            worth, name, node = heapq.heappop(heap)
            # Worth only ever rises as others go, so an entry that is still right is the cheapest.
            if (now := self.worth(node)) > worth:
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


def _rate(seconds: float) -> float:
    return float(seconds**-_COOLING)
