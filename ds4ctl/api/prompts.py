"""What `prompt count` and `prompt check` answer."""

from msgspec import Struct, field


class PartCount(Struct, frozen=True):
    kind: str
    """`template`, `tool` or `message`."""
    index: int | None
    name: str
    label: str
    tokens: int


class TokenCount(Struct, frozen=True):
    tokens: int
    estimate: bool
    margin: int | None
    """By how many tokens the figure can be off. None if that is unknown, as for a sample."""
    api: str | None
    """None for plain text."""
    size: int = field(name="bytes")
    parts: list[PartCount] | None
    notes: list[str]


class DivergingText(Struct, frozen=True):
    both: str
    checkpoint: str
    request: str


class NearestCheckpoint(Struct, frozen=True):
    """The checkpoint that shares most with a prompt, and why the prompt cannot use it."""

    name: str
    tokens: int
    common_bytes: int
    offset: int | None
    where: str | None
    cause: str | None
    explanation: str
    remedy: str | None
    unusable: str | None
    text: DivergingText | None


class PromptCheck(TokenCount, frozen=True):
    ctx: int | None
    fits: bool | None
    dir: str | None
    checkpoint: str | None
    cached_tokens: int | None
    prefill_tokens: int
    prefill_speed: float | None
    prefill_seconds: float | None
    nearest: NearestCheckpoint | None
