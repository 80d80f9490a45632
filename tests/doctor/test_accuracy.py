"""Findings against traffic whose causes are known. benchmarks/accuracy.py runs many more days."""

import tomllib

import pytest

from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import GIB, MIB, parse_size
from tests.support.accuracy.score import Score, analyze_lines, events_of, with_records
from tests.support.accuracy.traffic import CTX, play

pytestmark = pytest.mark.slow
SEED = 6


def test_the_named_causes_are_right_and_healthy_days_have_no_finding():
    proxied, bare = Score(), Score()
    for seed in range(18):
        day = play(seed)
        events = events_of(day.lines)
        proxied.add(day, with_records(events, day))
        bare.add(day, events)
    assert bare.named.total() > 150
    assert bare.right_causes >= 0.95
    assert bare.explained >= 0.85  # One bad day weighs much among so few.
    assert proxied.named_rightly == proxied.named
    assert proxied.explained >= 0.98
    for score in (proxied, bare):
        assert (score.healthy_days, score.healthy_days_with_findings) == (6, 0)


def findings_of(day, **setup):
    findings = analyze_lines(day.lines)[0].findings(
        setup=ServerSetup(managed=True, ctx=CTX, args=(), **setup)
    )
    return {finding.id: finding for finding in findings}


def flags_of(change):
    if change.key == "cache.budget":
        return ["--kv-disk-space-mb", parse_size(change.value) // MIB]
    assert change.key == "server.args"
    return tomllib.loads(f"args = {change.value}")["args"]


@pytest.mark.parametrize(
    ("finding", "habits", "args", "setup"),
    [
        ("cold-limit", ("long-opening",), (), {}),
        (
            "early-eviction",
            ("two-agents", "small-budget"),
            (),
            {"governed": True, "budget": GIB, "advised_budget": 64 * GIB},
        ),
        ("store-failing", ("two-agents",), ("--kv-disk-space-mb", 200), {"budget": 200 * MIB}),
    ],
)
def test_the_setting_of_a_remedy_ends_the_loss(finding, habits, args, setup):
    def prefilled(day):
        return sum(request.uncached_tokens for request in analyze_lines(day.lines)[1])

    before = play(SEED, habits, more_args=args, folders=1)
    change = findings_of(before, **setup)[finding].change
    after = play(SEED, habits, more_args=flags_of(change), folders=1)
    assert sum(truth.lost_tokens for truth in before.requests) > 4096
    assert sum(truth.lost_tokens for truth in after.requests) < 1000
    assert prefilled(after) < prefilled(before)
    assert finding not in findings_of(after)


def test_a_wider_interval_writes_less():
    def written(day):
        return sum(
            float(line.split("size=")[1].split()[0]) for line in day.lines if "reason=continued" in line
        )

    before = play(3, ("timestamp",), steps=20, more_args=("--kv-cache-continued-interval-tokens", 4096))
    # One day writes too little for the finding, so its log is repeated, without the start of the server.
    stores = [line for line in before.lines if "reason=continued" in line]
    analyzer = analyze_lines(before.lines + stores * int(110 * 1024 / written(before)))[0]
    findings = analyzer.findings(setup=ServerSetup(managed=True, args=(), continued=4096))
    change = next(finding.change for finding in findings if finding.id == "write-volume")
    assert written(play(3, ("timestamp",), steps=20, more_args=flags_of(change))) < 0.6 * written(before)
