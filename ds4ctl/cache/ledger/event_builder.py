"""Folds log records into ledger events and totals. The daemon, the dashboard and `report` all use this."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from ds4ctl.api import events as ev
from ds4ctl.api.events import Event
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.ledger.events import Totals
from ds4ctl.cache.ledger.excursions import BudgetWatch, Excursion
from ds4ctl.ds4.health import ENGINE_ERROR, EngineHealth, LongestGaps
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.requests import Request, RequestTracker

_LONGEST_MESSAGE = 300
_REMEMBERED_SIZES = 512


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


@dataclass
class EventBuilder:
    totals: Totals = field(default_factory=Totals)
    requests: RequestTracker = field(default_factory=RequestTracker)
    usage: BudgetWatch = field(default_factory=BudgetWatch)
    run: ServerBanner = field(default_factory=ServerBanner)
    health: EngineHealth = field(default_factory=EngineHealth)
    pace: LongestGaps = field(default_factory=LongestGaps)
    files: DirectoryIndex = field(default_factory=DirectoryIndex)
    """Names the files of lines that name none. With no directory, those stay unnamed."""
    supervised: bool = False
    """Whether the budget and the server's habits are known beforehand, rather than read from the log."""
    may_have_gaps: bool = False
    """Whether this may be a paste, in which a request can lack its `prompt start`. Totals leave those out."""
    _sizes: dict[int | None, int] = field(default_factory=dict)
    """Size by token count, for a hit on a file that no scan saw."""
    _last_error: str = ""

    def fold(self, records: Iterable[r.Record]) -> list[Event]:
        """The commonest records come first, and by exact type, since `report` reads millions."""
        events: list[Event] = []
        usage = self.usage
        for record in records:
            if isinstance(record, r.RequestLine):
                if usage.after_store or usage.current:
                    events += usage.pass_ended()
                requests = self.requests
                if type(record) is r.PrefillProgress or type(record) is r.Decoding:
                    requests.advance(record)
                    if self.health.failed_prefills:
                        self.health.request_line(record)
                else:
                    self._request_line(record, events)
                    self.health.request_line(record)
                if gap := requests.last_gap:
                    self.pace.note(record.time, gap)
                    requests.last_gap = 0
            elif type(record) is r.Stored:
                events += self._stored(record)
            elif type(record) is r.Evicted:
                events.append(self._evicted(record))
            elif type(record) is r.LiveMiss:
                events += self._missed(record)
            elif type(record) is r.Hit:
                events += self._hit(record)
            elif type(record) is r.Dropped:
                events += self._dropped(record)
            elif type(record) is not r.OtherLine and type(record) is not r.NonServerLine:
                events += self._other_events(record)
        return events

    def _request_line(self, line: r.RequestLine, events: list[Event]) -> None:
        if type(line) is r.PromptStart:
            events += self._start_request(line)
        elif type(line) is r.PromptDone and self.may_have_gaps and self._start_was_left_out(line):
            over = self.requests.start(r.PromptStart(line.time, "", line.cached, line.prompt))
            self.requests.advance(line)
            events += map(_request_event, over)
        elif request := self.requests.advance(line):
            events.append(_request_event(request))
        elif isinstance(line, (r.Aborted, r.Finished)) and line.error:
            events += self._other_events(r.Engine(line.time, line.error))

    def end_run(self) -> list[Event]:
        """The server is gone, and its open requests with it."""
        over = self.requests.abandon_all()
        self.requests, self.run, self.health = RequestTracker(), ServerBanner(), EngineHealth()
        return [*map(_request_event, over), *self.usage.pass_ended()]

    def _start_was_left_out(self, line: r.PromptDone) -> bool:
        misses = self.requests.misses
        is_awaited = misses[-1].prompt == line.prompt if misses else not self.totals.requests
        return is_awaited and self.requests.lacks_start(line)

    def _start_request(self, line: r.PromptStart) -> list[Event]:
        over = self.requests.start(line)
        totals, source = self.totals, self.requests.open[-1].source
        totals.requests += 1
        totals.prompt_tokens += line.prompt
        totals.cached_tokens += line.cached
        totals.live_hits += source == "live"
        totals.disk_tokens += line.cached if source == "disk" else 0
        self._last_error = ""
        return [*map(_request_event, over)] if over else []

    def _missed(self, line: r.LiveMiss) -> list[Event]:
        self.totals.live_misses += 1
        self.requests.expect(line)
        miss = ev.MissEvent(
            time=line.time, live_tokens=line.live, prompt_tokens=line.prompt, common_tokens=line.common
        )
        return [*self.usage.pass_ended(), miss]

    def _dropped(self, line: r.Dropped) -> list[Event]:
        events, known = self.usage.pass_ended(), self.files.find(line.file)
        self.files.explain(line.file)
        tokens, size = (known.header.tokens, known.size) if known and known.header else (None, None)
        self.usage.removed(line.time, size or 0)
        kind = ev.ReplacedEvent if line.how == "replaced" else ev.DiscardedEvent
        return [*events, kind(time=line.time, file=line.file, tokens=tokens, size=size, reason=line.reason)]

    def _hit(self, line: r.Hit) -> list[Event]:
        events, known = self.usage.pass_ended(), self.files.find(line.file)
        self.totals.disk_hits += 1
        self.requests.expect(line)
        size = known.size if known else self._sizes.get(line.tokens)
        events.append(
            ev.HitEvent(time=line.time, file=line.file, tokens=line.tokens, size=size, seconds=line.seconds)
        )
        if line.consumed:
            self.files.explain(line.file)
            self.usage.removed(line.time, size or 0)
            events.append(ev.ConsumedEvent(time=line.time, file=line.file, tokens=line.tokens, size=size))
        return events

    def _stored(self, line: r.Stored) -> list[Event]:
        file = self.files.claim_stored(line)
        size = file.size if file else line.size
        self.totals.stores += 1
        self.totals.stored_bytes += size or 0
        if size:
            self._sizes[line.tokens] = size
            if len(self._sizes) > _REMEMBERED_SIZES:
                del self._sizes[next(iter(self._sizes))]
        store = ev.StoreEvent(
            time=line.time,
            file=file.name if file else None,
            tokens=line.tokens,
            size=size,
            reason=line.reason,
            seconds=line.seconds,
        )
        added = 0 if file and self.files.was_measured(file) else size or 0
        return [*self.usage.stored(line.time, added, line.seconds or 0), store]

    def _evicted(self, line: r.Evicted) -> Event:
        file = self.files.claim_evicted(line)
        name, size = (file.name, file.size) if file else (line.file, line.size)
        self.totals.evictions += 1
        # Every server evicts at start-up, so that says nothing about the order of its later passes.
        if self.run.url or self.run.ctx is None:
            self.usage.evicted(line.time, size or 0)
        else:
            self.usage.removed(line.time, size or 0)
        return ev.EvictionEvent(time=line.time, file=name, tokens=line.tokens, size=size, hits=line.hits)

    def _other_events(self, line: r.Record) -> list[Event]:
        run, message = self.run, line.text[:_LONGEST_MESSAGE]
        match line:
            case r.Engine():
                self.health.engine_line(message)
                if message != self._last_error and ENGINE_ERROR.search(message):
                    self._last_error = message
                    return [ev.EngineErrorEvent(time=line.time, message=message)]
            case r.StoreFailed():
                kind = ev.StoreSkippedEvent if line.skipped else ev.StoreFailedEvent
                return [kind(time=line.time, message=message)]
            case r.LoadFailed():
                return [ev.LoadFailedEvent(time=line.time, file=line.file, message=line.error)]
            case r.Loaded():
                events = self.end_run()
                self.run = ServerBanner(line.ctx, line.backend)
                return events
            case r.CacheBanner():
                self._read_banner(line)
            case r.Batching():
                run.slots = self.requests.slots = line.slots
            case r.Listening():
                run.url = line.url
                return [ev.ListeningEvent(time=line.time, **asdict(run))]
        return []

    def _read_banner(self, banner: r.CacheBanner) -> None:
        run, usage = self.run, self.usage
        usage.use_directory(banner.time, banner.dir)
        run.cache_dir, run.budget_bytes, run.decays_hits = banner.dir, banner.budget, banner.decays_hits
        run.min_tokens, run.cold_max, run.continued = banner.min_tokens, banner.cold_max, banner.continued
        if not self.supervised:
            usage.set_budget(banner.budget)
            # A banner without hit decay is from a server that stores first, and that may spare fresh files.
            usage.evicts_first = None if banner.decays_hits else False
            usage.spares_fresh_files = not banner.decays_hits
            if banner.budget and not usage.spares_fresh_files:
                usage.removed(banner.time, max(usage.level - banner.budget, 0))

    def to_json(self) -> dict[str, Any]:
        parts = {
            name: asdict(getattr(self, name))
            for name in ("totals", "requests", "usage", "run", "health", "pace")
        }
        return {**parts, "sizes": list(self._sizes.items()), "last_error": self._last_error}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "EventBuilder":
        requests, usage = saved["requests"], saved["usage"]
        return cls(
            totals=Totals(**saved["totals"]),
            requests=RequestTracker(
                requests["slots"],
                [Request(**fields) for fields in requests["open"]],
                [r.Hit(**fields) for fields in requests["hits"]],
                [r.LiveMiss(**fields) for fields in requests["misses"]],
            ),
            usage=BudgetWatch(**{**usage, "current": usage["current"] and Excursion(**usage["current"])}),
            run=ServerBanner(**saved["run"]),
            health=EngineHealth(**saved.get("health", {})),
            pace=LongestGaps(**saved.get("pace", {})),
            _sizes=dict(saved["sizes"]),
            _last_error=saved["last_error"],
        )


def _request_event(request: Request) -> Event:
    return ev.RequestEvent(
        time=request.updated_at,
        file=request.file,
        tokens=request.prompt_tokens,
        started_at=request.started_at,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.cached_tokens,
        source=request.source,
        live_tokens=request.live_tokens,
        common_tokens=request.common_tokens,
        load_seconds=request.load_seconds,
        prefilled_tokens=request.prefilled_tokens,
        prefill_seconds=request.prefill_seconds,
        prefill_speed=request.prefill_speed,
        output_tokens=request.output_tokens,
        decode_speed=request.decode_speed,
        seconds=request.seconds,
        outcome=request.outcome,
        error=request.error,
    )
