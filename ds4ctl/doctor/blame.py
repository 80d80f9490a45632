"""Divides a turn's repeated prefill among the findings, so that no token is charged twice.

A reply that was thrown away is charged here too.
"""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.detectors.cold_limit import FirstPrompts
from ds4ctl.doctor.detectors.interrupted_turn import StoppedRequests
from ds4ctl.doctor.detectors.lifecycle import Deaths
from ds4ctl.doctor.detectors.lost_state import LostState
from ds4ctl.doctor.detectors.repaired_reply import Repairs
from ds4ctl.doctor.detectors.restart_miss import ShutdownSaves
from ds4ctl.doctor.detectors.unsaved_prefills import UnsavedPrefills
from ds4ctl.doctor.rule import Rule
from ds4ctl.doctor.rules import cache, prompts, replies
from ds4ctl.doctor.turns import LEAST_LOSS, SLACK, Classification
from ds4ctl.ds4.flags import DEFAULT_COLD_MAX

# A conversation that comes back after a longer time was not competing for the slot.
_COMPETING_SECONDS = 3600
_RECURRING_RETURNS = 3
# A client that timed out unnoticed has sent its retry by this time after the reply's end.
_RETRY_SECONDS = 60


class Blame:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._first_prompts = FirstPrompts(context)
        self.unsaved_prefills, self._stops = UnsavedPrefills(context), StoppedRequests(context)
        self._deaths = Deaths(context)
        self._watchers = self._deaths, ShutdownSaves(context), Repairs(context), self._stops
        """Each watches for something that happens to one request and costs the next its conversation."""
        self._lost_state = LostState(context)

    def on_event(self, event: ev.Event) -> None:
        for watcher in (*self._watchers, self.unsaved_prefills):
            watcher.on_event(event)

    def count_lost_reply(self, request: ev.RequestEvent, failure: Rule | None) -> None:
        context = self._context
        self._deaths.count_unlogged_time(request)
        if failure:
            # The failure's own count has this time already.
            context.note_lost_reply(failure, request)
        elif any(each.finding_id == replies.REPLIES_FAILING.id for each in context.wastes_of(request)):
            context.throw_away(replies.REPLIES_FAILING, request)
        else:
            self._stops.count_lost_reply(request)

    def divide(self, diagnosis: Diagnosis) -> None:
        context, classified, lost = self._context, diagnosis.classification, diagnosis.lost_checkpoint
        if lost and isinstance(lost.event, ev.ConsumedEvent):
            context.charge(
                cache.COLD_LIMIT, diagnosis, lost.tokens - classified.turn.cached, "consumed", lost
            )
        elif lost:
            context.charge(
                cache.EARLY_EVICTION, diagnosis, lost.tokens - classified.turn.cached, "needed", lost
            )
        over_cold_limit = self._first_prompts.follow(classified)
        if over_cold_limit and not lost:
            diagnosis.unexplained_tokens = max(diagnosis.unexplained_tokens, over_cold_limit)
        self._charge_lost_conversation(diagnosis)
        missing = self.unsaved_prefills.loss_of(classified.turn, _unchanged_tokens(classified))
        unsaved = (
            missing.known_tokens - max(classified.turn.cached, lost.tokens if lost else 0) if missing else 0
        )
        if diagnosis.unexplained_tokens >= LEAST_LOSS and (
            rule := self._cause(diagnosis, over_cold_limit > 0)
        ):
            shared = 0
            if missing and unsaved >= LEAST_LOSS and rule is prompts.HISTORY_REWRITTEN:
                # The client's change was the trigger, and the missing checkpoint made it costly.
                shared = min(unsaved, diagnosis.unexplained_tokens)
                context.charge(missing.rule, diagnosis, shared, missing.form, missing)
            cause = classified.earlier if classified.kind in ("return", "repeat") else None
            context.charge(rule, diagnosis, diagnosis.unexplained_tokens, _form(classified), cause, shared)
        if (
            missing
            and unsaved >= LEAST_LOSS
            and diagnosis.charges
            and missing.rule.id not in diagnosis.charges
        ):
            context.charge(missing.rule, diagnosis, 0, missing.form, missing, shared_tokens=unsaved)
        if _competes_for_slot(classified) and not diagnosis.charges:
            self._count_swap(diagnosis)

    def _charge_lost_conversation(self, diagnosis: Diagnosis) -> None:
        """This comes before `_cause`, which would blame the client's history."""
        turn = diagnosis.classification.turn
        if turn.is_explained:
            # A turn is diagnosed again when later turns seem to confirm a pattern.
            diagnosis.unexplained_tokens = 0
            return
        for detector in () if turn.lost_cache_to_images else (*self._watchers, self._lost_state):
            if not (loss := detector.loss_of(diagnosis.classification)):
                continue
            charged = sum(charge.tokens for charge in diagnosis.charges.values())
            tokens = min(loss.known_tokens, turn.prompt) - turn.cached - charged
            if tokens > 0 and max(tokens, diagnosis.unexplained_tokens) >= LEAST_LOSS:
                turn.is_explained = True
                self._context.charge(loss.rule, diagnosis, tokens, loss.form, loss)
                if diagnosis.classification.kind != "repeat":
                    diagnosis.unexplained_tokens = 0
                return

    def _cause(self, diagnosis: Diagnosis, lacks_cold_checkpoint: bool) -> Rule | None:
        """The most specific explanation of the tokens that are left."""
        context, classified = self._context, diagnosis.classification
        turn = classified.turn
        if diagnosis.miss and diagnosis.miss.load_failed:
            return cache.LOAD_FAILING
        if turn.lost_cache_to_images:
            return prompts.IMAGES_BYPASS_CACHE
        if classified.kind == "rewrite" and not lacks_cold_checkpoint:
            return prompts.HISTORY_REWRITTEN
        if classified.kind == "repeat":
            # A prompt far over the cold limit is not a first prompt, so the limit does not explain it.
            if not lacks_cold_checkpoint or turn.prompt > 3 * (context.setup.cold_max or DEFAULT_COLD_MAX):
                return prompts.REPEATED_PROMPT
            # A cold checkpoint would have served the retry. It is counted, and its tokens are passed on.
            context.count_turn(prompts.REPEATED_PROMPT, turn, "over-cold-limit", turn.prompt)
        if context.setup.has_cache is False:
            return cache.NO_DISK_CACHE
        if context.last_store_failed:
            return cache.STORE_FAILING
        if lacks_cold_checkpoint:
            return cache.COLD_LIMIT
        return prompts.SLOT_STEALING if _competes_for_slot(classified) else None

    def _count_swap(self, diagnosis: Diagnosis) -> None:
        """Nothing was prefilled twice, but each swap writes and reads a whole conversation."""
        back = diagnosis.classification
        counts = self._context.count_turn(prompts.SLOT_STEALING, back.turn, back.form, 0, back.earlier)
        counts.largest = max(counts.largest, back.known_tokens)
        # One title or sub-agent in a conversation is how clients work.
        counts.forms["recurring"] += sum(back.turn.returns) >= _RECURRING_RETURNS
        if diagnosis.miss:
            counts.seconds += diagnosis.miss.swap_seconds


