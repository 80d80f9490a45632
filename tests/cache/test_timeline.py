import random
import sqlite3
import time
from contextlib import closing

import pytest

from ds4ctl.api import events as ev
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.timeline import KEPT_SECONDS, Bucket, Timeline, UnsavedBuckets
from ds4ctl.ledger.writer import LedgerWriter
from tests.support.captures import capture_log, restore_cache
from tests.support.waiting import until

NOW = 1_780_000_200


def indexer_on(folder):
    indexer = Indexer(folder / "index.db", lambda: [folder / "server.log"], CacheTarget(folder / "kv"))
    while not indexer.read_log():
        pass
    return indexer


def whole(indexer, span):
    end = indexer.recent(1)[0].time
    return indexer.history.timeline(end, span).total(end - span)


@pytest.mark.parametrize("name", ["may-mixed", "august-mixed", "guard-mixed"])
def test_every_resolution_adds_up_to_the_totals_across_restarts(tmp_path, name):
    restore_cache(name, tmp_path / "kv")
    log = capture_log(name)
    for cut in [*sorted(random.Random(0).sample(range(len(log)), 4)), len(log)]:
        with (tmp_path / "server.log").open("ab") as file:
            file.write(log[file.tell() : cut])
        indexer_on(tmp_path).store.writer.close()  # Killed before it could save.
        indexer_on(tmp_path).close()
    with closing(indexer_on(tmp_path)) as indexer:
        totals, usage = indexer.event_builder.totals, indexer.event_builder.usage
        for span in KEPT_SECONDS.values():
            total = whole(indexer, span)
            assert (total.requests, total.evictions) == (totals.requests, totals.evictions)
            assert total.disk_tokens == totals.disk_tokens
            assert total.memory_tokens + total.disk_tokens == totals.cached_tokens
            assert total.prefilled_tokens == totals.prompt_tokens - totals.cached_tokens
            assert total.excursions == len(indexer.history.events(kinds=["excursion"]))
            assert (total.peak > usage.budget) == (usage.count > 0)


def test_a_save_that_fails_is_counted_once_when_it_succeeds(tmp_path):
    with closing(Indexer(tmp_path / "index.db", list, CacheTarget())) as indexer:
        indexer.add([ev.EvictionEvent(time=time.time())])
        with closing(sqlite3.connect(tmp_path / "index.db")) as other:
            other.execute("BEGIN IMMEDIATE")
            indexer.save()
            assert indexer.problem
    with closing(Indexer(tmp_path / "index.db", list, CacheTarget())) as indexer:
        assert whole(indexer, 300).evictions == 1


def test_a_scan_gives_the_level(tmp_path):
    with closing(Indexer(None, list, CacheTarget(restore_cache("may-mixed", tmp_path), 2**40))) as indexer:
        indexer.save()
        until(indexer.measure, "the files to be measured")
        indexer.save()
        total = indexer.history.timeline(time.time(), 300).total(0)
        assert (total.level, total.budget) == (sum(f.stat().st_size for f in tmp_path.glob("*.kv")), 2**40)


@pytest.mark.slow
def test_rows_are_bounded_and_an_old_level_still_holds():
    with closing(LedgerWriter(None)) as database:
        buckets = UnsavedBuckets()
        buckets.add_level(NOW - 30 * 86400, 700, 1000)
        for day in range(-20, 0):
            buckets.add([ev.EvictionEvent(time=NOW + day * 86400 + s) for s in range(0, 86400, 100)], None)
            database.save({}, (), {}, (), buckets)
            buckets.seconds.clear()
        for step, kept in KEPT_SECONDS.items():
            assert database.db["timeline"].count_where("step = ?", [step]) <= kept // step + 3
            bins = LedgerReader(database.db.conn).timeline(NOW, kept).bins(NOW, kept // 3, 3)
            assert [(slot.peak, slot.budget) for slot in bins] == [(700, 1000)] * 3
            assert sum(slot.evictions for slot in bins) == kept // 100


def test_nothing_is_known_before_the_first_level():
    timeline = Timeline(1, [(NOW - 15, Bucket(peak=9, level=4, budget=8))])
    assert [slot.peak for slot in timeline.bins(NOW, 10, 3)] == [None, 9, 4]


def test_time_saved_needs_a_measured_speed():
    slot = Bucket(memory_tokens=2000, disk_tokens=1000, load_seconds=0.5)
    assert Timeline(1).seconds_saved(slot) is None
    assert Timeline(1, prefill_speed=300).seconds_saved(slot) == 9.5
