"""The checkpoints grouped as conversations, each with the client that sent it."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ds4ctl.api.cache import CacheEntry
from ds4ctl.api.events import Event, HitEvent, ProxiedEvent, RequestEvent, StoreEvent
from ds4ctl.ledger.reader import LedgerReader

_RECENT_EVENTS = 5000
# The log's stamps are whole seconds, and the proxy sees a reply end a moment before or after the log does.
_SECONDS_EARLIER, _SECONDS_LATER = 0.5, 2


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
    return clients_by_file(ledger.events(_RECENT_EVENTS, kinds=("request", "proxied", "store", "hit")))


def clients_by_file(events: Iterable[Event]) -> dict[str, str]:
    """Only the proxy knows the client, and only the log the file, so their requests are paired by time."""
    events = list(events)
    answers = deque(event for event in events if isinstance(event, ProxiedEvent) and event.status == 200)
    clients: dict[str, str] = {}
    files: list[str] = []
    client = None
    for event in events:
        match event:
            case StoreEvent(file=str(name), reason="evict" | "shutdown"):
                # This saves the conversation of the request before.
                if client:
                    clients[name] = client
            case StoreEvent(file=str(name)) | HitEvent(file=str(name)):
                files.append(name)
            case RequestEvent():
                while answers and answers[0].time < event.time - _SECONDS_EARLIER:
                    answers.popleft()
                has_answer = answers and answers[0].time < event.time + _SECONDS_LATER
                client = answers.popleft().client if has_answer and not event.is_verification else None
                if client:
                    client = client.partition("/")[0]
                    clients |= dict.fromkeys(files, client)
                files.clear()
    return clients
