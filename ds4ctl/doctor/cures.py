"""Decides when the traffic since a finding last happened is enough to call it cured."""

from dataclasses import dataclass

# A few successes show that what was broken works again.
_LEAST_QUIET_AFTER_BREAKAGE = 4
# A habit, such as a change of mode or a stopped reply, comes in bursts with long pauses between them.
_LEAST_QUIET_AFTER_HABIT = 20
# Something that has happened fewer times has no rate to go by, so quiet says nothing of its cause.
_LEAST_TIMES_OF_HABIT = 3
_MOST_QUIET = 200
# At random intervals, a gap of four times the mean comes less than once in 50.
_GAPS = 4


@dataclass(slots=True)
class CureWatch:
    """For one finding. A chance is a request or a store in which the finding could have happened."""

    is_breakage: bool
    quiet: int = 0
    """The chances since the finding last happened."""
    last_sighting: int = 0
    _usual_gap: float = 0
    _times: int = 0

    def on_sighting(self, number: int) -> None:
        self._times += 1
        if self._times > 1:
            self._usual_gap += (self.quiet - self._usual_gap) / min(self._times - 1, 8)
        self.last_sighting, self.quiet = number, 0

    @property
    def is_cured(self) -> bool:
        least = _LEAST_QUIET_AFTER_BREAKAGE if self.is_breakage else _LEAST_QUIET_AFTER_HABIT
        has_rate = self._times >= (1 if self.is_breakage else _LEAST_TIMES_OF_HABIT)
        return has_rate and self.quiet >= min(least + _GAPS * self._usual_gap, _MOST_QUIET)
