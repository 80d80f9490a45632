"""Rebuilds a workload from the ledger, which holds no text and names no conversation.

Each request is tied to the earlier one whose text it starts with. A hit in memory, the agreement logged on a
miss, and checkpoints' names (digests of their texts) prove such a start. Whether it went on to match more, as
a larger cache would have shown, is guessed from its length. A wrong guess does not spread to later requests.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from ds4ctl.api.events import REMOVAL_KINDS, Event, RequestEvent, StoreEvent
from ds4ctl.cache.simulation.transcript import Transcript, Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest

KINDS = ("request", "store", *REMOVAL_KINDS)
_CANDIDATES = 64
_END_OF_TURN_TOKENS = 4
# A request that keeps less of a prompt than this is a branch beside it, and not its next turn.
_NEXT_TURN_SHARE = 0.8
_USUAL_GROWTH_TOKENS = 1000
_USUAL_OPENING_TOKENS = 16_000
_USUAL_PAUSE_SECONDS = 120
_NEW_BRANCHES = 0.05
_REWRITES = 0.15
_CONTRADICTED = 0.01


@dataclass(frozen=True)
class Replay:
    turns: list[WorkloadRequest]
    guessed: int
    """Requests that were taken to keep more of an earlier one than the ledger proves."""
    prefilled_tokens: int
    """What the server really prefilled."""


@dataclass(eq=False)
class _RebuiltRequest:
    number: int
    turn: WorkloadRequest
    text: Transcript
    files: dict[int, str]
    """The checkpoints that it is known to start with, by their tokens."""

    def is_continued_by(self, kept: int) -> bool:
        return kept >= max(self.text.opening - _END_OF_TURN_TOKENS, self.turn.prompt * _NEXT_TURN_SHARE)


@dataclass(frozen=True)
class _Clues:
    time: float
    prompt: int
    cached: int
    common: int | None
    files: dict[int, str]


def rebuild(events: Iterable[Event]) -> Replay:
    rebuilder = _Rebuilder()
    for event in events:
        if isinstance(event, RequestEvent):
            rebuilder.request(event)
        elif isinstance(event, StoreEvent):
            rebuilder.store(event)
        elif event.removes_file:
            rebuilder.on_disk.discard(event.file or "")
    return Replay(rebuilder.turns, rebuilder.guessed, rebuilder.prefilled)


class _Rebuilder:
    def __init__(self) -> None:
        self.turns: list[WorkloadRequest] = []
        self.guessed = self.prefilled = 0
        self.on_disk: set[str] = set()
        self._transcripts = Transcripts()
        # Requests that have had no next turn, newest first.
        self._tips: deque[_RebuiltRequest] = deque(maxlen=_CANDIDATES)
        self._owners: dict[str, _RebuiltRequest] = {}
        self._stores: list[StoreEvent] = []

    def store(self, event: StoreEvent) -> None:
        self.on_disk.add(event.file or "")
        if event.reason in ("cold", "continued"):
            self._stores.append(event)  # The request that caused this store enters the ledger later.
        elif event.file and event.tokens and (owner := self._ending_at(event.tokens)):
            owner.files[min(event.tokens, owner.text.tokens)] = event.file
            self._owners[event.file] = owner

    def _ending_at(self, tokens: int) -> _RebuiltRequest | None:
        return next((tip for tip in self._tips if abs(tip.text.tokens - tokens) <= _END_OF_TURN_TOKENS), None)

    def request(self, event: RequestEvent) -> None:
        prompt, cached = event.prompt_tokens, event.cached_tokens
        output, time = event.output_tokens or 0, event.started_at or event.time
        time = max(time, self.turns[-1].t) if self.turns else time
        stores, self._stores = [s for s in self._stores if (s.tokens or 0) <= prompt + output], []
        files = {store.tokens: store.file for store in stores if store.file and store.tokens}
        if event.file:
            files[cached] = event.file
        parent: _RebuiltRequest | None
        if event.source == "live" and self._tips:
            parent = self._ending_at(cached) or self._tips[0]
            kept = parent.text.tokens
        else:
            parent, kept = self._start(_Clues(time, prompt, cached, event.common_tokens, files))
        cuts = (store.tokens or 0 for store in stores if store.reason == "cold")
        system = next(cuts, parent.turn.system if parent and parent.turn.system <= kept else 0)
        number = len(self.turns)
        turn = WorkloadRequest(
            time, str(number), system, prompt, output, kept, follows=parent.number if parent else None
        )
        if parent and parent in self._tips and parent.is_continued_by(kept):
            self._tips.remove(parent)
            turn = turn._replace(conversation=parent.turn.conversation)
        inherited = {n: name for n, name in parent.files.items() if n <= kept} if parent else {}
        request = _RebuiltRequest(number, turn, self._transcripts.after(turn), inherited | files)
        self._tips.appendleft(request)
        self._owners.update(dict.fromkeys(files.values(), request))
        self.turns.append(turn)
        self.prefilled += prompt - cached

    def _start(self, clues: _Clues) -> tuple[_RebuiltRequest | None, int]:
        """The request that this one most likely starts with, and for how many tokens."""
        parent, proven = None, 0
        for tokens, name in sorted(clues.files.items()):
            if owner := self._owners.get(name):
                parent, proven = owner, tokens
        if clues.common and self._tips and clues.common >= proven:
            parent, proven = self._tips[0], clues.common
        if parent and parent is self._tips[0] and parent.is_continued_by(proven):
            return parent, proven
        if parent and proven >= parent.text.tokens and parent in self._tips:
            return parent, proven
        odds = {tip: self._likelihood(tip, clues, proven) for tip in self._tips}
        best = max(odds, key=odds.__getitem__, default=None)
        if not best or odds[best] < _NEW_BRANCHES * _density(clues.prompt - proven, _USUAL_OPENING_TOKENS):
            return parent, proven
        self.guessed += 1
        most = self._most_kept(best, clues)
        # A client that did not keep everything has most often changed just the last reply.
        return best, most if most == best.text.tokens else max(proven, min(most, best.turn.prompt))

    def _most_kept(self, tip: _RebuiltRequest, clues: _Clues) -> int:
        """The most tokens that the request can share with `tip`.

        Had it shared more, it would have hit a longer checkpoint, or saved one under the same name as `tip`.
        """
        # A checkpoint in common proves all the text before it, whatever an earlier wrong guess says.
        agreed = max(
            (tokens for tokens, name in clues.files.items() if tip.files.get(tokens) == name), default=0
        )
        limits = [
            tokens - 1
            for tokens, name in tip.files.items()
            if tokens > agreed and (tokens in clues.files or (tokens > clues.cached and name in self.on_disk))
        ]
        live, common = self._tips[0].text, clues.common
        is_past = common is not None and agreed <= common < min(live.tokens, tip.text.tokens)
        if common is not None and is_past and tip.text.key(common + 1) == live.key(common + 1):
            limits.append(common)
        return min(tip.text.tokens, clues.prompt, *limits)

    def _likelihood(self, tip: _RebuiltRequest, clues: _Clues, proven: int) -> float:
        most = self._most_kept(tip, clues)
        if most < proven or not tip.is_continued_by(most):
            return 0
        odds = _density(clues.prompt - tip.text.tokens, _USUAL_GROWTH_TOKENS)
        odds /= 1 + (clues.time - tip.turn.t) / _USUAL_PAUSE_SECONDS
        if most < tip.text.tokens:
            odds *= _REWRITES
        for tokens, name in clues.files.items():
            if tip.files.get(tokens) == name:
                odds /= 1 if tokens < tip.text.opening else _CONTRADICTED
            elif tokens <= tip.turn.prompt and (tokens in tip.files or name in self._owners):
                odds *= _CONTRADICTED
        return odds


def _density(value: float, median: float) -> float:
    return median / (abs(value) + median) ** 2
