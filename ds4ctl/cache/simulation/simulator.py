"""Replays a workload against a model of ds4-server's cache, which has one slot.

A cold checkpoint is cut when nothing is cached and the prompt is within the cold limit. A continued one falls
at each multiple of the interval, rounded up to 2,048, but in a prefill only where a chunk ends too. The
conversation in memory is saved before the disk is searched. The governor acts after all other stores.
"""

import math
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ds4ctl.api.events import GUESS, DeletionEvent, Event, EvictionEvent, RequestEvent, StoreEvent
from ds4ctl.cache.eviction.conversation import ServedRequest
from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.policy import Limits, Policy
from ds4ctl.cache.simulation.transcript import Excerpt, Transcript, Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.ds4.eviction import eviction_order, evicts_first
from ds4ctl.ds4.payload import payload_parts
from ds4ctl.ds4.save_schedule import SaveSchedule

QueueAt = Callable[[float], Sequence[str]]

POLICIES = ("original", "guard", "upstream", "lru", "lineage", "unlimited")


def _flash_payload_bytes(tokens: int) -> int:
    return sum(payload_parts(tokens).values())


@dataclass(frozen=True)
class ServerModel:
    """When the server saves, and how large its files are. The default is V4 Flash with no flags."""

    schedule: SaveSchedule = field(default_factory=SaveSchedule)
    payload_bytes: Callable[[int], int] = _flash_payload_bytes
    consumes_hits: bool = False
    """Whether a hit deletes a file that is longer than the cold limit."""
    prefill_speed: float = math.inf
    decode_speed: float = math.inf

    def seconds_to_reach(self, tokens: int, cached: int, prompt: int) -> float:
        return (min(tokens, prompt) - cached) / self.prefill_speed + max(
            tokens - prompt, 0
        ) / self.decode_speed

    def file_size(self, tokens: int) -> int:
        return 52 + 4 * tokens + self.payload_bytes(tokens)


DEFAULT_MODEL = ServerModel()


@dataclass
class Outcome:
    requests: int = 0
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
    new_tokens: int = 0
    """Prompt tokens that no earlier request held. No cache can prefill fewer."""
    stores: int = 0
    written_bytes: int = 0
    peak_bytes: int = 0
    disk_hits: int = 0
    evictions: int = 0
    """By the server."""
    deletions: int = 0
    """By the governor."""


@dataclass(slots=True, eq=False)
class _File:
    key: int
    tokens: int
    size: int
    reason: str
    last_used: float
    hits: int = 0


def simulate(
    turns: Iterable[WorkloadRequest],
    policy: str,
    limits: Limits,
    ledger: list[Event] | None = None,
    model: ServerModel = DEFAULT_MODEL,
) -> Outcome:
    """`ledger` is given the events that a daemon would have recorded."""
    server, transcripts = ModelledServer(policy, limits, model, ledger), Transcripts()
    requests = [(turn, transcripts.after(turn)) for turn in turns]
    server.last_loads = {text.key(turn.loaded): turn.t for turn, text in requests if turn.loaded}
    for turn, text in requests:
        server.serve(turn, text)
    return server.outcome


