"""The checkpoints grouped as conversations, each with the client that sent it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ds4ctl.api.cache import CacheEntry
from ds4ctl.api.events import RequestEvent
from ds4ctl.api.status import product_name
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.requests.checkpoints import KINDS, stores_by_request

_RECENT_EVENTS = 5000


@dataclass(frozen=True)
class Conversation:
    end: CacheEntry
    """The checkpoint that its next turn would load."""
    files: Sequence[CacheEntry]
    size: int
    last_used: float
    is_shared: bool
    """Whether this is only a start that conversations can share, such as a system prompt."""

    def client(self, clients: Mapping[str, str]) -> str | None:
        """A shared start has the client that last stored or loaded it."""
        named = (clients.get(file.name) for file in (self.end, *reversed(self.files)))
        return next(filter(None, named), None)


def used_at(file: CacheEntry) -> float:
    return file.last_used or file.created_at or 0


def group_files(downwards: Sequence[CacheEntry]) -> dict[str, Conversation]:
    """Maps each file's name to its conversation. Every file must come after its parent."""
    ends_below = Counter[str | None]()
    for file in reversed(downwards):
        ends_below[file.name] = ends_below[file.name] or int(file.role in ("live", "tip"))
        ends_below[file.parent] += ends_below[file.name]
    shared = {file.name for file in downwards if file.role == "anchor" or ends_below[file.name] > 1}
    firsts: dict[str, str] = {}
    members: dict[str, list[CacheEntry]] = defaultdict(list)
    for file in downwards:
        parent = file.parent or ""
        joins_parent = parent in firsts and (parent in shared) == (file.name in shared)
        firsts[file.name] = firsts[parent] if joins_parent else file.name
        members[firsts[file.name]].append(file)
    conversations = {
        first: Conversation(
            end=max(files, key=lambda file: (file.role in ("live", "tip"), file.tokens or 0)),
            files=files,
            size=sum(file.size for file in files),
            last_used=max(map(used_at, files)),
            is_shared=first in shared,
        )
        for first, files in members.items()
    }
    return {name: conversations[first] for name, first in firsts.items()}


def read_clients(ledger: LedgerReader) -> dict[str, str]:
    events = ledger.events(_RECENT_EVENTS, KINDS)
    stores = stores_by_request(events)
    return {
        file: product_name(request.client)
        for request in events
        if isinstance(request, RequestEvent) and request.client
        for file in (request.file, *(store.file for store in stores.get(request.id, ())))
        if file
    }
