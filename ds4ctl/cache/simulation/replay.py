"""Rebuilds a workload from the ledger, which holds no text.

Each request is tied to the last one of its conversation. The proxy tells how much of that it kept. Without
it, the limits come from hits in memory, the agreement logged on a miss, and checkpoints' names, which are
digests of their texts.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ds4ctl.api.events import (
    GUESS,
    REMOVAL_KINDS,
    DeletionEvent,
    Event,
    EvictionEvent,
    RequestEvent,
    StoreEvent,
)
from ds4ctl.cache.simulation.transcript import Transcript, Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.proxy.journal import Change

KINDS = ("request", "store", *REMOVAL_KINDS)
_END_OF_TURN_TOKENS = 4
_RECENT_REQUESTS = 64
# The ledger does not name the policy. A governor was at work from this long before its first deletion to
# this long after its last.
_GOVERNED_SECONDS = 60


@dataclass(frozen=True)
class Replay:
    turns: list[WorkloadRequest]
    guessed: int
    """Requests whose conversation the proxy did not name."""
    prefilled_tokens: int
    """What the server really prefilled."""


@dataclass(eq=False)
class _RebuiltRequest:
    number: int
    turn: WorkloadRequest
    text: Transcript
    files: dict[int, str]
    """The checkpoints that it is known to start with, by their tokens."""


def rebuild(events: Sequence[Event]) -> Replay:
    """A request that has no conversation is taken to begin one."""
    rebuilder = _Rebuilder()
    deletions = [each.time for each in events if isinstance(each, DeletionEvent) and each.by == "governor"]
    governed_from = min(deletions, default=math.inf) - _GOVERNED_SECONDS
    governed_until = max(deletions, default=-math.inf) + _GOVERNED_SECONDS
    for event in events:
        if isinstance(event, RequestEvent):
            rebuilder.request(event)
        elif isinstance(event, StoreEvent):
            rebuilder.store(event)
        elif event.removes_file:
            rebuilder.on_disk.discard(event.file or "")
            if isinstance(event, EvictionEvent) and governed_from < event.time < governed_until:
                rebuilder.is_late = True
    return Replay(rebuilder.turns, rebuilder.guessed, rebuilder.prefilled)


class _Rebuilder:
    def __init__(self) -> None:
        self.turns: list[WorkloadRequest] = []
        self.guessed = self.prefilled = 0
        self.on_disk: set[str] = set()
        self.is_late = False
        """Whether the server has evicted for the coming request, although a governor was at work."""
        self._transcripts = Transcripts()
        self._recent: deque[_RebuiltRequest] = deque(maxlen=_RECENT_REQUESTS)
        """Newest first."""
        self._last_of: dict[str, _RebuiltRequest] = {}
        self._owners: dict[str, _RebuiltRequest] = {}
        self._stores: list[StoreEvent] = []

    def store(self, event: StoreEvent) -> None:
        self.on_disk.add(event.file or "")
        if self.is_late and event.reason == "evict" and self.turns:
            # Room for the conversation in memory had to be made during its own request.
            self.turns[-1], self.is_late = self.turns[-1]._replace(outran_governor=True), False
        if event.reason in ("cold", "continued"):
            self._stores.append(event)  # The request that caused this store enters the ledger later.
        elif event.file and event.tokens and (owner := self._ending_at(event.tokens)):
            owner.files[min(event.tokens, owner.text.tokens)] = event.file
            self._owners[event.file] = owner

    def _ending_at(self, tokens: int) -> _RebuiltRequest | None:
        return next((r for r in self._recent if abs(r.text.tokens - tokens) <= _END_OF_TURN_TOKENS), None)

    def request(self, event: RequestEvent) -> None:
        prompt, cached = event.prompt_tokens, event.cached_tokens
        output, time = event.output_tokens or 0, event.started_at or event.time
        time = max(time, self.turns[-1].t) if self.turns else time
        stores, self._stores = [s for s in self._stores if (s.tokens or 0) <= prompt + output], []
        files = {store.tokens: store.file for store in stores if store.file and store.tokens}
        if event.file:
            files[cached] = event.file
        parent, kept = self._start(event, files)
        cuts = (store.tokens or 0 for store in stores if store.reason == "cold")
        system = next(cuts, parent.turn.system if parent and parent.turn.system <= kept else 0)
        number = len(self.turns)
        name, follows = event.conversation or str(number), parent.number if parent else None
        loaded = cached if event.file else 0
        turn = WorkloadRequest(time, name, system, prompt, output, kept, 0, follows, loaded, self.is_late)
        self.is_late = False
        inherited = {n: name for n, name in parent.files.items() if n <= kept} if parent else {}
        request = _RebuiltRequest(number, turn, self._transcripts.after(turn), inherited | files)
        self._recent.appendleft(request)
        self._last_of[name] = request
        self.guessed += name.startswith(GUESS)
        self._owners.update(dict.fromkeys(files.values(), request))
        self.turns.append(turn)
        self.prefilled += prompt - cached

    def _start(self, event: RequestEvent, files: dict[int, str]) -> tuple[_RebuiltRequest | None, int]:
        """The request that this one starts with, and for how many tokens."""
        last = self._last_of.get(event.conversation or "")
        parent = self._ending_at(event.cached_tokens) if event.cached_tokens else None
        if event.source == "live" and (parent := parent or last):
            return parent, parent.text.tokens
        proven = event.cached_tokens if parent else 0
        for tokens, name in sorted(files.items()):
            if owner := self._owners.get(name):
                parent, proven = owner, tokens
        if event.common_tokens and self._recent and event.common_tokens >= proven:
            parent, proven = self._recent[0], event.common_tokens
        if parent and proven >= parent.text.tokens - _END_OF_TURN_TOKENS and not event.request_id:
            return parent, proven  # This is proof, and its conversation is only a guess.
        if not last or event.change in (Change.SYSTEM, Change.TOOLS, Change.HISTORY):
            return parent, proven
        most = self._most_kept(last, event, files)
        # A client that did not keep everything has most often changed just the last reply.
        if most < last.text.tokens or event.change in (Change.REPLY, Change.REPEATED):
            most = min(most, last.turn.prompt)
        return (last, most) if most >= proven else (parent, proven)

    def _most_kept(self, last: _RebuiltRequest, event: RequestEvent, files: dict[int, str]) -> int:
        """The most tokens that the request can share with `last`.

        Had it shared more, it would have hit a longer checkpoint, or saved one under the same name.
        """
        # A checkpoint in common proves all the text before it, whatever an earlier wrong guess says.
        agreed = max((tokens for tokens, name in files.items() if last.files.get(tokens) == name), default=0)
        limits = [
            tokens - 1
            for tokens, name in last.files.items()
            if tokens > agreed
            and (tokens in files or (tokens > event.cached_tokens and name in self.on_disk))
        ]
        live, common = self._recent[0].text, event.common_tokens
        is_past = common is not None and agreed <= common < min(live.tokens, last.text.tokens)
        if common is not None and is_past and last.text.key(common + 1) == live.key(common + 1):
            limits.append(common)
        return min(last.text.tokens, event.prompt_tokens, *limits)
