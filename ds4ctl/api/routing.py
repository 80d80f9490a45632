"""What `route` answers."""

from msgspec import Struct


class RankedNode(Struct, frozen=True):
    name: str
    reusable_tokens: int
    score: float
    estimate: bool
    """Whether `reusable_tokens` is a guess."""
    healthy: bool | None
    """None, like `load`, if the node cannot be reached."""
    load: int | None
    explanation: str
