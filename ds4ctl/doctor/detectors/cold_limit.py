"""The finding about first prompts that are too long to get a cold checkpoint."""

import math

from ds4ctl.api import events as ev
from ds4ctl.api.findings import SettingChange
from ds4ctl.doctor.context import Diagnosis
from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import TINY_PROMPT, Classification, Turn
from ds4ctl.ds4.flags import COLD_MAX_FLAG, DEFAULT_COLD_MAX

_ALIGNMENT = 2048


class ColdLimit(Detector):
    id = "cold-limit"
    _cold_stored_at = -1.0
    _first_prompt: Turn | None = None
    """The last turn that began a conversation with a prompt over the limit."""

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.StoreEvent) and event.reason == "cold":
            self._cold_stored_at = event.time

    def before_blame(self, diagnosis: Diagnosis) -> None:
        lost, turn = diagnosis.lost_checkpoint, diagnosis.classification.turn
        if lost and isinstance(lost.event, ev.ConsumedEvent):
            self.charge(diagnosis, lost.tokens - turn.cached, "consumed", lost)
        if tokens := self._follow_long_prompt(diagnosis.classification):
            diagnosis.lacks_cold_checkpoint = True
            if not lost:
                diagnosis.unexplained_tokens = max(diagnosis.unexplained_tokens, tokens)

    def take_blame(self, diagnosis: Diagnosis) -> bool:
        return diagnosis.lacks_cold_checkpoint

    def _follow_long_prompt(self, classified: Classification) -> int:
        """Counts a first prompt over the limit. Returns the tokens that its checkpoint would have saved."""
        turn, setup, first = classified.turn, self.context.setup, self._first_prompt
        limit = DEFAULT_COLD_MAX if setup.cold_max is None else setup.cold_max
        if turn.lost_cache_to_images:
            if first and classified.earlier is first:
                self._withdraw(first)
            return 0
        if turn.prompt <= max(limit, TINY_PROMPT) or setup.has_cache is False:
            return 0
        if classified.kind == "rewrite":
            is_second_turn = (
                first and classified.earlier is first and (turn.common or 0) >= 0.9 * first.prompt
            )
            return classified.repeated_tokens if is_second_turn else 0
        if self._cold_stored_at >= turn.time or (classified.kind == "return" and turn.cached):
            return 0
        is_like_first = first is not None and abs(turn.prompt - first.prompt) <= first.prompt / 10
        if classified.kind == "new" and (turn.common or 0) > max(limit, turn.prompt - TINY_PROMPT):
            # Two conversations share more than the limit, so their opening is certainly too long.
            return classified.repeated_tokens
        if classified.is_in_doubt or (classified.kind == "repeat" and turn.is_follow_up):
            return 0
        if classified.kind == "new" and not turn.cached and turn.cached_is_known:
            self._first_prompt = turn
            if setup.cold_max is not None or is_like_first:
                self.count_turn(turn, "first", turn.prompt)
        if classified.kind == "new" and is_like_first and turn.cached % _ALIGNMENT == 0:
            # A second conversation on the same opening is what a cold checkpoint is for.
            self.counts_at(turn.time).forms["again"] += 1
        if not (first and is_like_first) or classified.kind == "return":
            return 0
        if turn.common is not None:
            return max(classified.known_tokens - turn.cached, 0)
        # The first request after a start logs no miss, so only their like lengths connect the two prompts.
        return 0 if turn.cached else min(first.prompt, turn.prompt)

    def _withdraw(self, first: Turn) -> None:
        """No limit would have helped this first prompt, since its conversation has images."""
        self._first_prompt = None
        if (counts := self.context.counts.latest(self.id)) and counts.forms["first"]:
            counts.count -= 1
            counts.forms["first"] -= 1
            counts.examples = [example for example in counts.examples if example.lines != first.lines]

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        first_prompts = counts.forms["first"]
        return first_prompts > 0 and (first_prompts * 20 >= period.turns or counts.forms["again"] >= 2)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        if counts.forms["consumed"]:
            return "A checkpoint over the cold limit was deleted when it was loaded"
        return f"A first prompt was too long for a cold checkpoint (up to {counts.largest:,} tokens)"

    def shows_cure(self, event: ev.Event) -> bool:
        return isinstance(event, ev.StoreEvent) and event.reason == "cold"

    def remedy_in_place(self, counts: FindingCounts, setup: ServerSetup) -> str | None:
        is_enough = (setup.cold_max or 0) >= counts.largest
        return f"The cold limit is {setup.cold_max:,} tokens." if is_enough else None

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        add = setup.how_to_add_flag(f"{COLD_MAX_FLAG} {_limit(counts, setup)}")
        return (
            f"{add}. The server stores an opening only if it finds none of it cached, so also delete that "
            "opening's `continued` checkpoints, once."
        )

    def change(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> SettingChange | None:
        return setup.flag_change(COLD_MAX_FLAG, _limit(counts, setup))


def _limit(counts: FindingCounts, setup: ServerSetup) -> int:
    with_room_to_grow = math.ceil(counts.largest * 1.5 / 10_000) * 10_000
    return max(setup.ctx or with_room_to_grow, counts.largest)
