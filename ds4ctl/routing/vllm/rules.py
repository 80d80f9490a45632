"""The three scoring rules, as pure functions of what a node holds of one prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import ceil, lcm

TIER_WEIGHTS = {"gpu": 1.0, "cpu": 0.8}
WHOLE_PREFIX_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
# These keep no state of the decoder's prefix.
UNCACHED_KINDS = ("encoder_only_attention", "cross_attention")

# The (group, tier) pairs in which a node holds one block.
Held = frozenset[tuple[int, str]]


@dataclass(frozen=True)
class Group:
    """An attention group. What neither the registry nor an event has said is None."""

    number: int
    kind: str | None = None
    window: int | None = None
    block_size: int | None = None

    @property
    def is_full(self) -> bool:
        return self.kind in WHOLE_PREFIX_KINDS or (self.kind is None and not self.window)

    @property
    def label(self) -> str:
        return "full" if self.is_full else f"window {self.window}" if self.window else str(self.kind)


def groups_of(windows: Sequence[int] | None, learned: Mapping[int, Group]) -> list[Group]:
    """The groups that a hit needs: the registry's if it has the model, or else those seen in events."""
    if windows is None:
        seen = [group for _, group in sorted(learned.items()) if group.kind not in UNCACHED_KINDS]
        return seen or [Group(0)]
    return [
        Group(
            number,
            "sliding_window" if window else "full_attention",
            window or None,
            learned[number].block_size if number in learned else None,
        )
        for number, window in enumerate(windows)
    ]


@dataclass(frozen=True)
class Match:
    """What a node holds of each block of a prompt, from the first. Later blocks are not held."""

    blocks: Sequence[Held]
    block_size: int
    prompt_tokens: int

    def size(self, group: Group) -> int:
        return group.block_size or self.block_size

    def step(self, group: Group) -> int:
        """A group's blocks can be seen only where they end together with one of the prompt's."""
        return lcm(self.size(group), self.block_size)

    def holding(self, group: Group) -> list[bool]:
        """Whether the group holds the block that ends at each step."""
        stride = self.step(group) // self.block_size
        visible = self.blocks[stride - 1 :: stride]
        holds = {held: any(number == group.number for number, _ in held) for held in set(visible)}
        return [holds[held] for held in visible]

    def resumable(self, group: Group) -> list[int]:
        """The lengths, in tokens and rising, from which this group lets the engine go on."""
        size, step = self.size(group), self.step(group)
        # Mamba needs its last state only, and that is the least that any other kind could need.
        reach = ceil((group.window - 1) / size) * size if group.window else size
        lengths, lacking = [], 0
        for position, holds in enumerate(self.holding(group), 1):
            length = position * step
            lacking = lacking if holds else length
            if lacking and group.is_full:
                break
            if not lacking or lacking <= length - reach:
                lengths.append(length)
        return lengths

    def is_estimate(self, groups: Sequence[Group]) -> bool:
        return any(
            self.size(group) != self.block_size
            or not (group.is_full or (group.window and group.kind in (*WINDOW_KINDS, None)))
            for group in groups
        )


def reusable(match: Match, groups: Sequence[Group]) -> int:
    """Tokens that the engine would reuse. It always computes the last token again."""
    agreed = set.intersection(*(set(match.resumable(group)) for group in groups))
    return max((length for length in agreed if length < match.prompt_tokens), default=0)


def _weight(blocks: Sequence[Held]) -> float:
    best = {held: max((TIER_WEIGHTS.get(tier, 1.0) for _, tier in held), default=0.0) for held in set(blocks)}
    return sum((best[held] for held in blocks), 0.0)


def longest_prefix(match: Match) -> float:
    """Leading blocks held in any group, each at the weight of its best tier."""
    return _weight(list(takewhile(bool, match.blocks)))


def hybrid_model(match: Match, groups: Sequence[Group]) -> float:
    """The prefix in the full groups, times 0.3 + 0.7 x the share of useful groups held at its end."""
    end = min((max(match.resumable(group), default=0) for group in groups if group.is_full), default=0)
    useful = [group for group in groups if group.is_full or match.prompt_tokens > (group.window or 0)]
    if not end:
        return 0.0
    held = sum(group.is_full or end - end % match.step(group) in match.resumable(group) for group in useful)
    return _weight(match.blocks[: end // match.block_size]) * (0.3 + 0.7 * held / len(useful))


def coverage(match: Match, groups: Sequence[Group]) -> str:
    parts = []
    for group in groups:
        held, wanted = sum(match.holding(group)), match.prompt_tokens // match.step(group)
        parts.append(f"group {group.number} ({group.label}) holds {held} of {wanted} blocks")
    return ", ".join(parts)
