"""Folds log records into ledger events and totals. The daemon, the dashboard and `report` all use this."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

import msgspec

from ds4ctl.api import events as ev
from ds4ctl.api.events import LOG_ENDED, Event
from ds4ctl.api.status import RunningRequest, Totals
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.ds4.failures import Cause
from ds4ctl.ds4.health import ENGINE_ERROR, EngineHealth, LongestGaps, is_peer_failure
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.phrases import failure_reported_by_others, refused_prompt
from ds4ctl.ds4.log.placement import WeightPlacement
from ds4ctl.ledger.excursions import BudgetWatch
from ds4ctl.requests.join import Join
from ds4ctl.requests.matching import READ_LAG
from ds4ctl.requests.reply_watch import ReplyWatch
from ds4ctl.requests.run_watch import RunWatch
from ds4ctl.requests.tracker import WENT_AWAY, RequestTracker

_LONGEST_MESSAGE = 300
_REMEMBERED_SIZES = 512
_LEAST_SILENCE_SECONDS, _MOST_SILENCE_SECONDS = 2, 60


@dataclass
class ServerBanner:
    """What the server said about itself when it started."""

    ctx: int | None = None
    backend: str | None = None
    cache_dir: str | None = None
    budget_bytes: int | None = None
    min_tokens: int | None = None
    cold_max: int | None = None
    continued: int | None = None
    decays_hits: bool | None = None
    slots: int = 1
    url: str | None = None
    prefill_chunk: int | None = None


class BuilderState(msgspec.Struct, kw_only=True):
    """An `EventBuilder` as the database keeps it. The names of its fields, and of theirs, are stored."""

    totals: Totals
    requests: RequestTracker
    usage: BudgetWatch
    banner: ServerBanner = msgspec.field(name="run")
    health: EngineHealth = msgspec.field(default_factory=EngineHealth)
    gaps: LongestGaps = msgspec.field(default_factory=LongestGaps, name="pace")
    replies: ReplyWatch = msgspec.field(default_factory=ReplyWatch)
    sizes: list[tuple[int | None, int]]
    last_error: str


@dataclass
class EventBuilder:
    totals: Totals = field(default_factory=Totals)
    requests: RequestTracker = field(default_factory=RequestTracker)
    usage: BudgetWatch = field(default_factory=BudgetWatch)
    banner: ServerBanner = field(default_factory=ServerBanner)
    health: EngineHealth = field(default_factory=EngineHealth)
    gaps: LongestGaps = field(default_factory=LongestGaps)
    replies: ReplyWatch = field(default_factory=ReplyWatch)
    join: Join = field(default_factory=Join)
    index: DirectoryIndex = field(default_factory=DirectoryIndex)
    """Finds the file that a line is about, if the line names none. With no directory, it finds nothing."""
    supervised: bool = False
    """Whether the budget and the eviction rule are known beforehand, and are not read from the log."""
    may_have_gaps: bool = False
    """Whether this may be a paste, in which a request can lack its `prompt start`. Totals leave those out."""
    sizes: dict[int | None, int] = field(default_factory=dict)
    """Size by token count, for a hit on a file that no scan saw."""
    _runs: RunWatch = field(default_factory=RunWatch)
    _placement: WeightPlacement = field(default_factory=WeightPlacement)
    last_error: str = ""
    woke_at: float = -math.inf
    """A silence that spans a sleep says nothing of the server's pace."""

    def configure(self, budget: int | None, eviction_rule: str | None, overdraft: int) -> None:
        """With no budget, the server is someone else's, and only its log tells of its settings."""
        self.supervised, self.may_have_gaps = budget is not None, budget is None
        if self.supervised:
            self.usage.configure(budget, eviction_rule, overdraft)

    def fold(self, records: Iterable[r.Record]) -> list[Event]:
        events: list[Event] = []
        if self.join.state.pending:
            records = list(records)
            self.join.expect_starts(each.time for each in records if isinstance(each, r.PromptStart))
        for record in records:
            if self.join.starts and isinstance(record, r.PromptStart):
                self.join.starts.popleft()
            if self.join.state.ended:
                events += self._proxied(record.time - READ_LAG)
            if not self.supervised and (ending := self._runs.advance(record)):
                if ending.cause == Cause.CRASH:
                    events += self.end_run()
                events.append(ending)
            self.join.note_line(record, self.requests)
            events += self._events_of(record)
        return events

    def _proxied(self, until: float) -> list[Event]:
        events = list(self.join.take_proxied(until))
        for event in events:
            self.health.answered(event.status)
        return [*events]

    @property
    def _telling_silence(self) -> float:
        """After this many seconds with no line, the server has dropped a request whose client left."""
        return min(max(1.5 * self.gaps.longest, _LEAST_SILENCE_SECONDS), _MOST_SILENCE_SECONDS)

    def catch_up(self, now: float) -> list[Event]:
        """What only the journal tells. Call it once the log has been read to its end."""
        return [*self.join.give_up(self.requests, now, self._telling_silence), *self._proxied(math.inf)]

    def running(self, now: float) -> list[RunningRequest]:
        return self.join.running(self.requests, now, self._telling_silence)

    def _events_of(self, line: r.Record) -> list[Event]:
        match line:
            case r.RequestLine():
                troubles = self.replies.advance(line, self.requests.slots, self.banner.ctx)
                return [*self.usage.pass_ended(), *troubles, *self._request_line(line)]
            case r.Stored():
                self.replies.note_store(line)
                return self._stored(line)
            case r.Evicted():
                return [self._evicted(line)]
            case r.LiveMiss():
                return self._missed(line)
            case r.Hit():
                return self._hit(line)
            case r.Dropped():
                return self._dropped(line)
            case r.Engine():
                self._placement.note(line.text)
                return self._engine_message(line.time, line.text)
            case r.NonServerLine() if message := failure_reported_by_others(line.text):
                return [ev.EngineErrorEvent(time=line.time, message=message[:_LONGEST_MESSAGE])]
            case r.NonServerLine() if refusal := refused_prompt(line.text):
                return [ev.EngineErrorEvent(time=line.time, message=refusal[0])]
            case r.OtherLine():
                return self.replies.note(line)
            case r.Undelivered():
                self.requests.note_undelivered(line)
                self.replies.note_undelivered(line)
            case r.StoreFailed() | r.LoadFailed() if is_peer_failure(line.text):
                return self._engine_message(line.time, line.text)
            case r.StoreFailed():
                kind = ev.StoreSkippedEvent if line.skipped else ev.StoreFailedEvent
                return [kind(time=line.time, message=line.text[:_LONGEST_MESSAGE])]
            case r.LoadFailed():
                return [ev.LoadFailedEvent(time=line.time, file=line.file, message=line.error)]
            case r.Loaded():
                events = self.end_run()
                self.banner = ServerBanner(line.ctx, line.backend, prefill_chunk=line.prefill_chunk)
                return events
            case r.CacheBanner():
                self._read_cache_banner(line)
            case r.Batching():
                self.banner.slots = self.requests.slots = line.slots
            case r.Listening():
                self.join.on_listening(line.time)
                self.banner.url, self.requests.context_tokens = line.url, 0
                card, self._placement = self._placement.card_without_weights, WeightPlacement()
                return [ev.ListeningEvent(time=line.time, card_without_weights=card, **asdict(self.banner))]
        return []

    def _request_line(self, line: r.RequestLine) -> list[Event]:
        requests = self.requests
        events: list[Event] = []
        ended = []
        if isinstance(line, r.PromptStart):
            ended = self._start_request(line)
        elif isinstance(line, r.PromptDone) and self.may_have_gaps and self._start_was_left_out(line):
            ended = requests.start(r.PromptStart(line.time, "", line.cached, line.prompt))
            requests.advance(line)
        elif request := requests.advance(line):
            ended = [request]
        elif isinstance(line, r.Finished) and line.error and self.may_have_gaps:
            ended = [requests.from_last_line(line)]
        elif isinstance(line, (r.Aborted, r.Finished)) and line.error:
            events = self._engine_message(line.time, line.error)
        self.health.request_line(line)
        if requests.last_gap:
            if line.time - requests.last_gap > self.woke_at:
                self.gaps.note(line.time, requests.last_gap)
            requests.last_gap = 0
        return [*events, *self.join.records(ended, requests)] if ended else events

    def end_run(self, error: str = WENT_AWAY) -> list[Event]:
        """The server is gone, and its open requests with it."""
        ended, troubles = self.requests.abandon_all(), self.replies.abandon_all()
        records = self.join.records(ended, self.requests)
        for record in records:
            record.error = record.error or error
        self.replies = ReplyWatch()
        self.requests, self.banner, self.health = RequestTracker(), ServerBanner(), EngineHealth()
        return [*troubles, *records, *self.usage.pass_ended()]

    def end_log(self) -> list[Event]:
        """No more lines will come."""
        ending = self._runs.end_log()
        return [*self.end_run(LOG_ENDED), *([ending] if ending else [])]

    def _start_was_left_out(self, line: r.PromptDone) -> bool:
        misses = self.requests.misses
        is_awaited = misses[-1].prompt == line.prompt if misses else not self.totals.requests
        return is_awaited and self.requests.lacks_start(line)

    def _start_request(self, line: r.PromptStart) -> list[RunningRequest]:
        ended = self.requests.start(line)
        totals, source = self.totals, self.requests.open[-1].source
        totals.requests += 1
        totals.prompt_tokens += line.prompt
        totals.cached_tokens += line.cached
        if source == "live":
            totals.live_hits += 1
        elif source == "disk":
            totals.disk_tokens += line.cached
        self.last_error = ""
        return ended

    def _missed(self, line: r.LiveMiss) -> list[Event]:
        self.totals.live_misses += 1
        self.requests.expect(line)
        miss = ev.MissEvent(
            time=line.time,
            live_tokens=line.live,
            prompt_tokens=line.prompt,
            common_tokens=line.common,
            images_differ=isinstance(line, r.ImageMiss),
        )
        return [*self.usage.pass_ended(), miss]

    def _dropped(self, line: r.Dropped) -> list[Event]:
        events, known = self.usage.pass_ended(), self.index.find(line.file)
        self.index.mark_explained(line.file)
        tokens, size = (known.header.tokens, known.size) if known and known.header else (None, None)
        self.usage.removed(line.time, size or 0)
        kind = ev.ReplacedEvent if line.how == "replaced" else ev.DiscardedEvent
        return [*events, kind(time=line.time, file=line.file, tokens=tokens, size=size, reason=line.reason)]

    def _hit(self, line: r.Hit) -> list[Event]:
        events, known = self.usage.pass_ended(), self.index.find(line.file)
        self.totals.disk_hits += 1
        self.requests.expect(line)
        size = known.size if known else self.sizes.get(line.tokens)
        events.append(
            ev.HitEvent(time=line.time, file=line.file, tokens=line.tokens, size=size, seconds=line.seconds)
        )
        if line.consumed:
            self.index.mark_explained(line.file)
            self.usage.removed(line.time, size or 0)
            events.append(ev.ConsumedEvent(time=line.time, file=line.file, tokens=line.tokens, size=size))
        return events

    def _stored(self, line: r.Stored) -> list[Event]:
        file = self.index.claim_stored(line)
        size = file.size if file else line.size
        self.totals.stores += 1
        self.totals.stored_bytes += size or 0
        if size:
            self.sizes[line.tokens] = size
            if len(self.sizes) > _REMEMBERED_SIZES:
                del self.sizes[next(iter(self.sizes))]
        store = ev.StoreEvent(
            time=line.time,
            file=file.name if file else None,
            tokens=line.tokens,
            size=size,
            reason=line.reason,
            seconds=line.seconds,
        )
        added = 0 if file and self.index.was_measured(file) else size or 0
        return [*self.usage.stored(line.time, added, line.seconds or 0), store]

    def _evicted(self, line: r.Evicted) -> Event:
        file = self.index.claim_evicted(line)
        name, size = (file.name, file.size) if file else (line.file, line.size)
        self.totals.evictions += 1
        # Every server evicts at start-up, so an eviction then does not show whether it evicts before a store.
        if self.banner.url or self.banner.ctx is None:
            self.usage.evicted(line.time, size or 0)
        else:
            self.usage.removed(line.time, size or 0)
        return ev.EvictionEvent(time=line.time, file=name, tokens=line.tokens, size=size, hits=line.hits)

    def _engine_message(self, time: float, text: str) -> list[Event]:
        message = text[:_LONGEST_MESSAGE]
        self.health.engine_line(message)
        if message == self.last_error or not (ENGINE_ERROR.search(message) or is_peer_failure(message)):
            return []
        self.last_error = message
        return [ev.EngineErrorEvent(time=time, message=message)]

    def _read_cache_banner(self, line: r.CacheBanner) -> None:
        banner, usage = self.banner, self.usage
        usage.on_directory_logged(line.time, line.dir)
        banner.cache_dir, banner.budget_bytes, banner.decays_hits = line.dir, line.budget, line.decays_hits
        banner.min_tokens, banner.cold_max, banner.continued = line.min_tokens, line.cold_max, line.continued
        if not self.supervised:
            usage.configure_from_banner(line.time, line.budget, line.decays_hits)

    def state(self) -> BuilderState:
        saved = {name: getattr(self, name) for name in BuilderState.__struct_fields__}
        return BuilderState(**{**saved, "sizes": list(self.sizes.items())})

    @classmethod
    def from_state(cls, saved: BuilderState) -> "EventBuilder":
        return cls(**{**msgspec.structs.asdict(saved), "sizes": dict(saved.sizes)})
