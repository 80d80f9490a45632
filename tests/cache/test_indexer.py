import random
import sqlite3
import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from ds4ctl.api import events as ev
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.source_features import Traits
from ds4ctl.ledger import writer
from tests.support.captures import CAPTURES, capture_log, capture_truth, restore_cache
from tests.support.checkpoints import MIB, evicted, stamped, stored, write_checkpoint
from tests.support.waiting import until


class Node:
    def __init__(self, folder):
        self.cache, self.log, self.database = folder / "kv", folder / "1.log", folder / "index.db"
        self.cache.mkdir()
        self.indexer = None

    def open(self, budget=None, eviction=None):
        """As after kill -9: the last indexer gets no chance to save."""
        if self.indexer:
            self.indexer.store.writer.close()
        target = CacheTarget(self.cache, budget, Traits(eviction))
        self.indexer = Indexer(self.database, lambda: sorted(self.log.parent.glob("*.log")), target)
        return self.indexer

    def write(self, data):
        with open(self.log, "ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)

    def read(self, *bodies):
        self.write(stamped(*bodies))
        until(self.indexer.read_log)

    def measure(self):
        self.indexer.index.rescan()
        until(self.indexer.measure)

    def events(self, *kinds):
        self.indexer.save()
        return self.indexer.history.events(kinds=kinds)


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    node.indexer.close()


@pytest.fixture
def captured(monkeypatch):
    """Sets the clock and the zone to those of the captures, whose stamps have neither year nor zone."""
    time.tzset()
    monkeypatch.setattr(time, "time", lambda: 1_798_200_000.0)


@pytest.mark.parametrize("seed", range(4))
def test_each_line_counts_once_wherever_the_daemon_dies(node, captured, seed):
    chance = random.Random(seed)
    quote = stamped(f"chat ctx=0..9:9 invalid tool call dsml_snippet: SECRET\n{stored()}\nds4: SECRET error")
    data = capture_log(["may-mixed", "august-mixed"][seed % 2]) + quote.encode()
    cuts = sorted([*chance.sample(range(len(data)), 30), len(data) - len(stored()) - 20])
    for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True):
        node.write(data[start:end])
        node.open()
        node.read()
        if chance.random() < 0.7 or end >= cuts[-1]:
            node.indexer.save()
    whole = Indexer(None, lambda: [node.log], CacheTarget())
    until(whole.read_log)

    def facts(events):
        return [(event.time, event.kind, event.tokens, getattr(event, "source", None)) for event in events]

    assert node.open().event_builder.totals == whole.event_builder.totals
    assert facts(node.events()) == facts(whole.take_new_events())
    assert not any(b"SECRET" in path.read_bytes() for path in node.log.parent.glob("index.db*"))
    whole.close()


@pytest.mark.parametrize("name", CAPTURES)
def test_stores_replayed_late_are_tied_to_the_right_files(node, captured, name):
    truth = capture_truth(name)
    restore_cache(name, node.cache)
    node.write(capture_log(name))
    node.open()
    node.read()
    expected = []
    for number, run in enumerate(truth["runs"], 1):
        steps = [request for request in truth["requests"] if request["run"] == number] + [run["at_stop"]]
        expected += [prefix for step in steps for prefix in step.get("stored", [])]
    names = [event.file and event.file[:12] for event in node.events("store")]
    assert [
        (name, right) for name, right in zip(names, expected, strict=True) if name and name != right
    ] == []
    assert set(names) >= {file["name"][:12] for file in truth["files"]}


def test_twin_stores_are_told_apart_across_a_restart(node):
    paths = []
    for text in ("one", "two"):
        node.open()
        paths.append(write_checkpoint(node.cache, text))
        node.read(stored())
        node.indexer.save()
    assert [event.file for event in node.events("store")] == [path.name for path in paths]


def test_twin_stores_on_both_sides_of_a_second_keep_their_names(node, monkeypatch):
    second = int(time.time())
    monkeypatch.setattr(time, "time", lambda: second + 0.02)
    node.open()
    node.read()
    paths = [write_checkpoint(node.cache, str(created), created=created) for created in (second - 1, second)]
    node.read(stored(), stored())
    assert [event.file for event in node.events("store")] == [path.name for path in paths]


