import json
import subprocess

import pytest

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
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
    assert len(ds4ctl("events", "-n", 500).stdout.splitlines()) == 500
    assert ds4ctl("logs", "-n", 2).stdout == "one\ntwo\ufffd[2J\n"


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
