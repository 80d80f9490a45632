"""A finding as `doctor`, `report` and `status` give it."""

from msgspec import Struct


class SettingChange(Struct, frozen=True):
    """The two arguments of the `ds4ctl config set` that applies a remedy."""

    key: str
    value: str


class Finding(Struct, frozen=True):
    id: str
    summary: str
    evidence: tuple[str, ...]
    seconds_lost: float | None
    remedy: str
    change: SettingChange | None = None
    """None unless the remedy is one of this node's settings."""
    last_seen: float | None = None
    """When it last happened. None if it is a state and not an event, or if the log gives no time."""
    is_minor: bool = False
    """Whether it has cost too little to need attention."""


class ClosedFinding(Struct, frozen=True):
    id: str
    time: float
    reason: str
    """A sentence."""
