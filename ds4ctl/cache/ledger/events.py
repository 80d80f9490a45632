"""The ledger's entries. Their kinds and fields are listed in docs/events.md."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ds4ctl.api.events import KINDS as KINDS
from ds4ctl.api.events import decode_event

if TYPE_CHECKING:
    from ds4ctl.api.events import Event as Event
else:

    class Event:  # BRIDGE: the old constructor. Import from ds4ctl.api.events.
        def __new__(cls, time, kind, file=None, tokens=None, size=None, detail=None):
            fields = {"time": time, "kind": kind, "file": file, "tokens": tokens, "size": size}
            return decode_event(fields | (detail or {}))


@dataclass(slots=True)
class Totals:  # BRIDGE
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
