"""Follows first prompts that are too long to get a cold checkpoint."""

from ds4ctl.doctor.context import Context
from ds4ctl.doctor.rules.cache import COLD_LIMIT
from ds4ctl.doctor.turns import TINY_PROMPT, Classification, Turn
from ds4ctl.ds4.flags import DEFAULT_COLD_MAX

_ALIGNMENT = 2048


class FirstPrompts:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._first_prompt: Turn | None = None
        """The last turn that began a conversation with a prompt over the limit."""

    def follow(self, classified: Classification) -> int:
        """Counts a first prompt over the limit. Returns the tokens that its checkpoint would have saved."""
        turn, setup, first = classified.turn, self.context.setup, self._first_prompt
        limit = DEFAULT_COLD_MAX if setup.cold_max is None else setup.cold_max
        if turn.miss and turn.miss.images_differ and not turn.cached:
            if first and first.conversation == turn.conversation:
                self._withdraw(first)
            return 0
        if turn.prompt <= max(limit, TINY_PROMPT) or setup.has_cache is False:
            return 0
        if classified.kind == "rewrite":
            is_second_turn = (
                first and classified.earlier is first and (turn.common or 0) >= 0.9 * first.prompt
            )
            # A cold checkpoint holds the system text and the tools, so it cannot outlast a change to them.
            return (
                classified.repeated_tokens
                if is_second_turn and classified.form not in ("system", "tools")
                else 0
            )
        if self.context.cold_stored_at >= turn.time or (classified.kind == "return" and turn.cached):
            return 0
        is_like_first = first is not None and abs(turn.prompt - first.prompt) <= first.prompt / 10
        if classified.form == "opening":
            return classified.repeated_tokens if classified.known_tokens > limit else 0
        if classified.kind == "new" and (turn.common or 0) > max(limit, turn.prompt - TINY_PROMPT):
            # Two conversations share more than the limit, so their opening is certainly too long.
            return classified.repeated_tokens
        if classified.is_in_doubt or (classified.kind == "repeat" and turn.is_follow_up):
            return 0
        if classified.kind == "new" and not turn.cached and turn.cached_is_known:
            self._first_prompt = turn
            if setup.cold_max is not None or is_like_first:
                self.context.count_turn(COLD_LIMIT, turn, "first", turn.prompt)
        if classified.kind == "new" and is_like_first and turn.cached % _ALIGNMENT == 0:
            # A second conversation on the same opening is what a cold checkpoint is for.
            self.context.counts_of(COLD_LIMIT, turn.time).forms["again"] += 1
        if not (first and is_like_first) or classified.kind == "return":
            return 0
        if turn.common is not None or turn.opening:
            return max(classified.known_tokens - turn.cached, 0)
        # The first request after a start logs no miss, so only their like lengths connect the two prompts.
        return 0 if turn.cached else min(first.prompt, turn.prompt)

    def _withdraw(self, first: Turn) -> None:
        """No limit would have helped this first prompt, since its conversation has images."""
        self._first_prompt = None
        if (counts := self.context.counts.latest(COLD_LIMIT.id)) and counts.forms["first"]:
            counts.withdraw(first.lines)
            counts.forms["first"] -= 1
