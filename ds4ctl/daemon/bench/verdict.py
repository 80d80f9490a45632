"""Whether two series of measurements differ, and by how much.

One load of the server gives one measurement, however many requests it served, since they share its luck.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, geometric_mean

from ds4ctl.api.bench import Comparison, Estimate

Measurement = tuple[float | None, float | None]
"""The speeds of prefill and decode."""

# Student's t for 99%, by degrees of freedom from 2. Three tests at that level raise under 3% false alarms.
_T = (9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11, 3.05, 3.01, 2.98, 2.95)
_LEAST_CHANGE = 0.03
# In operators' logs, decoding takes two thirds of the time.
_USUAL_WEIGHTS = (1.0, 2.0)


def mean_speed(speeds: Iterable[float | None]) -> float | None:
    known = [speed for speed in speeds if speed]
    return geometric_mean(known) if known else None


def compare(
    ours: Sequence[Measurement], theirs: Sequence[Measurement], seconds_a_day: tuple[float, float] | None
) -> Comparison:
    """One clear phase decides too, unless the other phase or the sum of both points the other way."""
    phases = [_change([m[phase] for m in ours], [m[phase] for m in theirs]) for phase in (0, 1)]
    weights = {phase: (seconds_a_day or _USUAL_WEIGHTS)[phase] for phase in (0, 1) if phases[phase]}
    usual = {phase: mean_speed(m[phase] for m in ours) or 0 for phase in weights}

    def overall(measured: Measurement) -> float | None:
        times = [weights[p] * usual[p] / speed for p in weights if (speed := measured[p])]
        return 1 / sum(times) if times and len(times) == len(weights) else None

    if not (both := _change([*map(overall, ours)], [*map(overall, theirs)])):
        return Comparison(verdict="no-clear-difference")
    direction = "faster" if both.value > 0 else "slower"
    is_clear = _verdict(both) or {_verdict(phase) for phase in phases} - {None} == {direction}
    minutes = sum(weights.values()) / 60
    saved = Estimate(*(round(share * minutes, 2) for share in (both.value, both.low, both.high)))
    return Comparison(
        verdict=direction if is_clear else "no-clear-difference",
        prefill_change=phases[0],
        decode_change=phases[1],
        change=both,
        minutes_saved_a_day=saved if seconds_a_day else None,
    )


def _change(ours: Sequence[float | None], theirs: Sequence[float | None]) -> Estimate | None:
    """A two-sample t interval on the logarithms, since noise is a share of the speed."""
    sides = [[math.log(speed) for speed in side if speed] for side in (ours, theirs)]
    if min(map(len, sides)) < 2:
        return None
    freedom = sum(map(len, sides)) - 2
    variance = sum((value - fmean(side)) ** 2 for side in sides for value in side) / freedom
    margin = _T[min(freedom - 2, len(_T) - 1)] * math.sqrt(variance * sum(1 / len(side) for side in sides))
    middle = fmean(sides[0]) - fmean(sides[1])
    return Estimate(*(round(math.expm1(end), 4) for end in (middle, middle - margin, middle + margin)))


def _verdict(change: Estimate | None) -> str | None:
    if not change or change.low <= 0 <= change.high or abs(change.value) < _LEAST_CHANGE:
        return None
    return "faster" if change.value > 0 else "slower"
