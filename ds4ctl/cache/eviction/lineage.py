"""Which checkpoint is a prefix of which, from digests of their texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

BLOCK = 4096
# A branch is dead when a newer one agrees with this much of it: the client rewrote its end and went on.
_REWRITTEN_SHARE = 0.8
_REMEMBERED_REMOVALS = 1024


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
    """When the server last loaded or saved it, or a longer checkpoint that has gone."""
    is_claimed: bool = False
    """Whether a conversation that the proxy named has ended here or further on."""
    parent: "LineageNode | None" = None
    children: dict[str, "LineageNode"] = field(default_factory=dict)


class Lineage:
    def __init__(self) -> None:
        self.nodes: dict[str, LineageNode] = {}
        self.roots: dict[str, LineageNode] = {}
        # The lengths of the texts that end in each block, by the digest of the blocks before it.
        self._lengths: dict[int, Counter[int]] = {}
        # Two files can hold one text, under names that differ in case. The first is then the parent.
        self._by_digest: dict[int | None, list[LineageNode]] = {}
        self._longest = 0
        # The parent that a checkpoint had when one of the two was removed.
        self._fallbacks: dict[str, str] = {}

    def add(self, node: LineageNode) -> None:
        """Adding the shortest texts first is quickest, because the longest so far can have no children."""
        if node.name in self.nodes:
            self.remove(node.name)
        self._fallbacks.pop(node.name, None)
        text = node.text
        node.parent, node.children = self._longest_prefix(text), {}
        siblings = node.parent.children if node.parent else self.roots
        if text.length < self._longest:
            for other in [other for other in siblings.values() if _extends(other.text, text)]:
                node.children[other.name] = siblings.pop(other.name)
                other.parent = node
        siblings[node.name] = self.nodes[node.name] = node
        self._longest = max(self._longest, text.length)
        self._lengths.setdefault(text.blocks[-1], Counter())[text.length] += 1
        self._by_digest.setdefault(text.whole, []).append(node)

    def remove(self, name: str) -> None:
        node = self.nodes.pop(name)
        text = node.text
        del (node.parent.children if node.parent else self.roots)[name]
        self._lengths[text.blocks[-1]] -= Counter([text.length])
        if not self._lengths[text.blocks[-1]]:
            del self._lengths[text.blocks[-1]]
        same_text = self._by_digest[text.whole]
        same_text.remove(node)
        if not same_text:
            del self._by_digest[text.whole]
        new_parent = same_text[0] if same_text else node.parent
        (new_parent.children if new_parent else self.roots).update(node.children)
        for child in node.children.values():
            child.parent = new_parent
        if node.parent:
            node.parent.active_at = max(node.parent.active_at, node.active_at)
            node.parent.is_claimed |= node.is_claimed
            self._fallbacks[name] = node.parent.name
        else:
            # A shared system prompt is soon stored again, and then serves those that have lost their files.
            self._fallbacks.update(dict.fromkeys(node.children, name))
        while len(self._fallbacks) > _REMEMBERED_REMOVALS:
            del self._fallbacks[next(iter(self._fallbacks))]

    def nearest(self, name: str | None) -> LineageNode | None:
        """The checkpoint of this name or, if it has gone, its nearest ancestor."""
        while name and name not in self.nodes:
            name = self._fallbacks.get(name)
        return self.nodes[name] if name else None

    def claim(self, name: str | None) -> None:
        if node := self.nearest(name):
            node.is_claimed = True

    def _longest_prefix(self, text: TextDigests) -> LineageNode | None:
        for block in reversed(text.blocks):
            for length in sorted(self._lengths.get(block, ()), reverse=True):
                if length < text.length and (found := self._by_digest.get(text.digest(length))):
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


def _extends(longer: TextDigests, text: TextDigests) -> bool:
    last = len(text.blocks) - 1
    if text.opening not in (None, longer.opening):
        return False
    if longer.length <= text.length or longer.blocks[last] != text.blocks[last]:
        return False
    return longer.digest(text.length) == text.whole
