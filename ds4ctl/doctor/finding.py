"""A finding, and what must be known of the server to word its remedy."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    id: str
    summary: str
    evidence: tuple[str, ...]
    seconds_lost: float | None
    remedy: str


@dataclass(frozen=True)
class Setup:
    """None is unknown."""

    managed: bool = False
    """Whether ds4ctl runs this server, so that a remedy is a ds4ctl command and not a flag."""
    governed: bool = False
    eviction: str | None = None
    """The server's own rule, as in `Traits`."""
    backend: str | None = None
    ctx: int | None = None
    slots: int = 1
    has_cache: bool | None = None
    budget: int | None = None
    cold_max: int | None = None
    continued: int | None = None


def costliest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Those of unknown cost come last, in the order given."""
    return sorted(findings, key=lambda each: 1 if each.seconds_lost is None else -each.seconds_lost)
