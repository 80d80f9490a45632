"""What each checkpoint is worth: the prefill that it can be expected to save, per byte and second.

The constants describe coding agents. They were read off the traces that benchmarks/policies.py replays.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ds4ctl.cache.eviction.conversation import Conversation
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
# A conversation in memory can lose its place, and its save can fail.
_SERVED_FROM_MEMORY = 0.9
_DEAD_BRANCH_WEIGHT = 0.01
_ANCHOR_PAUSE_SECONDS = 1800
_MOST_SHARERS = 4


class Ranking:
    """Gives up checkpoints cheapest first. Each one that goes makes its neighbours worth more."""

    def __init__(
        self,
        lineage: Lineage,
        conversations: Mapping[str, Conversation],
        in_memory: Collection[str],
        waiting: Sequence[str],
        now: float,
    ) -> None:
        ends = {name: node for name, each in conversations.items() if (node := lineage.nearest(each.file))}
        self.awaited = list(dict.fromkeys(ends[name] for name in waiting if name in ends))
        """The checkpoints that waiting requests will load, the first to be needed first."""
        self._live = [ends[name] for name in in_memory if name in ends]
        known = set(ends.values())
        self._dead = lineage.dead_branches(self._live) - known
        self._parent = {node: node.parent for node in lineage.nodes.values()}
        self._children: dict[LineageNode, set[LineageNode]] = {}
        # How often each checkpoint is the longest that matches a request.
        self._use = dict.fromkeys(self._parent, 0.0)
        for name, node in ends.items():
            conversation = conversations[name]
            conversation.file = node.name  # The lineage does not remember a removed file for ever.
            rate = _rate(0 if name in waiting else now - conversation.active_at, _USUAL_PAUSE_SECONDS)
            reply = conversation.reply_tokens
            end = conversation.tokens if reply else conversation.tokens + _USUAL_REPLY_TOKENS
            self._spread(node, end, reply, rate, name in in_memory)
        for node in self._parent:
            if node.text.opening is None:
                # Conversations that have yet to begin may start from this system prompt.
                sharers = min(node.hits + 1, _MOST_SHARERS)
                self._use[node] += _rate(now - node.active_at, _ANCHOR_PAUSE_SECONDS) * sharers
            if not node.children and node not in known:
                rate = _rate(now - node.active_at, _USUAL_PAUSE_SECONDS)
                self._spread(node, node.tokens, 0, rate * _DEAD_BRANCH_WEIGHT if node in self._dead else rate)

    def _spread(self, last: LineageNode, end: int, reply: int, rate: float, in_memory: bool = False) -> None:
        """Share a conversation's next request among the checkpoints that it may fall back on."""
        use, node = self._use, last
        reply = reply or _USUAL_REPLY_TOKENS
        rewrites = max(reply / (reply + _OFTEN_REWRITTEN_REPLY_TOKENS), _PROMPT_REWRITES)
        served = (1 - rewrites - _DEEP_REWRITES) * _SERVED_FROM_MEMORY if in_memory else 0.0
        end = max(end, last.tokens + 1 if in_memory else last.tokens, 1)
        while True:
            before_reply = end - reply - node.tokens
            lost = (
                rewrites
                if before_reply < 0
                else _PROMPT_REWRITES / (1 + before_reply / _USUAL_REWRITE_TOKENS)
            )
            lost += _DEEP_REWRITES * min(node.tokens / end, 1)
            matches = 1 - lost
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


def _rate(idle: float, pause: float) -> float:
    return float((max(idle, 0) + pause) ** -_COOLING)
