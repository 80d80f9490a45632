"""Which checkpoints the requests that wait for the server will load."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol

from ds4ctl.cache.eviction.lineage import LineageNode


class Match(Enum):
    NONE = auto()
    ALL_BUT_THE_END = auto()
    """The checkpoint's last reply may have been rewritten, so its parent may be loaded in its place."""
    WHOLE = auto()


class QueuedRequest(Protocol):
    def match(self, checkpoint: LineageNode) -> Match:
        """How much of the checkpoint's text the prompt starts with."""


def place_in_queue(queue: Sequence[QueuedRequest], checkpoint: LineageNode) -> int | None:
    """The place of the first request that may load this checkpoint. The server loads the longest match."""
    for place, request in enumerate(queue):
        if request.match(checkpoint) is not Match.NONE and not _has_longer_match(request, checkpoint):
            return place
    return None


def _has_longer_match(request: QueuedRequest, checkpoint: LineageNode) -> bool:
    for child in checkpoint.children.values():
        match = request.match(child)
        if match is Match.WHOLE:
            return True
        # A match further on proves the end of the child.
        if match is Match.ALL_BUT_THE_END and any(
            request.match(later) is not Match.NONE for later in child.children.values()
        ):
            return True
    return False