def test_a_file_that_no_scan_saw_is_named_by_its_eviction(node):
    node.open()
    node.read(stored(), evicted("/kv/a.kv"), stored(), evicted("/kv/a.kv"))
    assert [event.file for event in node.events("store")] == ["a.kv", "a.kv"]


@pytest.mark.parametrize("kind", ev.REMOVAL_KINDS)
def test_a_store_after_any_removal_is_named_by_its_hit(node, kind):
    about = {"time": time.time(), "file": "a.kv", "tokens": 1000, "size": MIB}
    removal = ev.decode_event({**about, "kind": kind, "reason": "idle", "by": "governor"})
    assert removal.removes_file
    unnamed = ev.StoreEvent(**{**about, "file": None})
    node.open().add([ev.StoreEvent(**about), removal, unnamed, ev.HitEvent(**about)])
    assert [event.file for event in node.events("store")] == ["a.kv", "a.kv"]


def test_analysis_comes_before_listeners_and_the_database(node):
    class Blaming:
        def resume(self, history):
            self.past = [event.kind for event in history.events()]

        def analyze(self, event):
            return replace(event, cause="long-prompt") if isinstance(event, ev.RequestEvent) else event

        def take_revised(self):
            return []

    node.open()
    node.read(stored())
    node.indexer.close()
    analysis, heard = Blaming(), []
    node.indexer = Indexer(node.database, lambda: [node.log], CacheTarget(node.cache), analysis)
    node.indexer.on_event.append(heard.append)
    node.read("chat ctx=0..9:9 prompt start", "chat ctx=0..9:9 gen=1 finish=stop 1.0s")
    assert analysis.past == ["store"]
    assert [event.cause for event in heard] == ["long-prompt"]
    assert node.events("request") == heard


def test_a_nameless_eviction_is_tied_to_the_file_that_went(node):
    paths = [write_checkpoint(node.cache, str(hits), hits=hits) for hits in range(3)]
    node.open()
    for path in paths[:2]:
        path.unlink()
    node.read(evicted(hits=0), evicted(hits=5), evicted(hits=2))
    assert [event.file for event in node.events("eviction")] == [paths[0].name, paths[1].name, None]


@pytest.mark.parametrize("first", ["log", "files", "files, long before"])
@pytest.mark.slow
def test_an_overshoot_that_both_show_counts_once(node, first):
    old = write_checkpoint(node.cache, "old", tokens=5, size=2 * MIB)
    indexer = node.open(3 * MIB, "decay")
    node.measure()
    write_checkpoint(node.cache, "new", size=2 * MIB)
    if first == "files":
        indexer.index.rescan()
        indexer.measure()
    elif first != "log":
        node.measure()
    node.read(stored(size=2 * MIB))
    node.measure()
    old.unlink()
    node.read(evicted(old, tokens=5, size=2 * MIB))
    node.measure()
    assert [event.peak_bytes for event in node.events("excursion")] == [4 * MIB]
    assert indexer.cache_summary().excursions == 1


@pytest.mark.parametrize("cause", ["files-added", "budget-lowered"])
@pytest.mark.slow
def test_a_lasting_excursion_survives_a_restart(node, cause):
    node.open(9 * MIB if cause == "budget-lowered" else MIB, "upstream").save()
    path = write_checkpoint(node.cache, "big", size=2 * MIB)
    for _ in range(2):
        node.open(MIB, "upstream")
        node.measure()
        node.indexer.save()
        assert node.indexer.cache_summary().over_budget
    path.unlink()
    node.measure()
    assert [(e.kind, e.cause) for e in node.events()] == [
        ("excursion-start", cause),
        ("excursion", cause),
    ]


def test_the_next_log_ends_the_last_run(node):
    node.open()
    node.write(stamped("chat ctx=0..9:9 prompt start").strip())
    node.log = node.log.with_name("2.log")
    node.read(stored())
    assert [event.kind for event in node.events()] == ["request", "store"]


