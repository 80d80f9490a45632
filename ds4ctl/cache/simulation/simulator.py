"""Replays a workload against a model of ds4-server's cache: one slot, V4 Flash file sizes, no time spent."""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ds4ctl.api.events import Event, EvictionEvent, RequestEvent, StoreEvent
from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.policy import Limits, Policy
from ds4ctl.cache.simulation.transcript import Excerpt, Transcript, Transcripts
from ds4ctl.cache.simulation.workload import WorkloadRequest
from ds4ctl.ds4.eviction import eviction_order, evicts_first
from ds4ctl.ds4.payload import payload_parts

POLICIES = ("original", "guard", "upstream", "lru", "lineage", "unlimited")
_MIN_TOKENS, _COLD_MAX, _CONTINUED_STEP, _TRIM, _ALIGN = 512, 30_000, 10_240, 32, 2048


@dataclass
class Outcome:
    requests: int = 0
    prompt_tokens: int = 0
    prefilled_tokens: int = 0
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
    turns: Iterable[WorkloadRequest], policy: str, limits: Limits, ledger: list[Event] | None = None
) -> Outcome:
    """`ledger` is given the events that a daemon would have recorded."""
    server, transcripts = _Server(policy, limits, ledger), Transcripts()
    for turn in turns:
        server.serve(turn, transcripts.after(turn))
    return server.outcome


def file_size(tokens: int) -> int:
    return 52 + 4 * tokens + sum(payload_parts(tokens).values())


class _Server:
    def __init__(self, policy: str, limits: Limits, ledger: list[Event] | None) -> None:
        self.outcome = Outcome()
        self._ledger = ledger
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
        self._now = 0.0

    def serve(self, turn: WorkloadRequest, text: Transcript) -> None:
        self._now, governor = turn.t, self._governor
        if governor:
            self._govern(governor)  # Guards have lapsed since the last request.
        live = self._live
        cached, hit = self._look_up(turn, text)
        self._live = text
        self.outcome.requests += 1
        self.outcome.prompt_tokens += turn.prompt
        self.outcome.prefilled_tokens += turn.prompt - cached
        # The governor acts between log lines that are seconds apart, so never between a save and a lookup.
        if governor:
            governor.served(cached, turn.prompt, 0, turn.t)
            self._govern(governor)
        first = cached // _CONTINUED_STEP * _CONTINUED_STEP + _CONTINUED_STEP
        saves = dict.fromkeys(range(first, text.tokens + 1, _CONTINUED_STEP), "continued")
        if not cached and turn.prompt <= _COLD_MAX:
            saves[_cold_cut(turn)] = "cold"
        for tokens, reason in sorted(saves.items()):
            self._store(text, tokens, reason)
            if governor:
                self._govern(governor)
        if governor:
            governor.served(cached, turn.prompt, turn.output, turn.t)
            self._govern(governor)
        if self._ledger is not None:
            source = "disk" if hit else "live" if cached else "cold"
            common = min(live.common(text), turn.prompt) if live and source != "live" else None
            self._record(
                hit,
                RequestEvent(
                    time=turn.t,
                    started_at=turn.t,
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
            if self._governor:
                self._governor.missed(live.tokens, turn.prompt, turn.t)
            self._store(live, live.tokens, "evict")
        # Past what the turn kept or shares, its text is new and no file can match.
        reach = min(max(turn.kept, turn.shared), turn.prompt)
        for at in range(bisect_right(self._lengths, reach) - 1, -1, -1):
            if file := self._files.get(text.key(self._lengths[at])):
                self._hit(file)
                return file.tokens, file
        return 0, None

    def _hit(self, file: _File) -> None:
        file.hits, file.last_used = file.hits + 1, self._now
        self.outcome.disk_hits += 1
        if self._governor:
            self._governor.lineage.nodes[str(file.key)].hits = file.hits
            self._governor.reached(str(file.key), file.tokens, self._now)

    def _store(self, text: Transcript, tokens: int, reason: str) -> None:
        key, size = text.key(tokens), file_size(tokens)
        # The two oldest rules write even a file that cannot fit.
        too_large = size * 1.01 > self._ceiling and self._rule not in ("original", "guard")
        if tokens < _MIN_TOKENS or key in self._files or too_large:
            return
        before = self._rule == "lru" or evicts_first(self._rule)
        if before:
            self._evict(self._ceiling - size, text, tokens)
        self._files[key] = _File(key, tokens, size, reason, self._now)
        self._record(self._files[key], StoreEvent(time=self._now, reason=reason))
        self._total += size
        self._files_of_length[tokens] += 1
        if self._files_of_length[tokens] == 1:
            insort(self._lengths, tokens)
        self.outcome.written_bytes += size
        self.outcome.peak_bytes = max(self.outcome.peak_bytes, self._total)
        if self._governor:
            name, now = str(key), self._now
            self._governor.add(LineageNode(name, Excerpt(text, tokens), tokens, size, reason, 0, now, now))
            self._governor.stored(name, tokens, reason, now)
        if not before:
            self._evict(self._ceiling, text, tokens)

    def _evict(self, target: float, text: Transcript, tokens: int) -> None:
        if self._total <= target:
            return

        def is_superseded(file: _File) -> bool:
            return file.tokens < tokens and text.key(file.tokens) == file.key

        if self._rule == "lru":
            order = iter(sorted(self._files.values(), key=lambda file: file.last_used))
        else:
            order = eviction_order(self._rule, self._files.values(), self._now, None, is_superseded)
        while self._total > target and (file := next(order, None)):
            self.outcome.evictions += 1
            self._delete(file)

    def _govern(self, governor: Policy) -> None:
        for victim in governor.victims(self._total, self._now):
            self.outcome.deletions += 1
            self._delete(self._files[int(victim.checkpoint.name)])

    def _delete(self, file: _File) -> None:
        self._record(file, EvictionEvent(time=self._now))
        del self._files[file.key]
        self._total -= file.size
        self._files_of_length[file.tokens] -= 1
        if not self._files_of_length[file.tokens]:
            self._lengths.remove(file.tokens)
        if self._governor:
            self._governor.remove(str(file.key))


def _cold_cut(turn: WorkloadRequest) -> int:
    if _MIN_TOKENS <= turn.system <= turn.prompt:
        return turn.system
    aligned = (turn.prompt - _TRIM) // _ALIGN * _ALIGN
    return aligned if aligned >= _MIN_TOKENS else turn.prompt
