"""How nodes rank for a request, and what is known of a vLLM node."""

from msgspec import Struct, field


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


class BlockGroup(Struct, frozen=True):
    group: int
    kind: str | None
    window: int | None
    block_size: int | None
    blocks: int
    coverage: float | None


class Skipped(Struct, frozen=True):
    """Messages and blocks that did not reach the index."""

    malformed: int = 0
    unknown_events: int = 0
    unknown_parent: int = 0
    over_limit: int = 0


class VllmStatus(Struct, frozen=True):
    kind: str = "vllm"
    reachable: bool = False
    connected: bool = False
    error: str | None = None
    replay: bool | None = None
    index: str | None = None
    """`whole` or `partial`, or None until the node has sent anything."""
    blocks: int = 0
    tiers: dict[str, int] = field(default_factory=dict)
    groups: list[BlockGroup] = field(default_factory=list)
    partial_evictions: int = 0
    batches: int = 0
    gaps: int = 0
    restarts: int = 0
    skipped: Skipped = Skipped()
