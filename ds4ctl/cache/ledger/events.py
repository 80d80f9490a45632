"""The ledger's entries. Their kinds and fields are listed in docs/events.md."""

from dataclasses import dataclass, field
from typing import Any

KINDS = (
    "request",
    "miss",
    "hit",
    "store",
    "store-skipped",
    "store-failed",
    "load-failed",
    "eviction",
    "consumed",
    "discarded",
    "replaced",
    "deletion",
    "restored",
    "released",
    "excursion-start",
    "excursion",
    "engine-error",
    "listening",
    "server",
    "policy",
    "notice",
    "alert",
)


@dataclass(slots=True)
class Event:
    time: float
    kind: str
    file: str | None = None
    tokens: int | None = None
    size: int | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    id: int | None = None

    def to_json(self) -> dict[str, Any]:
        common = {"id": self.id, "time": self.time, "kind": self.kind, "file": self.file}
        return {**common, "tokens": self.tokens, "size": self.size, **self.detail}


@dataclass(slots=True)
class Totals:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    stores: int = 0
    disk_hits: int = 0
    live_misses: int = 0
    evictions: int = 0
    live_hits: int = 0
    disk_tokens: int = 0
    stored_bytes: int = 0
    deletions: int = 0
