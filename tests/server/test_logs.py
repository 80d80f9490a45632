import os
import random

import pytest

from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.log.reader import Tail, last_lines
from ds4ctl.server.logs import bytes_on_disk, prune_logs, run_logs, trim_log
from tests.support.checkpoints import stamped

KEEP = 256 * 1024


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server-00000001.log"


def numbered(start, count):
    return [f"line {number} {'x' * (number % 90)}" for number in range(start, start + count)]


def append(path, lines):
    with path.open("a") as file:
        file.write("".join(f"{line}\n" for line in lines))


def drain(tail):
    lines = tail.read()
    while not tail.at_end:
        lines += tail.read()
    return lines


def trimmed(log, lines):
    append(log, lines)
    tail = Tail(log)
    drain(tail)
    trim_log(tail, KEEP)
    tail.close()


def test_a_long_run_stays_small_and_counts_each_request_once_across_daemons(log, tmp_path):
    chance, written = random.Random(0), 0
    for _ in range(6):
        indexer = Indexer(tmp_path / "index.db", lambda: [log], CacheTarget())
        indexer.on_saved.append(lambda tail: trim_log(tail, KEEP))
        count = chance.randrange(2000, 5000)
        turn = stamped("chat ctx=0..9:9 prompt start", "chat ctx=0..9:9 gen=1 finish=stop 0.1s")
        append(log, turn.splitlines() * count)
        written += count
        size = log.stat().st_size
        while not indexer.read_log():
            indexer.save()
        indexer.close()
        assert indexer.event_builder.totals.requests == written
        assert log.stat().st_size == size
    assert bytes_on_disk(log.stat()) < 2 * KEEP < size / 4


def test_a_follower_that_keeps_up_sees_every_line_once(log):
    follower, seen = Tail(log), []
    for start in range(0, 40_000, 2000):
        trimmed(log, numbered(start, 2000))
        seen += drain(follower)
    assert seen == numbered(0, 40_000)


@pytest.mark.parametrize("read_before", [0, 100, 5000])
def test_a_reader_left_behind_skips_the_hole_and_repeats_nothing(log, read_before):
    append(log, numbered(0, read_before))
    reader = Tail(log)
    seen = drain(reader)
    trimmed(log, numbered(read_before, 40_000 - read_before))
    seen += drain(reader)
    everything = numbered(0, 40_000)
    gap = next(index for index, line in enumerate(seen) if line != everything[index])
    assert gap >= max(read_before, 1000)
    assert seen[gap:] == everything[gap - len(seen) :]
    assert KEEP - 100 < sum(len(line) + 1 for line in seen[gap:]) < 2 * KEEP


def test_the_last_lines_stop_at_the_hole(log):
    trimmed(log, numbered(0, 40_000))
    lines = last_lines(log, 40_000)
    assert 4000 < len(lines) < 8000
    assert lines == numbered(40_000 - len(lines), len(lines))


def test_a_linked_copy_is_left_whole(log, tmp_path):
    log.touch()
    os.link(log, tmp_path / "mine")
    trimmed(log, numbered(0, 40_000))
    assert (tmp_path / "mine").read_text().splitlines() == numbered(0, 40_000)


def test_holes_do_not_count_against_retention(log, tmp_path):
    with log.open("wb") as file:
        file.truncate(2**30)
    current = tmp_path / "server-00000002.log"
    current.touch()
    prune_logs(tmp_path, current)
    assert run_logs(tmp_path) == [log, current]
