"""Divides a turn's repeated prefill among the findings, so that no token is charged twice."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context, Diagnosis
from ds4ctl.doctor.detectors.cold_limit import FirstPrompts
from ds4ctl.doctor.detectors.interrupted_turn import StoppedRequests
from ds4ctl.doctor.detectors.lifecycle import Deaths
from ds4ctl.doctor.detectors.repaired_reply import Repairs
from ds4ctl.doctor.detectors.restart_miss import ShutdownSaves
from ds4ctl.doctor.rule import Rule
from ds4ctl.doctor.rules import cache, prompts
from ds4ctl.doctor.turns import LEAST_LOSS, Classification
from ds4ctl.ds4.flags import DEFAULT_COLD_MAX

# A conversation that comes back after a longer time was not competing for the slot.
_COMPETING_SECONDS = 3600
_RECURRING_RETURNS = 3


class Blame:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._first_prompts = FirstPrompts(context)
        self.detectors = Deaths(context), ShutdownSaves(context), Repairs(context), StoppedRequests(context)
        """Each watches for something that happens to one request and costs the next its conversation."""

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
        if diagnosis.unexplained_tokens >= LEAST_LOSS and (
            rule := self._cause(diagnosis, over_cold_limit > 0)
        ):
            cause = classified.earlier if classified.kind in ("return", "repeat") else None
            context.charge(rule, diagnosis, diagnosis.unexplained_tokens, classified.form, cause)
        if _competes_for_slot(classified) and not diagnosis.charges:
            self._count_swap(diagnosis)

    def _charge_lost_conversation(self, diagnosis: Diagnosis) -> None:
        """This comes before `_cause`, which would blame the client's history."""
        turn = diagnosis.classification.turn
        if turn.is_explained:
            # A turn is diagnosed again when later turns seem to confirm a pattern.
            diagnosis.unexplained_tokens = 0
            return
        for detector in () if turn.lost_cache_to_images else self.detectors:
            if not (loss := detector.loss_of(diagnosis.classification)):
                continue
            charged = sum(charge.tokens for charge in diagnosis.charges.values())
            if (tokens := min(loss.known_tokens, turn.prompt) - turn.cached - charged) >= LEAST_LOSS:
                turn.is_explained = True
                self._context.charge(loss.rule, diagnosis, tokens, loss.form, loss)
                if diagnosis.classification.kind != "repeat":
                    diagnosis.unexplained_tokens = 0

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


def _competes_for_slot(classified: Classification) -> bool:
    displacer = classified.earlier if classified.kind == "return" else None
    return displacer is not None and classified.turn.time - displacer.time < _COMPETING_SECONDS
