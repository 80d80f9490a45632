"""A small run of a probe in benchmarks/leaks.py. It catches a leak of a descriptor, thread or task."""

import pytest

from ds4ctl.server.logs import KEPT_LOGS
from tests.support import leaks


def test_nothing_grows(node, monkeypatch):
    # A run this short ends before the daemon's bounded buffers are full. It may also span the first read of
    # the builds' speeds, a second after the start, whose descriptor SQLite keeps for the next reader.
    slack = {"Python blocks": 12_000, "descriptors": 1}
    monkeypatch.setattr(leaks, "SLACK", leaks.SLACK | slack)
    assert [result for result in leaks.requests(node, 120) if not result[-1]] == []


@pytest.mark.soak
def test_a_planted_leak_of_each_kind_is_found(node):
    leaks.plant_leak(node, leaks.ONE_OF_EACH_KIND)
    _, figure, is_met = next(leaks.connections(node, 90))
    assert not is_met and figure.count("GROWING") == len(leaks.SLACK)


def test_logs_past_their_retention_are_found(node):
    node.up()
    for number in range(KEPT_LOGS + 1):
        (node.home.logs / f"server-{number + 2:08}.log").touch()
    _, figure, is_met = leaks.retention(node)
    assert not is_met and f"{KEPT_LOGS + 2} logs (OVER" in figure