@pytest.mark.parametrize("key", ["chronicle", "log", "directory"])
@pytest.mark.parametrize("damage", ["{", "{}"])
def test_an_unreadable_row_of_state_costs_no_history_and_doubles_none(node, key, damage):
    node.open()
    node.read(stored())
    node.indexer.close()
    with closing(sqlite3.connect(node.database)) as connection, connection:
        connection.execute("UPDATE state SET value = ? WHERE key = ?", [damage, key])
    assert node.open().problem is None
    node.read(stored())
    assert [event.kind for event in node.events()] == ["store", "notice", "store"]
    assert not list(node.database.parent.glob("*.damaged-*"))


def test_a_damaged_database_is_set_aside_and_rebuilt_from_the_log(node):
    node.open()
    node.read(stored())
    node.indexer.close()
    node.database.write_bytes(b"noise" * 1000)
    assert node.open().problem is None
    node.read()
    assert [event.kind for event in node.events()] == ["notice", "store"]
    assert list(node.log.parent.glob("index.db.damaged-*"))


def test_a_deleted_database_comes_back_with_its_totals(node):
    node.open()
    node.read(stored())
    node.indexer.save()
    node.database.unlink()
    node.read(stored())
    node.indexer.save()
    assert node.open().event_builder.totals.stores == 2


@pytest.mark.slow
def test_a_locked_database_loses_nothing(node):
    node.open().save()
    with closing(sqlite3.connect(node.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        indexer = node.open()
        node.read(stored())
        indexer.save()
        assert "locked" in indexer.problem
        assert [event.kind for event in indexer.recent(5)] == ["store"]
    indexer.close()
    assert indexer.problem is None
    node.open()
    assert len(node.events("store")) == 1


@pytest.mark.slow
def test_what_is_logged_while_the_database_will_not_open_is_saved_by_the_next_daemon(node, monkeypatch):
    monkeypatch.setattr(writer, "_OPEN_SECONDS", 0)
    node.open()
    node.read(stored())
    node.indexer.close()
    with closing(sqlite3.connect(node.database)) as other:
        other.execute("PRAGMA locking_mode = EXCLUSIVE")
        other.execute("BEGIN EXCLUSIVE")
        indexer = node.open()
        node.read(stored())
        indexer.on_saved.append(pytest.fail)  # The log must not be trimmed.
        indexer.save()
        assert "Cannot open" in indexer.problem
    assert node.open().problem is None
    node.read()
    assert [event.kind for event in node.events()] == ["store", "store"]


def test_a_save_that_fails_midway_leaves_nothing(node):
    node.open().save()
    db = node.indexer.store.writer.db
    db.execute("CREATE TRIGGER fail BEFORE INSERT ON timeline BEGIN SELECT raise(ABORT, 'refused'); END")
    write_checkpoint(node.cache, "new")
    node.read(stored())
    assert node.events() == [] and "refused" in node.indexer.problem
    assert (db["files"].count, node.indexer.history.totals().stores) == (0, 0)


def test_a_newer_database_is_left_alone(node):
    node.open().store.writer.db["_sqlite_migrations"].insert(
        {"migration_set": "ds4ctl", "name": "from_the_future", "applied_at": "2030"}
    )
    node.indexer.close()
    before = node.database.read_bytes()
    node.open()
    node.read(stored())
    assert len(node.events()) == 1
    assert "newer ds4ctl" in node.indexer.problem
    assert node.database.read_bytes() == before


def test_history_is_bounded_by_age_and_count(node, monkeypatch):
    now = time.time()
    node.open().add(ev.NoticeEvent(time=now - days * 86400, message="") for days in (100, 91, 89, 3, 2, 1))
    assert [event.id for event in node.events()] == [3, 4, 5, 6]
    monkeypatch.setattr(writer, "KEPT_EVENTS", 2)
    node.open().add([ev.NoticeEvent(time=now, message="")])
    assert [event.id for event in node.events()] == [6, 7]
