"""Turns ledger events into turns, and passes both to the detectors. It holds no finding of its own."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from ds4ctl.api import events as ev
from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.doctor.checkpoints import Checkpoints, Removal
from ds4ctl.doctor.context import Context, Diagnosis, PendingMiss
from ds4ctl.doctor.conversations import Conversations
from ds4ctl.doctor.counts import Charge, Period, StampStyle, WindowedCounts
from ds4ctl.doctor.cures import CureWatch
from ds4ctl.doctor.detectors import BLAME_ORDER, DETECTORS
from ds4ctl.doctor.detectors.engine import EngineFailures
from ds4ctl.doctor.reply_troubles import ReplyTroubles
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import LEAST_LOSS, Classification, Turn
from ds4ctl.units import counted

_EXCERPT_TURNS = 4
_SLOW_PREFILL_SECONDS = 10
_SLOW_WAIT_SECONDS = 3
_SLOW_REPLY_SECONDS = 60
_LONG_PROMPT_TOKENS = 8192


class Analyzer:
    def __init__(self, window: float | None = None, closes: bool = False) -> None:
        """With a window, in seconds, older events cease to count.

        With `closes`, a finding that is cured is left out. The report of a log tells all that happened in it.
        """
        self._closes = closes
        self._cures = {kind: CureWatch() for kind in DETECTORS if closes and kind.closes_when_quiet}
        self._context = Context(WindowedCounts(window))
        self._detectors = {kind: kind(self._context) for kind in DETECTORS}
        self._checkpoints = Checkpoints()
        self._engine_failures = EngineFailures(self._context.counts)
        self._context.conversations = Conversations(self._is_on_disk)
        self._cache_dir: str | None = None
        self._reply_troubles = ReplyTroubles()
        self._turns = 0
        self.revised: deque[tuple[ev.RequestEvent, float]] = deque(maxlen=64)
        """Requests whose `cause` has been changed in place, each with the change in its `seconds_lost`."""

    @property
    def setup(self) -> ServerSetup:
        """The server's setup as its log shows it."""
        return self._context.setup

    @property
    def is_excerpt(self) -> bool:
        """Whether there have been too few turns for a pattern to show."""
        return self._turns <= _EXCERPT_TURNS

    def analyze(self, event: ev.Event) -> ev.Event:
        """Returns the event, or for a request a copy that has its `cause` and `seconds_lost`."""
        if isinstance(event, ev.RequestEvent):
            event = self._on_request(event)
        else:
            self._engine_failures.on_event(event)
            self._update_context(event)
        for detector in self._detectors.values():
            detector.on_event(event)
        if isinstance(event, (ev.RequestEvent, ev.StoreEvent)):
            self._close_cured(event)
        return event

    def _close_cured(self, event: ev.Event) -> None:
        for kind, watch in self._cures.items():
            detector, sighting = self._detectors[kind], self._context.counts.last_sighting(kind.id)
            is_request = isinstance(event, ev.RequestEvent)
            if sighting > watch.last_sighting:
                if is_request:
                    watch.on_sighting(sighting)
            elif detector.shows_cure(event):
                was_cured = watch.is_cured
                watch.quiet += 1
                if watch.is_cured and not was_cured:
                    chances = counted(watch.quiet, event.kind)
                    detector.close(event.time, f"It did not come back in the next {chances}.")

    def analyze_all(self, events: Iterable[ev.Event]) -> None:
        """For callers that want only the findings."""
        for event in events:
            self.analyze(event)

    def finish(self) -> None:
        """The log has ended, so judge the misses and suspicions for which no more evidence will come."""
        misses = self._context.misses
        if self.is_excerpt or len(misses) > 1:
            while misses:
                self._on_miss_without_request(misses.pop(0))
        if self.is_excerpt:
            for classification in self._context.conversations.take_likely_rewrites():
                self._diagnose(classification, None)

    def findings(
        self, now: float | None = None, setup: ServerSetup | None = None, stamps: StampStyle | None = None
    ) -> list[Finding]:
        """The findings in the window that ends at `now`. Remedies are worded for `setup`."""
        period = self._context.counts.total(now)
        if period is None:
            return []
        totals = {detector: detector.total_counts(period) for detector in self._detectors.values()}
        found = (
            detector.finding(totals[detector], period, setup or self.setup, stamps or StampStyle())
            for detector in sorted(totals, key=lambda each: (not each.is_breakage, -totals[each].tokens))
        )
        remedied = self._remedied(period, setup or self.setup)
        return costliest_first(finding for finding in found if finding and finding.id not in remedied)

    def _remedied(self, period: Period, setup: ServerSetup) -> dict[str, ClosedFinding]:
        closed = {}
        for detector in self._detectors.values() if self._closes else ():
            counts = period.findings[detector.id]
            if counts.count and (reason := detector.remedy_in_place(counts, setup)):
                closed[detector.id] = ClosedFinding(detector.id, counts.last_seen or period.last, reason)
        return closed

    def closed(self, setup: ServerSetup) -> list[ClosedFinding]:
        """The findings that were open, and are not."""
        period, still_open = (
            self._context.counts.total(None),
            {each.id for each in self.findings(setup=setup)},
        )
        closed = self._context.closed | (self._remedied(period, setup) if period else {})
        return [each for each in closed.values() if each.id not in still_open]

    def _update_context(self, event: ev.Event) -> None:
        context, misses = self._context, self._context.misses
        match event:
            case ev.MissEvent():
                misses.append(PendingMiss(event))
                if len(misses) > self.setup.slots + 2:
                    self._on_miss_without_request(misses.pop(0))
            case ev.StoreEvent():
                self._on_store(event)
            case ev.HitEvent():
                self._note_disk_cache()
                if misses:
                    misses[-1].hit_tokens = event.tokens
            case ev.LoadFailedEvent() | ev.DiscardedEvent(reason="corrupt") if misses:
                misses[-1].load_failed = True
            case ev.DeletionEvent(by="operator"):
                pass  # The operator chose this loss, so it is no finding.
            case ev.EvictionEvent() | ev.ConsumedEvent() | ev.DeletionEvent():
                self._on_removal(event)
            case ev.ListeningEvent():
                self._on_cache_change(event)
                context.setup = ServerSetup.from_banner(event)
                misses.clear()
                context.conversations.on_restart()
                context.counts.at(event.time)
            case ev.StallEvent() | ev.ToolCallEvent():
                self._reply_troubles.add(event)
            case ev.PolicyEvent(policy="lineage"):
                self._checkpoints.forget_losses()

    def _on_cache_change(self, banner: ev.ListeningEvent) -> None:
        if self._cache_dir and banner.cache_dir and banner.cache_dir != self._cache_dir:
            # Another model has another cache, and the old one's files could not have served its requests.
            self._checkpoints = Checkpoints()
            self._context.conversations = Conversations(self._is_on_disk)
        elif self.setup.budget and (banner.budget_bytes or 0) > self.setup.budget:
            self._checkpoints.forget_losses()
        self._cache_dir = banner.cache_dir or self._cache_dir

    def _is_on_disk(self, tokens: int) -> bool | None:
        return False if self.setup.has_cache is False else self._checkpoints.is_on_disk(tokens)

    def _note_disk_cache(self) -> None:
        if not self.setup.has_cache:
            self._context.setup = replace(self.setup, has_cache=True)

    def _on_store(self, store: ev.StoreEvent) -> None:
        period = self._context.counts.at(store.time)
        period.stores += 1
        period.written[store.reason or "unknown"] += store.size or 0
        self._note_disk_cache()
        self._checkpoints.on_store(store)
        self._context.conversations.on_store(store)
        if store.reason == "evict" and self._context.misses:
            self._context.misses[-1].swap_seconds = store.seconds or 0

    def _on_removal(self, removal: Removal) -> None:
        evicts_first = self.setup.budget is not None and self.setup.eviction is None
        if lost := self._checkpoints.on_removal(removal, evicts_first):
            for detector in self._detectors.values():
                detector.on_checkpoint_lost(lost)

    def _on_miss_without_request(self, miss: PendingMiss) -> None:
        if miss.event.prompt_tokens:
            self._on_turn(Turn.from_miss(miss.event, miss.hit_tokens), miss)

    def _take_miss_of(self, request: ev.RequestEvent) -> PendingMiss | None:
        if request.live_tokens is None:
            return None
        misses = self._context.misses
        for at, miss in enumerate(misses):
            if (miss.event.live_tokens, miss.event.common_tokens) == (
                request.live_tokens,
                request.common_tokens,
            ):
                del misses[at]
                if self.setup.slots == 1:
                    # One slot serves requests in order, so the requests of earlier misses will never come.
                    for _ in range(at):
                        self._on_miss_without_request(misses.pop(0))
                return miss
        return None

    def _on_request(self, request: ev.RequestEvent) -> ev.RequestEvent:
        request = msgspec.structs.replace(request)
        miss = self._take_miss_of(request)
        failure = self._engine_failures.on_request(request)
        if request.is_verification:
            return request
        if miss:
            miss.swap_seconds += request.load_seconds or 0
        turn = Turn.from_request(request, miss.event if miss else None, has_failed=failure is not None)
        turn.speed = self._reply_troubles.prefill_speed_of(request)
        charges = self._on_turn(turn, miss)
        self._context.speed.add(request.uncached_tokens, request.prefill_speed)
        request.conversation = turn.conversation
        self._name_cause(request, charges, failure)
        return request

    def _name_cause(self, request: ev.RequestEvent, charges: dict[str, Charge], failure: str | None) -> None:
        costliest = max(charges, key=lambda finding_id: charges[finding_id].tokens, default=None)
        seconds = [charge.seconds for charge in charges.values() if charge.seconds is not None]
        request.cause = failure or costliest or self._ordinary_cause(request)
        if trouble := self._reply_troubles.of(request):
            if not failure and (not costliest or trouble.seconds > sum(seconds)):
                request.cause = trouble.finding_id
            if trouble.seconds:
                seconds.append(trouble.seconds)
        request.seconds_lost = round(sum(seconds), 2) if seconds else None

    def _revise(self, turn: Turn) -> None:
        if (request := turn.event) and not turn.has_failed:
            before, request.conversation = request.seconds_lost or 0, turn.conversation
            self._name_cause(request, turn.charges, None)
            self.revised.append((request, (request.seconds_lost or 0) - before))

    def _ordinary_cause(self, request: ev.RequestEvent) -> str | None:
        """Why a request was slow when no finding explains it."""
        prefill, speed = request.prefill_seconds or 0, request.prefill_speed
        reply = (request.seconds or 0) - prefill
        queued, held = request.queued_seconds or 0, request.held_seconds or 0
        if max(queued, held) >= max(_SLOW_WAIT_SECONDS, (prefill + reply) / 2):
            return "queued" if queued > held else "held"
        if reply >= _SLOW_REPLY_SECONDS and reply >= prefill:
            return "long-reply"
        if prefill >= _SLOW_PREFILL_SECONDS and speed and self._context.speed.is_outlier(speed):
            return "slow-prefill"
        if prefill >= _SLOW_PREFILL_SECONDS or request.uncached_tokens >= _LONG_PROMPT_TOKENS:
            return "long-prompt"
        return None

    def _on_turn(self, turn: Turn, miss: PendingMiss | None) -> dict[str, Charge]:
        """Returns what the turn lost, by the finding's id."""
        period = self._context.counts.at(turn.time)
        period.turns += 1
        period.prefilled += turn.prompt - turn.cached
        self._turns += 1
        classifications = self._context.conversations.classify(turn)
        for confirmed in classifications[:-1]:
            self._diagnose(confirmed, None)
            self._revise(confirmed.turn)
        if not miss and turn.prompt - turn.cached < LEAST_LOSS:
            return {}
        classification = classifications[-1] if classifications else Classification(turn, "new", 0)
        charges = self._diagnose(classification, miss)
        if miss and classification.kind in ("new", "return"):
            self._checkpoints.on_conversation_change()
        return charges

    def _diagnose(self, classification: Classification, miss: PendingMiss | None) -> dict[str, Charge]:
        """Divide the turn's repeated prefill among the findings, so that no token is charged twice."""
        turn, detectors = classification.turn, self._detectors.values()
        if mistaken := classification.mistaken_rewrite:
            for detector in detectors:
                detector.on_mistaken_rewrite(mistaken)
            self._revise(mistaken)
        if turn.has_failed:
            return {}
        lost = self._checkpoints.needed_by(classification, miss.event.time if miss else turn.time)
        diagnosis = Diagnosis(classification, miss, lost, classification.repeated_tokens)
        for detector in detectors:
            detector.before_blame(diagnosis)
        if diagnosis.unexplained_tokens >= LEAST_LOSS:
            self._blame(diagnosis)
        for detector in detectors:
            detector.after_blame(diagnosis)
        for finding_id, charge in diagnosis.charges.items():
            earlier = turn.charges.get(finding_id)
            turn.charges[finding_id] = charge.plus(earlier) if earlier else charge
        return diagnosis.charges

    def _blame(self, diagnosis: Diagnosis) -> None:
        classified = diagnosis.classification
        cause = classified.earlier if classified.kind in ("return", "repeat") else None
        for kind in BLAME_ORDER:
            detector = self._detectors[kind]
            if detector.take_blame(diagnosis):
                detector.charge(diagnosis, diagnosis.unexplained_tokens, classified.form, cause)
                return


def costliest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Findings of unknown cost follow, in the order given, and minor ones come last."""
    return sorted(findings, key=lambda each: (each.is_minor, -(each.seconds_lost or -1)))
