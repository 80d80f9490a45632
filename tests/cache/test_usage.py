"""The parts of a request's time, and their sums over the ledger."""

import json
import random
import sqlite3
import time
from collections import defaultdict
from contextlib import closing

import pytest
from msgspec.structs import asdict

from ds4ctl.api.events import LOG_ENDED, ListeningEvent, MissEvent, ProxiedEvent, RequestEvent, ServerEvent
from ds4ctl.api.usage import UsageRow, split_time, work_in
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.ledger import usage
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.writer import LedgerWriter
from ds4ctl.requests.tracker import WENT_AWAY
from tests.support.stored_home import HOMES

DONE = {"prefill_seconds": 4, "seconds": 10, "output_tokens": 60, "decode_speed": 10, "outcome": "stop"}
CUT = DONE | {"seconds": None, "output_tokens": 50, "outcome": "unfinished"}
RESENT = DONE | {"wait_seconds": 20, "earlier_seconds": 3}
IN_PREFILL = {"prefilled_tokens": 600, "prefill_speed": 200, "outcome": "unfinished"}


def request(time=0, **fields):
    return RequestEvent(
        time=time, started_at=time, prompt_tokens=1000, cached_tokens=200, source="disk", **fields
    )


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (DONE, (None, 0, 4, 6, 0)),
        (DONE | {"wait_seconds": 3, "load_seconds": 0.5, "seconds_lost": 2}, (2.5, 0.5, 4, 6, 2)),
        (RESENT | {"held_seconds": 17}, (17, 0, 4, 6, 0)),
        (RESENT | {"held_seconds": 15}, (15, 0, 6, 6, 2)),
        (DONE | {"seconds_lost": 99}, (None, 0, 4, 6, 10)),
        (DONE | {"client_left": True, "wait_seconds": 0, "total_seconds": 5}, (0, 0, 4, 6, 6)),
        (CUT | {"error": LOG_ENDED}, (None, 0, 4, 5, 0)),
        (CUT | {"error": "the server went away"}, (None, 0, 4, 5, 5)),
        (CUT | {"client_left": True, "wait_seconds": 1, "total_seconds": 12}, (1, 0, 4, 7, 7)),
        (IN_PREFILL | {"error": "the server went away"}, (None, 0, 3, 0, 3)),
        ({"seconds": 2, "output_tokens": 0, "outcome": "error", "error": "failed"}, (None, 0, 2, 0, 2)),
    ],
)
def test_the_parts_of_a_request(fields, expected):
    assert split_time(request(**fields)) == expected


def test_a_prefill_that_is_cut_and_repeated_is_lost_once():
    cut = request(conversation="a", client_left=True, **IN_PREFILL)
    other, again = (request(conversation=name, seconds_lost=3.5, **DONE) for name in "ba")
    assert [row.lost_seconds for _, row in work_in([cut, other, again, again])] == [3, 3.5, 0.5, 3.5]


@pytest.fixture
def writer(monkeypatch):
    monkeypatch.setattr(usage, "BLOCK_EVENTS", 10)
    with closing(LedgerWriter(None)) as writer:
        yield writer


@pytest.fixture
def zone(monkeypatch):
    def enter(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield enter
    monkeypatch.undo()
    time.tzset()


def save(writer, events):
    writer.save({}, events, {}, ())
    while usage.store_sums(writer.db):
        pass


def random_event(dice, number, when):
    client = dice.choice(["pi/1", "pi/2", "codex/1", None])
    fields = dice.choice([DONE, CUT, IN_PREFILL]) | {
        "seconds_lost": dice.randrange(3),
        "wait_seconds": number,
    }
    return dice.choice(
        [
            request(when, id=number, client=client, model=dice.choice("ab"), **fields),
            ProxiedEvent(id=number, time=when, started_at=when - 2, path="", forwarded_at=when),
            MissEvent(id=number, time=when),
        ]
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_sums_match_the_events_through_corrections_and_pruning(writer, seed, monkeypatch):
    dice, events, now = random.Random(seed), {}, time.time()
    monkeypatch.setattr("ds4ctl.ledger.writer.KEPT_EVENTS", 93)
    monkeypatch.setattr("ds4ctl.ledger.writer._PRUNED_AT_ONCE", 20)
    names = {
        "day": lambda each: time.strftime("%Y-%m-%d", time.localtime(each.time)),
        "client": lambda each: each.client and each.client[:-2],
        "model": lambda each: each.model,
    }
    for first in range(1, 200, 13):
        numbers = [*range(first, first + 13), *dice.sample(list(events), min(len(events), 2))]
        changed = {n: random_event(dice, n, now - 500 * (300 - n) + dice.uniform(0, 900)) for n in numbers}
        save(writer, list(changed.values()))
        writer.prune(now)
        events = {n: each for n, each in (events | changed).items() if n > first + 12 - 93}
        by, since = dice.choice(list(names)), dice.choice([0, dice.choice(list(events.values())).time])
        groups = defaultdict(list)
        for each in events.values():
            if isinstance(each, RequestEvent) and each.time >= since:
                groups[names[by](each)].append(next(work_in([each]))[1])
        expected = {name: UsageRow.total(rows, name) for name, rows in groups.items()}
        assert {row.name: row for row in writer.reader.usage(by, since)} == expected
    assert writer.db.table("usage").count > 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("EST5EDT,M3.2.0,M11.1.0", [("2026-10-31", 48), ("2026-11-01", 100), ("2026-11-02", 44)]),
        ("NPT-5:45", [("2026-10-31", 9), ("2026-11-01", 96), ("2026-11-02", 87)]),
    ],
)
def test_days_are_local_whatever_the_zone_was_when_they_were_summed(writer, zone, name, expected):
    first = 1_793_462_400  # 2026-10-31 16:00 UTC.
    save(writer, [request(first + 900 * n, id=n + 1, **DONE) for n in range(192)])
    zone(name)
    assert [(row.name, row.requests) for row in writer.reader.usage("day")] == expected


