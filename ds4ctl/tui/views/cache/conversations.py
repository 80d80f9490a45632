"""The checkpoints grouped as conversations, by the requests that stored them and by their lineage."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ds4ctl.api.cache import CacheEntry
from ds4ctl.api.events import RequestEvent
from ds4ctl.api.status import product_name
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.requests.checkpoints import KINDS, stores_by_request

_RECENT_EVENTS = 5000
# A client sends a side request while its conversation is at work, so that has a turn soon afterwards.
_BESIDE_SECONDS = 600


class Owner(NamedTuple):
    """Whose text a checkpoint holds."""

    client: str | None = None
    conversation: str | None = None
    beside: str | None = None
    """For a side request, the conversation that it was sent beside."""


@dataclass(frozen=True)
class Conversation:
    end: CacheEntry
    """The checkpoint that its next turn would load."""
    files: Sequence[CacheEntry]
    """With those of its side requests, while they are folded under it."""
    owner: Owner
    is_shared: bool
    """Whether these are only starts that conversations can share, such as a system prompt."""
    sides: int

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def last_used(self) -> float:
        return max(map(used_at, self.files))


def used_at(file: CacheEntry) -> float:
    return file.last_used or file.created_at or 0


def side_requests(requests: Sequence[RequestEvent]) -> dict[str | None, str | None]:
    """Maps each conversation of one request, such as for a title, to its client's next longer one."""
    turns = Counter(request.conversation for request in requests)
    beside: dict[str | None, str | None] = {}
    next_turn: dict[str, RequestEvent] = {}
    for request in reversed(requests):
        if not (request.client and request.conversation):
            continue
        if turns[request.conversation] > 1 or request.follows:
            next_turn[request.client] = request
        elif (turn := next_turn.get(request.client)) and turn.started_at - request.time < _BESIDE_SECONDS:
            beside[request.conversation] = turn.conversation
    return beside


def read_owners(ledger: LedgerReader) -> dict[str, Owner]:
    events = ledger.events(_RECENT_EVENTS, KINDS)
    requests = [event for event in events if isinstance(event, RequestEvent)]
    stores, beside = stores_by_request(events), side_requests(requests)
    return {
        file: Owner(
            request.client and product_name(request.client),
            request.conversation,
            beside.get(request.conversation),
        )
        for request in requests
        for file in (request.file, *(store.file for store in stores.get(request.id, ())))
        if file
    }


def _chains(downwards: Sequence[CacheEntry]) -> list[tuple[list[CacheEntry], bool]]:
    """The files that extend one another, and whether they are a shared start."""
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
    return [(files, first in shared) for first, files in members.items()]


def group_files(
    downwards: Sequence[CacheEntry], owners: Mapping[str, Owner], opened: Collection[str | None] = ()
) -> dict[str, Conversation]:
    """Maps each file's name to its conversation. Every file must come after its parent.

    A side request counts as a part of the conversation beside it, unless that one is among the `opened`.
    """
    members: dict[str, list[CacheEntry]] = defaultdict(list)
    about: dict[str, tuple[Owner, bool]] = {}
    for files, is_shared in _chains(downwards):
        owner = next((owners[file.name] for file in reversed(files) if file.name in owners), Owner())
        key = f"shared by {owner.client}" if is_shared else owner.conversation or files[0].name
        members[key] += files
        about[key] = Owner(owner.client) if is_shared else owner, is_shared
    sides: dict[str | None, list[str]] = defaultdict(list)
    for key, (owner, _) in about.items():
        sides[owner.beside].append(key)
    conversations: dict[str, Conversation] = {}
    # The side requests come first, so that the conversation beside them can take their files over.
    for key in sorted(members, key=lambda key: not about[key][0].beside):
        own = members[key]
        folded = [] if key in opened else [file for side in sides[key] for file in members[side]]
        end = max(
            own, key=lambda file: (file.role == "live", file.role == "tip", used_at(file), file.tokens or 0)
        )
        conversation = Conversation(end, own + folded, *about[key], sides=len(sides[key]))
        conversations |= {file.name: conversation for file in conversation.files}
    return conversations
