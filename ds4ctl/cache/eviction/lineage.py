"""Which checkpoint is a prefix of which, from digests of their texts."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

BLOCK = 4096
_STEP = 64
# A branch is dead when a newer one agrees with this much of it: the client rewrote its end and went on.
_REWRITTEN_SHARE = 0.8


class TextDigests(Protocol):
    """A checkpoint's text, known only by digests. Equal digests mean equal texts from the start."""

    length: int
    blocks: Sequence[int]
    """Item k is the digest of the first k blocks."""
    whole: int
    opening: int | None
    """The digest up to the model's first turn, which identifies a conversation. None for a shorter text."""

    def digest(self, length: int) -> int | None:
        """The digest of the first `length` bytes. None if they can no longer be read."""


@dataclass(slots=True, eq=False)
class LineageNode:
    name: str
    text: TextDigests
    tokens: int
    size: int
    reason: str
    hits: int
    created_at: float
    active_at: float
    """When its conversation was last served, whether from this checkpoint or from memory."""
    hit_at: float = 0
    reply_tokens: int = 0
    """The length of the reply that it ends with. 0 if it ends with none, or the log does not say."""
    parent: "LineageNode | None" = None
    children: dict[str, "LineageNode"] = field(default_factory=dict)


class Lineage:
    def __init__(self) -> None:
        self.nodes: dict[str, LineageNode] = {}
        self.roots: dict[str, LineageNode] = {}
        # By the digest of the last whole block: the steps in the next one at which texts end. Thousands can
        # end in one block, and this spares a digest for each of their lengths.
        self._steps: dict[int, Counter[int]] = {}
        self._step_digests: dict[str, int] = {}
        # By the digest up to the last whole step, then by length, then by the digest of the whole text.
        # Two files can hold one text, under names that differ in case. The first is then the parent.
        self._endings: dict[int, dict[int, dict[int, list[LineageNode]]]] = {}
        # Texts that start with the same blocks are neighbours here.
        self._sorted: list[LineageNode] = []
        self._longest = 0

    def add(self, node: LineageNode) -> None:
        """Adding the shortest texts first is quickest, because the longest so far can have no children."""
        if node.name in self.nodes:
            self.remove(node.name)
        text = node.text
        node.parent, node.children = self._longest_prefix(text), {}
        siblings = node.parent.children if node.parent else self.roots
        if text.length < self._longest:
            for other in self._starting_like(text, siblings):
                if other.parent is node.parent and _extends(other.text, text):
                    node.children[other.name] = siblings.pop(other.name)
                    other.parent = node
        siblings[node.name] = self.nodes[node.name] = node
        insort(self._sorted, node, key=_order)
        self._longest = max(self._longest, text.length)
        step = text.length - text.length % _STEP
        self._steps.setdefault(text.blocks[-1], Counter())[step] += 1
        key = self._step_digests[node.name] = text.digest(step) or text.blocks[-1]
        by_length = self._endings.setdefault(key, {})
        by_length.setdefault(text.length, {}).setdefault(text.whole, []).append(node)

    def remove(self, name: str) -> None:
        node = self.nodes.pop(name)
        text = node.text
        del self._sorted[bisect_left(self._sorted, _order(node), key=_order)]
        del (node.parent.children if node.parent else self.roots)[name]
        self._steps[text.blocks[-1]] -= Counter([text.length - text.length % _STEP])
        if not self._steps[text.blocks[-1]]:
            del self._steps[text.blocks[-1]]
        key = self._step_digests.pop(name)
        by_length = self._endings[key]
        same_text = by_length[text.length][text.whole]
        same_text.remove(node)
        new_parent = same_text[0] if same_text else node.parent
        (new_parent.children if new_parent else self.roots).update(node.children)
        for child in node.children.values():
            child.parent = new_parent
        if not same_text:
            del by_length[text.length][text.whole]
            if not by_length[text.length]:
                del by_length[text.length]
            if not by_length:
                del self._endings[key]

    def _starting_like(self, text: TextDigests, siblings: dict[str, LineageNode]) -> Iterable[LineageNode]:
        """The shorter of two lists that each hold every sibling that extends the text."""
        blocks = tuple(text.blocks)
        first = bisect_left(self._sorted, (blocks, ""), key=_order)
        last = bisect_left(self._sorted, ((*blocks[:-1], blocks[-1] + 1), ""), first, key=_order)
        return self._sorted[first:last] if last - first < len(siblings) else list(siblings.values())

    def _longest_prefix(self, text: TextDigests) -> LineageNode | None:
        for block in reversed(text.blocks):
            for step in sorted(self._steps.get(block, ()), reverse=True):
                key = text.digest(step) if step < text.length else None
                by_length = {} if key is None else self._endings.get(key, {})
                for length in sorted(by_length, reverse=True):
                    digest = text.digest(length) if length < text.length else None
                    if digest is not None and (found := by_length[length].get(digest)):
                        return found[0]
        return None

    def dead_branches(self, live: Sequence[LineageNode] = ()) -> set[LineageNode]:
        """The last checkpoints of branches that their conversations have left.

        `live` are the checkpoints that the conversations in the server's memory continue from.
        """
        conversations: dict[int, list[LineageNode]] = {}
        for node in self.nodes.values():
            if not node.children and node.text.opening is not None and node not in live:
                conversations.setdefault(node.text.opening, []).append(node)
        dead = set()
        for opening, ends in conversations.items():
            newer = [node for node in live if node.text.opening == opening]
            if len(ends) + len(newer) == 1:
                continue
            travelled = {block for node in newer for block in node.text.blocks}
            for end in sorted(ends, key=lambda node: (node.active_at, node.created_at), reverse=True):
                blocks = end.text.blocks
                if blocks[int(end.text.length * _REWRITTEN_SHARE) // BLOCK] in travelled:
                    dead.add(end)
                else:
                    travelled.update(blocks)
        return dead


def _order(node: LineageNode) -> tuple[tuple[int, ...], str]:
    return tuple(node.text.blocks), node.name


def _extends(longer: TextDigests, text: TextDigests) -> bool:
    last = len(text.blocks) - 1
    if longer.length <= text.length or longer.blocks[last] != text.blocks[last]:
        return False
    return longer.digest(text.length) == text.whole
