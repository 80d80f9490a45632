"""Decides when the traffic since a finding last happened is enough to call it cured."""

from dataclasses import dataclass

_LEAST_QUIET = 4
_MOST_QUIET = 200
# At random intervals, a gap of four times the mean comes less than once in 50.
_GAPS = 4


@dataclass(slots=True)
class CureWatch:
    """For one finding. A chance is an event in which the finding could have happened."""

    quiet: int = 0
    """The chances since it last happened."""
    last_sighting: int = 0
    _usual_gap: float = 0
    _times: int = 0

    def on_sighting(self, number: int) -> None:
        self._times += 1
        if self._times <= 2:
            self._usual_gap = self.quiet
        else:
            self._usual_gap += (self.quiet - self._usual_gap) / min(self._times - 1, 8)
        self.last_sighting, self.quiet = number, 0

    @property
    def is_cured(self) -> bool:
        # Something that has happened only once has no rate to go by.
        gaps = _GAPS if self._times > 1 else 1
        return self._times > 0 and self.quiet >= min(_LEAST_QUIET + gaps * self._usual_gap, _MOST_QUIET)
