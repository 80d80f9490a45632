import random

import pytest

from ds4ctl.host.growth import GrowthWatch
from ds4ctl.units import GIB, MIB


def alarms(size, hours, depth=lambda hour: 50_000, allowance=0):
    """The hours at which growth is reported. Requests take scratch space at random."""
    watch, chance, found = GrowthWatch(), random.Random(1), []
    for minute in range(0, hours * 60, 2):
        hour = minute / 60
        scratch = chance.choice([0, 0, chance.randrange(4 * GIB)])
        watch.add(minute * 60, int(10 * GIB + size(hour) + scratch), depth(hour))
        found += [hour] * bool(watch.growth(allowance))
    return found


def test_a_fast_leak_is_found_in_hours_and_stays_reported():
    found = alarms(lambda hour: hour * 300 * MIB, 8)
    assert found[0] == 3.5 and len(found) == 4.5 * 30


def test_a_slow_leak_is_found_in_a_day():
    assert alarms(lambda hour: hour * 30 * MIB, 40)[0] == 28


def test_a_leak_of_one_hour_a_day_is_found():
    assert alarms(lambda hour: (hour // 24 + min(hour % 24, 1)) * 200 * MIB, 220)


def test_a_leak_that_has_ended_is_withdrawn():
    assert 3.5 < alarms(lambda hour: min(hour, 5) * 300 * MIB, 30)[-1] < 8


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(lambda hour: 0, id="level"),
        pytest.param(lambda hour: min(hour, 0.9) * 80 * GIB, id="weights copied on first use"),
        pytest.param(lambda hour: (hour > 2) * 20 * GIB, id="one step"),
        pytest.param(lambda hour: hour % 2 * GIB, id="freed now and then"),
        pytest.param(lambda hour: hour * MIB, id="too little to matter"),
    ],
)
def test_what_is_no_leak(size):
    assert not alarms(size, 60)


def test_a_filling_context_is_no_leak_but_growth_after_it_is():
    def depth(hour):
        return int(min(hour, 10) * 100_000)

    assert not alarms(lambda hour: depth(hour) * 22_000, 40, depth)
    assert 10 < alarms(lambda hour: hour * 2 * GIB, 20, depth)[0] < 14


def test_growth_within_the_allowance_is_no_leak():
    assert not alarms(lambda hour: min(hour, 8) * GIB, 40, allowance=8 * GIB)