def _unchanged_tokens(classified: Classification) -> int:
    """How much of the prompt is known to be text that the server had seen in this conversation."""
    turn, earlier = classified.turn, classified.earlier
    if classified.kind == "rewrite" and classified.form == "reply" and earlier:
        return max(earlier.prompt, turn.common or 0)
    if classified.kind == "return" and turn.is_known:
        return classified.known_tokens
    return turn.common or 0


def _form(classified: Classification) -> str:
    turn, earlier = classified.turn, classified.earlier
    if not (earlier and (before := earlier.event)):
        return classified.form
    # Reasoning comes first in a reply, so a prompt that parts later has not left it out.
    if classified.form == "reply" and (turn.common or 0) > earlier.prompt + SLACK:
        return "call" if before.outcome == "tool_calls" else "reply-end"
    was_answered = before.outcome in ev.GOOD_OUTCOMES and not (before.error or before.client_left)
    if (
        classified.kind == "repeat"
        and was_answered
        and (turn.is_known or turn.time - before.time > _RETRY_SECONDS)
    ):
        return "answered"
    return classified.form


def _competes_for_slot(classified: Classification) -> bool:
    displacer = classified.earlier if classified.kind == "return" else None
    return displacer is not None and classified.turn.time - displacer.time < _COMPETING_SECONDS
