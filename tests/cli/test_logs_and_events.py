import json
import subprocess
import time

import pytest

from ds4ctl.api.events import RequestEvent
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.cli.events import event_line
from ds4ctl.home import Home
from ds4ctl.server.logs import run_logs
from tests.support.captures import capture_log, capture_truth
from tests.support.checkpoints import stamped
from tests.support.command import DS4CTL, ds4ctl, ds4ctl_json
from tests.support.waiting import until


@pytest.fixture
def home():
    home = Home.find(None)
    home.logs.mkdir(parents=True)
    return home


def record(home, number, data):
    (home.logs / f"server-{number:08}.log").write_bytes(data)
    indexer = Indexer(home.database, lambda: run_logs(home.logs), CacheTarget())
    until(indexer.read_log)
    indexer.close()


def test_events_and_logs_need_no_daemon(home, monkeypatch):
    monkeypatch.setattr("ds4ctl.ledger.writer.KEPT_SECONDS", 10**9)
    record(home, 1, capture_log("may-mixed") + b"one\n")
    record(home, 2, b"two\x1b[2J\n")
    evictions = ds4ctl_json("events", "-k", "eviction", "-n", 10**30)
    assert len(evictions) == capture_truth("may-mixed")["grep"]["evicted"]
    kinds = [line.split()[2] for line in ds4ctl("events", "-n", 500).stdout.splitlines()]
    assert kinds.count("request") == capture_truth("may-mixed")["grep"]["prompt_start"]
    assert "eviction" in kinds and not {"hit", "miss"} & set(kinds)
    assert len(ds4ctl("events").stdout.splitlines()) == 50
    assert ds4ctl("logs", "-n", 2).stdout == "one\ntwo\ufffd[2J\n"


def test_since_gives_all_events_of_that_time_and_no_others(home):
    def lines(age, count):
        stamp = time.strftime("%m%d %H:%M:%S", time.localtime(time.time() - age))
        return f"{stamp} ds4-server: listening on http://{age}\n".encode() * count

    record(home, 1, lines(7200, 3) + lines(600, 60))
    recent = ds4ctl_json("events", "--since", "1h", "-k", "listening")
    assert [event["url"] for event in recent] == ["http://600"] * 60
    assert len(ds4ctl("events", "--since", "3h", "-k", "listening").stdout.splitlines()) == 63
    assert ds4ctl_json("events", "--since", "3h", "-n", 2, "-k", "listening") == recent[-2:]
    assert ds4ctl_json("events", "--since", "1m") == []


@pytest.mark.parametrize("command", ["logs", "events"])
def test_following_crosses_a_restart(home, command):
    record(home, 1, stamped("listening on http://first").encode())
    with subprocess.Popen([*DS4CTL, command, "-f", "--json"], stdout=subprocess.PIPE) as follower:
        try:
            assert "first" in str(json.loads(follower.stdout.readline()))
            record(home, 2, stamped("listening on http://second").encode())
            assert "second" in str(json.loads(follower.stdout.readline()))
        finally:
            follower.kill()


def test_missing_or_damaged_history(home):
    for command in ("logs", "events"):
        assert "ds4ctl up" in ds4ctl(command, expect=1).stderr
    home.database.write_bytes(b"noise" * 1000)
    assert "Cannot read" in ds4ctl("events", expect=1).stderr


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"seconds": 30, "wait_seconds": 10, "total_seconds": 40}, "0 out, 40s in all"),
        ({"client_left": True, "wait_seconds": 10, "total_seconds": 15}, "0 out, 15s in all"),
        ({"error": "the server went away"}, "0 out"),
    ],
)
def test_a_requests_line_ends_with_the_time_that_its_client_spent_if_that_is_known(fields, ending):
    event = RequestEvent(time=70, started_at=10, prompt_tokens=5, cached_tokens=0, source="cold", **fields)
    assert event_line(event).endswith(ending)