def test_requests_that_name_no_model_have_that_of_the_server(writer):
    gave_up = ProxiedEvent(id=31, time=40, started_at=10, path="", client="pi/1")
    loaded = ServerEvent(id=2, time=2, state="starting", model="a\udcff.gguf")
    save(writer, [request(id=1, **DONE), loaded, request(id=25, **DONE), gave_up])
    assert {
        row.name: (row.requests, row.unserved, row.wait_seconds) for row in writer.reader.usage("model")
    } == {
        None: (1, 0, None),
        "a\\udcff.gguf": (1, 1, 30),
    }


@pytest.mark.parametrize("home", sorted(HOMES.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_database_gives_its_totals_before_and_after_its_migration(home, tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "BLOCK_EVENTS", 10)
    stored, path = json.loads(home.read_text()), tmp_path / "index.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("\n".join(stored["database"]))
    with open_ledger(path) as ledger:
        before = ledger.usage("model")
    with closing(LedgerWriter(path)) as migrated:
        save(migrated, [])
        assert migrated.db.table("usage").count and migrated.reader.usage("model") == before
    total = asdict(UsageRow.total(before))
    for name in ("requests", "prompt_tokens", "cached_tokens"):
        assert total[name] == stored["shown"]["totals"][name]


@pytest.mark.parametrize(
    ("error", "status", "unserved"), [("context-full", 400, 1), ("rejected", 400, 1), ("rejected", 500, 0)]
)
def test_a_request_that_the_server_refuses_is_unserved(writer, error, status, unserved):
    fields = {"client": "pi/1", "forwarded_at": 1, "error": error, "status": status}
    save(writer, [ProxiedEvent(id=1, time=2, started_at=1, path="", **fields)])
    assert [(row.name, row.unserved) for row in writer.reader.usage("client")] == [("pi", 1)] * unserved


def test_a_wait_names_the_client_ahead_even_if_the_reply_took_longer():
    fay = request(wait_seconds=18, queued_seconds=18, behind=("erin/1",), cause="long-prompt", **DONE)
    assert "waited 18s behind erin" in fay.describe()


def test_a_crash_loses_the_dead_servers_time_and_not_the_prefill_that_was_needed():
    both = {
        "prompt_tokens": 1504,
        "cached_tokens": 0,
        "source": "cold",
        "request_id": "a",
        "conversation": "a",
    }
    cut = RequestEvent(time=1, started_at=1, outcome="unfinished", error=WENT_AWAY, wait_seconds=0, **both)
    death = ServerEvent(time=2.7, state="backoff", previous="serving", failure="crash", reason="killed")
    times = {"wait_seconds": 3.5, "earlier_seconds": 0, "held_seconds": 1.8, "prefill_speed": 376}
    again = RequestEvent(time=14.5, started_at=4.5, **times, **both, **DONE)
    analyzer = Analyzer()
    events = [*map(analyzer.analyze, [cut, death, ListeningEvent(time=4.4, url="", slots=1), again])]
    total = UsageRow.total([row for _, row in work_in(events)])
    assert (total.wait_seconds, total.lost_seconds, total.time.whole) == (1.8, 1.7, 13.5)
    assert [(each.id, each.seconds_lost) for each in analyzer.findings()] == [("crashing", 1.7)]
    assert "waited 1.8s" in events[-1].describe() and "1.7s lost to crashing" in events[-1].describe()
