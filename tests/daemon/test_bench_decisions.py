"""The statistics and the plan of `bench`, as pure functions."""

import random
from collections import Counter

import pytest

from ds4ctl.api.events import RequestEvent
from ds4ctl.daemon.bench.plan import Pace, Plan, Traffic, make_plan
from ds4ctl.daemon.bench.verdict import compare, mean_speed
from ds4ctl.ledger.speeds import Speeds

RUNS = 400
DEPTHS = (10_000, 30_000, 60_000)
FULL = make_plan(DEPTHS, Pace(1e-5, 1e-3), 1, 600, 900, compares=True)
GPU = Pace(1 / 300, 1 / 25)


def verdicts(factors, load_noise, request_noise):
    """Of seeded runs of a whole plan, in which what runs has these factors on its two speeds."""
    chance = random.Random(22)

    def measure(factors):
        loaded = [factor * chance.gauss(1, load_noise) for factor in factors]
        return tuple(
            mean_speed(speed * chance.gauss(1, request_noise) for _ in FULL.depths) for speed in loaded
        )

    def run():
        ours = [measure(factors) for _ in range(FULL.rounds + 1)]
        return compare(ours, [measure((1, 1)) for _ in range(FULL.rounds)], None).verdict

    return Counter(run() for _ in range(RUNS))


@pytest.mark.parametrize("noise", [(0, 0.05), (0.05, 0), (0.05, 0.05)])
@pytest.mark.parametrize(
    ("factors", "verdict"),
    [
        ((1, 1), "no-clear-difference"),
        ((0.85, 0.85), "slower"),
        ((1.15, 1.15), "faster"),
        ((1, 0.85), "slower"),
        ((1, 1.15), "faster"),
        ((0.85, 1), "slower"),
    ],
)
def test_noise_of_5_percent_misleads_at_most_one_run_in_20(factors, verdict, noise):
    assert verdicts(factors, *noise)[verdict] >= 0.95 * RUNS


def test_a_machine_that_heats_up_shows_no_difference():
    speeds = [(300 * 0.97**turn, 25 * 0.97**turn) for turn in range(17)]
    assert compare(speeds[::2], speeds[1::2], None).verdict == "no-clear-difference"


def test_the_traffic_weighs_the_phases_and_gives_the_minutes():
    ours, theirs = [(400, 20)] * 3, [(200, 25)] * 2
    prefills = compare(ours, theirs, (3000, 600))
    # The other would take 6,000 s and 480 s.
    assert (prefills.verdict, prefills.minutes_saved_a_day.value) == ("faster", 48)
    assert (prefills.prefill_change.value, prefills.decode_change.value) == (1, -0.2)
    assert compare(ours, theirs, (60, 6000)).verdict == "slower"
    assert compare(ours, theirs, None).minutes_saved_a_day is None


@pytest.mark.parametrize(
    "theirs", [[], [(None, 50)], [(None, None)] * 4, [(None, 25.5)] * 4], ids=["none", "one", "tiny", "2%"]
)
def test_too_little_is_no_difference(theirs):
    assert compare([(None, 25)] * 5, theirs, (1, 1)).verdict == "no-clear-difference"


def test_rounds_give_way_before_depth():
    def plan(seconds):
        return make_plan(DEPTHS, GPU, 20, seconds, 9000, compares=True)

    assert [(plan(s).rounds, plan(s).depths) for s in (9000, 5000)] == [(8, DEPTHS), (5, DEPTHS)]
    assert plan(600).rounds == 4 and 512 < max(plan(600).depths) < DEPTHS[0]
    # The real CPU server has time for one short prompt only.
    assert make_plan((126,) * 3, Pace(3.5, 3.5), 160, 460, 900, compares=True) == Plan(rounds=1)


def test_no_plan_exceeds_its_budget_or_the_time_that_clients_may_wait():
    chance = random.Random(1)
    for _ in range(2000):
        pace = Pace(10 ** chance.uniform(-4, 1), 10 ** chance.uniform(-3, 1))
        overhead, seconds, longest = (10 ** chance.uniform(0, top) for top in (2, 4, 4))
        sides = chance.choice((1, 2))
        plan = make_plan(DEPTHS, pace, overhead, seconds, longest, compares=sides == 2)
        work = sum(pace.seconds_for(depth, plan.reply) for depth in plan.depths)
        assert work + plan.rounds * sides * (overhead + work) <= seconds
        assert not plan.rounds or sides * (overhead + work) <= longest


def request(tokens, time=0, **fields):
    return RequestEvent(
        time=time, started_at=time, prompt_tokens=tokens, cached_tokens=0, source="cold", **fields
    )


def test_depths_and_hours_come_from_clients_only():
    work = {"prefill_seconds": 2, "output_tokens": 100, "decode_speed": 25}
    events = [request(1000 * n, **work) for n in range(1, 61)] + [request(9, is_verification=True)] * 99
    traffic = Traffic.of(events, now=2 * 86400)
    assert traffic == Traffic((11_000, 31_000, 51_000), (60, 120))
    assert max(traffic.depths_within(32_768)) < 30_000
    assert Traffic.of(events[-1:], 0) == Traffic()


def test_a_tiny_prefill_has_no_speed_even_if_there_is_no_other():
    speeds = Speeds([request(12, prefill_speed=3.0, output_tokens=2, decode_speed=900.0)])
    assert speeds.typical("prefill") is None
