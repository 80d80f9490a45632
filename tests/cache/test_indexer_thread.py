import os
import shutil
import sqlite3
import sys
import threading
from contextlib import closing

import pytest

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.indexer_thread import IndexerThread
from ds4ctl.cache.target import CacheTarget
from tests.support.checkpoints import stamped, stored, write_checkpoint
from tests.support.waiting import until


@pytest.fixture
def updates(tmp_path, caplog):
    (tmp_path / "kv").mkdir()
    (tmp_path / "logs").mkdir()
    updates = []
    indexer = Indexer(tmp_path / "index.db", lambda: [tmp_path / "logs/1.log"], CacheTarget(tmp_path / "kv"))
    indexer_thread = IndexerThread(indexer, tmp_path / "logs", updates.append)
    until(lambda: updates)
    yield updates
    indexer_thread.close()
    assert not caplog.get_records("call")


def indexed(folder):
    with closing(sqlite3.connect(folder / "index.db")) as connection:
        return {name for (name,) in connection.execute("SELECT name FROM files")}


def test_a_store_is_published_with_its_file(tmp_path, updates):
    path = write_checkpoint(tmp_path / "kv", "SECRET")
    (tmp_path / "logs/1.log").write_text(stamped(stored()))
    [event] = until(lambda: [event for update in updates for event in update.events])
    assert (event.kind, event.file, updates[-1].cache.entries) == ("store", path.name, 1)
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("index.db*"))


def test_the_index_follows_a_directory_that_is_deleted_replaced_or_linked(tmp_path, updates):
    cache = tmp_path / "kv"

    def is_followed(text):
        for number in range(2):
            write_checkpoint(cache, f"{text} {number}")
            until(lambda: indexed(tmp_path) == set(os.listdir(cache)), text, timeout=20)

    is_followed("first")
    shutil.rmtree(cache)
    until(lambda: not indexed(tmp_path))
    cache.mkdir()
    is_followed("made again")
    shutil.rmtree(cache)
    cache.mkdir()
    is_followed("made again at once")
    cache.rename(tmp_path / "old")
    for target in ("a", "b"):
        (tmp_path / target).mkdir()
        cache.unlink(missing_ok=True)
        cache.symlink_to(target)
        is_followed(f"linked to {target}")


@pytest.mark.soak
@pytest.mark.slow
def test_a_burst_larger_than_the_watchers_queue(tmp_path, updates):
    names = {str(number) for number in range(17_000)}
    for name in names:
        os.close(os.open(tmp_path / "kv" / name, os.O_CREAT))
    until(lambda: updates[-1].cache.ignored_files == len(names), timeout=60)
    assert indexed(tmp_path) == names


@pytest.mark.skipif(sys.platform == "darwin", reason="APFS refuses names that are not UTF-8")
def test_a_name_that_is_not_text(tmp_path, updates):
    (tmp_path / "kv" / os.fsdecode(b"\xff'.kv")).touch()
    assert until(lambda: indexed(tmp_path)) == {"\\udcff'.kv"}


def test_a_job_that_fails_is_logged_and_the_next_one_runs(caplog):
    with closing(IndexerThread(Indexer(None, list, CacheTarget()), None, lambda _: None)) as thread:
        thread.submit(lambda _: 1 / 0)
        assert thread.submit(lambda _: "done").result(30) == "done"
    assert "ZeroDivisionError" in caplog.text


def test_a_failed_round_shows_until_one_succeeds():
    failures = [OSError("the disk is gone")]

    def logs():
        if failures:
            raise failures[0]
        return []

    with closing(IndexerThread(Indexer(None, logs, CacheTarget()), None, lambda _: None)) as thread:
        assert until(lambda: thread.error) is failures[0]
        failures.clear()
        until(lambda: thread.submit(lambda _: thread.error is None).result(30))


def test_closing_gives_up_on_a_stuck_thread(monkeypatch):
    monkeypatch.setattr("ds4ctl.cache.indexer_thread._STUCK_SECONDS", 0)
    thread = IndexerThread(Indexer(None, list, CacheTarget()), None, lambda _: None)
    disk_answers = threading.Event()
    stuck = thread.submit(lambda _: disk_answers.wait(60))
    until(stuck.running)
    thread.close()
    assert not stuck.done()
    disk_answers.set()
    monkeypatch.undo()
    thread.close()
