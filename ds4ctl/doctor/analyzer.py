"""Turns ledger events into turns, and passes both to the detectors. The findings are in `rules`."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from ds4ctl.api import events as ev
from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.api.status import product_name
from ds4ctl.doctor.blame import Blame
from ds4ctl.doctor.causes import name_cause, prefill_speed
from ds4ctl.doctor.checkpoints import Checkpoints, Removal
from ds4ctl.doctor.context import Context, Diagnosis, PendingMiss
from ds4ctl.doctor.conversations import Conversations
from ds4ctl.doctor.counts import StampStyle, WindowedCounts
from ds4ctl.doctor.cures import CureWatch
from ds4ctl.doctor.detectors.compactions import Compactions
from ds4ctl.doctor.detectors.engine import EngineFailures
from ds4ctl.doctor.detectors.lifecycle import Starts
from ds4ctl.doctor.detectors.sightings import close_remedied, count_lasting_states, count_sighting
from ds4ctl.doctor.rule import Case, Rule
from ds4ctl.doctor.rules import RULES, cache, prompts
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import LEAST_LOSS, Classification, Turn
from ds4ctl.units import counted

_EXCERPT_TURNS = 4


class Analyzer:
    def __init__(self, window: float | None = None, closes: bool = False) -> None:
        """With a window, in seconds, older events cease to count.

        With `closes`, a finding that is cured is left out. The report of a log tells all that happened in it.
        """
        self._closes = closes
        self._cures = [
            (rule, rule.chance, CureWatch(rule.is_breakage)) for rule in RULES if closes and rule.chance
        ]
        self._context = Context(WindowedCounts(window), conversations=Conversations(self._is_on_disk))
        self._engine_failures, self._blame = EngineFailures(self._context), Blame(self._context)
        self._detectors = self._engine_failures, Starts(self._context), self._blame
        self._checkpoints = Checkpoints()
        self._misses: list[PendingMiss] = []
        """The misses whose requests have not ended yet, oldest first."""
        self._cache_dir: str | None = None
        self._server_has_stopped = False
        self._turns = 0
        self._compactions = Compactions(self._context)
        self.revised = self._context.revised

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
            self._update_context(event)
        count_sighting(self._context, event)
        for detector in self._detectors:
            detector.on_event(event)
        if isinstance(event, ev.RequestEvent):
            self._context.requests.append(event)
        if isinstance(event, (ev.RequestEvent, ev.StoreEvent)):
            self._close_cured(event)
        return event

    def _close_cured(self, event: ev.Event) -> None:
        for rule, is_chance, watch in self._cures:
            sighting = self._context.counts.last_sighting(rule.id)
            is_request = isinstance(event, ev.RequestEvent)
            if sighting > watch.last_sighting:
                if is_request:
                    watch.on_sighting(sighting)
            elif watch.last_sighting and is_chance(event) and self._is_of_a_client_at_fault(rule, event):
                was_cured = watch.is_cured
                watch.quiet += 1
                if watch.is_cured and not was_cured:
                    chances = counted(watch.quiet, event.kind)
                    self._context.close(rule, event.time, f"It did not come back in the next {chances}.")

    def _is_of_a_client_at_fault(self, rule: Rule, event: ev.Event) -> bool:
        """Another client's quiet requests do not show that this one has changed."""
        counts = self._context.counts.latest(rule.id)
        if rule.is_breakage or not (counts and counts.clients and isinstance(event, ev.RequestEvent)):
            return True
        return product_name(event.client or "") in counts.clients

    def analyze_all(self, events: Iterable[ev.Event]) -> None:
        """For callers that want only the findings."""
        for event in events:
            self.analyze(event)

    def finish(self) -> None:
        """The log has ended, so judge the misses and suspicions for which no more evidence will come."""
        misses = self._misses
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
        cases = sorted(
            self._cases(now, setup or self.setup),
            key=lambda each: (not each[0].is_breakage, -each[1].counts.tokens),
        )
        return costliest_first(
            rule.finding(case, self._context.speed.usual, stamps or StampStyle())
            for rule, case in cases
            if not (self._closes and rule.in_place(case))
        )

    def _cases(self, now: float | None, setup: ServerSetup) -> list[tuple[Rule, Case]]:
        """The findings that pass their thresholds."""
        if not (period := self._context.counts.total(now)):
            return []
        count_lasting_states(self._context, period)
        cases = ((rule, Case(period.findings[rule.id], period, setup)) for rule in RULES)
        return [(rule, case) for rule, case in cases if rule.is_reported(case)]

    def closed(self, setup: ServerSetup) -> list[ClosedFinding]:
        """The findings that were open, and are not."""
        closed = dict(self._context.closed)
        for rule, case in self._cases(None, setup):
            closed.pop(rule.id, None)
            if reason := rule.in_place(case):
                closed[rule.id] = ClosedFinding(rule.id, case.counts.last_seen or case.period.last, reason)
        return [*closed.values()]

    def _update_context(self, event: ev.Event) -> None:
        misses = self._misses
        match event:
            case ev.MissEvent():
                self._server_has_stopped = False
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
                self._on_start(event)
            case ev.PolicyEvent(policy="lineage"):
                self._checkpoints.forget_losses()

    def _on_start(self, banner: ev.ListeningEvent) -> None:
        context, setup = self._context, ServerSetup.from_banner(banner)
        if self._cache_dir and banner.cache_dir and banner.cache_dir != self._cache_dir:
            # Another model has another cache, and the old one's files could not have served its requests.
            self._checkpoints = Checkpoints()
            context.conversations = Conversations(self._is_on_disk)
        elif self.setup.budget and (banner.budget_bytes or 0) > self.setup.budget:
            self._checkpoints.forget_losses()
        close_remedied(context, banner.time, self.setup, setup)
        self._cache_dir = banner.cache_dir or self._cache_dir
        context.banner, context.fastest_decode = banner, 0
        context.setup, context.last_store_failed, self._server_has_stopped = setup, False, False
        self._misses.clear()
        context.requests.clear()
        context.conversations.on_restart(banner.slots)
        context.counts.at(banner.time)

    def _is_on_disk(self, tokens: int) -> bool | None:
        return False if self.setup.has_cache is False else self._checkpoints.is_on_disk(tokens)

    def _note_disk_cache(self) -> None:
        if not self.setup.has_cache:
            self._context.setup = replace(self.setup, has_cache=True)

    def _on_store(self, store: ev.StoreEvent) -> None:
        self._context.counts.at(store.time).stores += 1
        self._context.last_store_failed, self._server_has_stopped = False, store.reason == "shutdown"
        if store.reason == "cold":
            self._context.cold_stored_at = store.time
        self._note_disk_cache()
        self._checkpoints.on_store(store)
        self._context.conversations.on_store(store)
        if store.reason == "evict" and self._misses:
            self._misses[-1].swap_seconds = store.seconds or 0

    def _on_removal(self, removal: Removal) -> None:
        evicts_first = self.setup.budget is not None and self.setup.eviction is None
        lost = self._checkpoints.on_removal(removal, evicts_first)
        # Evictions between two runs come from a lowered budget, and no request is waiting for those files.
        if not (lost and lost.is_young) or self._server_has_stopped:
            return
        # Nor could the checkpoints of a client that changes its history at every turn have been used.
        if not self._context.conversations.misses_every_turn():
            self._context.count(cache.EARLY_EVICTION, "young", lost.lines)

    def _on_miss_without_request(self, miss: PendingMiss) -> None:
        if miss.event.prompt_tokens:
            self._on_turn(Turn.from_miss(miss.event, miss.hit_tokens, self._turns), miss)

    def _take_miss_of(self, request: ev.RequestEvent) -> PendingMiss | None:
        if request.live_tokens is None:
            return None
        misses = self._misses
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
        request = copy(request)
        miss, self._server_has_stopped = self._take_miss_of(request), False
        failure = self._engine_failures.on_request(request)
        if request.is_verification:
            return request
        if miss:
            miss.swap_seconds += request.load_seconds or 0
        turn = Turn.from_request(request, miss.event if miss else None, failure is not None, self._turns)
        turn.speed = prefill_speed(self._context, request)
        self._on_turn(turn, miss)
        self._checkpoints.on_request(request)
        for compacted in self._compactions.follow(turn):
            self._withdraw_rewrite(compacted, prompts.CONTEXT_FULL)
            if compacted is not turn:
                self._revise(compacted)
        self._context.speed.add(request.uncached_tokens, request.prefill_speed)
        request.conversation = turn.conversation
        self._blame.count_lost_reply(request, failure)
        name_cause(self._context, request, turn.charges, failure)
        return request

    def _revise(self, turn: Turn) -> None:
        if (request := turn.event) and not turn.has_failed:
            request.conversation = turn.conversation
            name_cause(self._context, request, turn.charges, None)
            self.revised.append(request)

    def _on_turn(self, turn: Turn, miss: PendingMiss | None) -> None:
        period = self._context.counts.at(turn.time)
        period.turns += 1
        period.prefilled += turn.prompt - turn.cached
        self._turns += 1
        classifications = self._context.conversations.classify(turn)
        self._blame.unsaved_prefills.follow(turn)
        for confirmed in classifications[:-1]:
            self._diagnose(confirmed, None)
            self._revise(confirmed.turn)
        if not miss and turn.prompt - turn.cached < LEAST_LOSS:
            return
        classification = classifications[-1] if classifications else Classification(turn, "new", 0)
        self._diagnose(classification, miss)
        requests = self._context.requests
        is_another = turn.is_known and requests and requests[-1].conversation != turn.conversation
        if miss and (is_another or classification.kind in ("new", "return")):
            self._checkpoints.on_conversation_change()

    def _diagnose(self, classification: Classification, miss: PendingMiss | None) -> None:
        turn = classification.turn
        if mistaken := classification.mistaken_rewrite:
            self._withdraw_rewrite(mistaken)
            self._revise(mistaken)
        if turn.has_failed:
            return
        lost = self._checkpoints.needed_by(classification, miss.event.time if miss else turn.time)
        diagnosis = Diagnosis(classification, miss, lost, classification.repeated_tokens)
        self._blame.divide(diagnosis)
        for finding_id, charge in diagnosis.charges.items():
            earlier = turn.charges.get(finding_id)
            turn.charges[finding_id] = charge.plus(earlier) if earlier else charge

    def _withdraw_rewrite(self, turn: Turn, instead: Rule | None = None) -> None:
        """The turn was charged as a rewrite, and has proved to be another conversation or a compaction."""
        finding_id = prompts.HISTORY_REWRITTEN.id
        if not ((counts := self._context.counts.latest(finding_id)) and finding_id in turn.charges):
            return
        counts.withdraw(turn.lines)
        counts.add_charge(charge := turn.charges.pop(finding_id), -1)
        if instead:
            # Only the time is counted, since the tokens of an ordinary compaction would make it a finding.
            turn.charges[instead.id] = charge
            self._context.counts_of(instead, turn.time).seconds += charge.seconds or 0


def costliest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Findings of unknown cost follow, in the order given, and minor ones come last."""
    return sorted(findings, key=lambda each: (each.is_minor, -(each.seconds_lost or -1)))
