"""A finding as `doctor`, `report` and `status` give it."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    id: str
    summary: str
    evidence: tuple[str, ...]
    seconds_lost: float | None
    remedy: str