class ModelledServer:
    def __init__(
        self, policy: str, limits: Limits, model: ServerModel, ledger: list[Event] | None = None
    ) -> None:
        self.outcome = Outcome()
        self.last_loads: dict[int, float] = {}
        """In rebuilt history: when the server last really loaded each file."""
        self._model, self._ledger = model, ledger
        self._governor = Policy(limits) if policy == "lineage" else None
        # Under the governor, today's server is the backstop.
        self._rule = "upstream" if self._governor else policy
        overdraft = limits.overdraft if self._governor else 0
        self._ceiling = float("inf") if policy == "unlimited" else limits.budget + overdraft
        self._files: dict[int, _File] = {}
        self._lengths: list[int] = []
        self._files_of_length: Counter[int] = Counter()
        self._total = 0
        self._live: Transcript | None = None
        self.now = 0.0
        self._queue_at: QueueAt | None = None
        self._shared_seen, self._is_late = 0, False
        self._tokens_of: dict[str, int] = {}

    def serve(self, turn: WorkloadRequest, text: Transcript, queue_at: QueueAt | None = None) -> None:
        """`queue_at` stands for the proxy, which tells the governor of the requests that wait."""
        self.now, self._queue_at = turn.t, queue_at
        self._govern()  # Guards have lapsed since the last request.
        live, self._is_late = self._live, turn.outran_governor
        cached, hit = self._look_up(turn, text)
        self._live = text
        self.outcome.requests += 1
        self.outcome.prompt_tokens += turn.prompt
        self.outcome.prefilled_tokens += turn.prompt - cached
        shared = min(turn.shared, turn.prompt)
        self.outcome.new_tokens += turn.prompt - max(text.kept, min(shared, self._shared_seen))
        self._shared_seen = max(self._shared_seen, shared)
        before, self._tokens_of[turn.conversation] = self._tokens_of.get(turn.conversation), text.tokens
        # Without the proxy, the governor hears of no rewrite, and of a conversation only after its request.
        is_guess = turn.conversation.startswith(GUESS)
        name = GUESS if is_guess else turn.conversation
        is_rewrite = None if before is None or is_guess else text.kept < before
        # The governor waits from the miss to the end of the lookup, so this is its first chance to act.
        request = ServedRequest(name, str(hit.key) if hit else None, cached, turn.prompt, 0, is_rewrite)
        for tokens, reason in self._model.schedule.saves(cached, turn.prompt, turn.output, turn.system):
            self._govern(request)
            self.now = turn.t + self._model.seconds_to_reach(tokens, cached, turn.prompt)
            if self._store(text, tokens, reason):
                request = request._replace(file=str(text.key(tokens)))
        self._govern(request)
        self.now = turn.t + self._model.seconds_to_reach(text.tokens, cached, turn.prompt)
        if self._governor:
            self._governor.served(request._replace(conversation=turn.conversation, output_tokens=turn.output))
            self._govern()
        if self._ledger is not None:
            source = "disk" if hit else "live" if cached else "cold"
            common = min(live.common(text), turn.prompt) if live and source != "live" else None
            self._record(
                hit,
                RequestEvent(
                    time=turn.t,
                    started_at=turn.t,
                    conversation=turn.conversation,
                    request_id=str(self.outcome.requests),
                    prompt_tokens=turn.prompt,
                    cached_tokens=cached,
                    output_tokens=turn.output,
                    source=source,
                    common_tokens=common,
                ),
            )

    def _record(self, file: _File | None, event: Event) -> None:
        if self._ledger is not None:
            if file:
                event.file, event.tokens = str(file.key), file.tokens
            self._ledger.append(event)

    def _look_up(self, turn: WorkloadRequest, text: Transcript) -> tuple[int, _File | None]:
        if (live := self._live) and live.tokens:
            if live.tokens <= turn.prompt and text.key(live.tokens) == live.key(live.tokens):
                return live.tokens, None
            self._store(live, live.tokens, "evict")
        # Past what the turn kept or shares, its text is new and no file can match.
        reach = min(max(turn.kept, turn.shared), turn.prompt)
        for at in range(bisect_right(self._lengths, reach) - 1, -1, -1):
            if file := self._files.get(text.key(self._lengths[at])):
                self._hit(file)
                return file.tokens, file
        return 0, None

    def _stamp(self, key: int) -> float:
        """Equal files of one second are evicted in the directory's order. A later load shows which stayed."""
        has_stayed = self._rule == "upstream" and self.last_loads.get(key, -math.inf) > self.now
        return self.now + 1 if has_stayed else self.now

    def _hit(self, file: _File) -> None:
        file.hits, file.last_used = file.hits + 1, self._stamp(file.key)
        self.outcome.disk_hits += 1
        if self._governor:
            node = self._governor.lineage.nodes[str(file.key)]
            node.hits, node.active_at = file.hits, self.now
        if self._model.consumes_hits and 0 < self._model.schedule.cold_max < file.tokens:
            self._delete(file)

    def _store(self, text: Transcript, tokens: int, reason: str) -> bool:
        """Whether a file was written."""
        key, size = text.key(tokens), self._model.file_size(tokens)
        # The two oldest rules write even a file that cannot fit.
        too_large = size * 1.01 > self._ceiling and self._rule not in ("original", "guard")
        if tokens < self._model.schedule.min_tokens or key in self._files or too_large:
            return False
        before = self._rule == "lru" or evicts_first(self._rule)
        if before:
            self._evict(self._ceiling - size, text, tokens)
        self._files[key] = _File(key, tokens, size, reason, self._stamp(key))
        self._record(self._files[key], StoreEvent(time=self.now, reason=reason))
        self._total += size
        self._files_of_length[tokens] += 1
        if self._files_of_length[tokens] == 1:
            insort(self._lengths, tokens)
        self.outcome.stores += 1
        self.outcome.written_bytes += size
        self.outcome.peak_bytes = max(self.outcome.peak_bytes, self._total)
        if self._governor:
            name, now = str(key), self.now
            self._governor.add(LineageNode(name, Excerpt(text, tokens), tokens, size, reason, 0, now, now))
            if reason == "evict":
                self._governor.left_memory(name, tokens)
        if not before:
            self._evict(self._ceiling, text, tokens)
        return True

    def _evict(self, target: float, text: Transcript, tokens: int) -> None:
        if self._total <= target:
            return

        def is_superseded(file: _File) -> bool:
            return file.tokens < tokens and text.key(file.tokens) == file.key

        if self._rule == "lru":
            order = iter(sorted(self._files.values(), key=lambda file: file.last_used))
        else:
            order = eviction_order(self._rule, self._files.values(), self.now, None, is_superseded)
        while self._total > target and (file := next(order, None)):
            self.outcome.evictions += 1
            self._delete(file)

    def _govern(self, *running: ServedRequest) -> None:
        if self._is_late or not (governor := self._governor):
            return
        governor.set_open(running, self._queue_at(self.now) if self._queue_at else ())
        for victim in governor.victims(self._total, self.now):
            self.outcome.deletions += 1
            deletion = DeletionEvent(time=self.now, reason=victim.reason, by="governor")
            self._delete(self._files[int(victim.checkpoint.name)], deletion)

    def _delete(self, file: _File, event: Event | None = None) -> None:
        self._record(file, event or EvictionEvent(time=self.now))
        del self._files[file.key]
        self._total -= file.size
        self._files_of_length[file.tokens] -= 1
        if not self._files_of_length[file.tokens]:
            self._lengths.remove(file.tokens)
        if self._governor:
            self._governor.lineage.remove(str(file.key))
