"""The governor on real files and a written log. tests/daemon/test_governor.py has it under a daemon."""

import os
import time
from dataclasses import replace

import pytest

from ds4ctl.api import events as ev
from ds4ctl.cache.eviction.governor import Governor
from ds4ctl.cache.eviction.policy import Policy
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.kept import Kept
from ds4ctl.cache.target import CacheTarget
from ds4ctl.ds4.source_features import Traits
from ds4ctl.proxy import journal
from tests.support.checkpoints import MIB, evicted, stamped, stored, write_checkpoint
from tests.support.waiting import until


class Rig:
    def __init__(self, folder):
        self.cache, self.log = folder / "kv", folder / "1.log"
        self.journal = folder / "journal"
        self.cache.mkdir()
        self.log.touch()
        self.target = CacheTarget(
            self.cache, 10 * MIB, Traits("upstream", 2), ctx=4096, governed=True, running=True
        )
        self.indexer = Indexer(folder / "index.db", lambda: [self.log], self.target, journal=self.journal)
        self.governor = Governor(self.indexer)

    def old(self, text, **fields):
        return write_checkpoint(self.cache, text, created=time.time() - 3600, **fields)

    def govern(self, *lines, settled=True, **target):
        with open(self.log, "a") as log:
            log.write(stamped(*lines))
        self.indexer.set_target(replace(self.target, **target))
        until(self.indexer.read_log)
        until(lambda: self.governor.step(settled))
        assert self.governor.problem is None

    def reasons(self, kind):
        return {event.file: event.reason for event in self.indexer.recent(100) if event.kind == kind}


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.indexer.close()


def record(conversation, when, source, **fields):
    fields |= {"prompt_tokens": 1100, "cached_tokens": 1000, "output_tokens": 10}
    return ev.RequestEvent(time=when, started_at=when, conversation=conversation, source=source, **fields)


def patched(path, offset, value):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([value]), offset)
    return path


def test_only_the_servers_own_checkpoints_go(rig, tmp_path):
    target = write_checkpoint(tmp_path, "outside", size=20 * MIB, created=1)
    (rig.cache / target.name).symlink_to(target)
    (rig.cache / "folder").mkdir()
    write_checkpoint(rig.cache / "folder", "below", created=1)
    patched(rig.old("agent's session", size=8 * MIB), 5, 6)
    patched(rig.old("agent's system prompt", size=8 * MIB), 5, 5)
    patched(rig.old("titled"), 6, 8)
    patched(rig.old("foreign"), 0, 0)
    rig.old("other format", abi=0)
    os.truncate(rig.old("truncated"), 100)
    rig.old("renamed").rename(rig.cache / "backup.kv")
    rig.old("temporary").rename(rig.cache / f"{'a' * 40}.kv.tmp.1")
    untouchable = set(rig.cache.rglob("*"))
    ours = {rig.old(f"ours {number}").name for number in range(3)}
    rig.govern()
    assert set(rig.cache.rglob("*")) == untouchable and target.exists()
    assert rig.reasons("deletion").keys() == ours
    assert (rig.indexer.event_builder.totals.deletions, rig.indexer.event_builder.totals.evictions) == (3, 0)


@pytest.mark.parametrize("target", [{"governed": False}, {"running": False}])
def test_nothing_goes_unless_it_governs_a_running_server(rig, target):
    paths = [rig.old(str(number)) for number in range(20)]
    rig.govern(**target)
    assert all(path.exists() for path in paths)


def test_nothing_goes_before_every_text_is_read(rig, monkeypatch):
    paths = [rig.old(str(number)) for number in range(20)]
    rig.indexer.index.rescan()
    monkeypatch.setattr("ds4ctl.cache.eviction.governor._READING_SECONDS", -1)
    assert not rig.governor.step(True) and all(path.exists() for path in paths)


def test_a_file_that_changed_since_it_was_judged_stays(rig):
    path = rig.old("large", size=11 * MIB)
    rig.indexer.index.rescan()
    patched(path, 5, 6)
    rig.governor.step(True)
    assert path.exists()


def test_the_only_file_is_not_given_up_for_headroom(rig):
    path = rig.old("large", size=9 * MIB)
    rig.govern()
    assert path.exists()


def test_what_the_server_cannot_load_goes_first_but_not_while_fresh(rig):
    usable = [rig.old(str(number)) for number in range(8)]
    fresh, old = write_checkpoint(rig.cache, "fresh", tokens=10), rig.old("short", tokens=10)
    rig.govern(min_tokens=512)
    assert rig.reasons("deletion") == {old.name: "unusable"}
    assert all(path.exists() for path in (fresh, *usable))


def test_room_is_made_before_a_kept_file_returns_however_long_ago_it_went(rig):
    path = rig.old("kept", size=4 * MIB)
    Kept(rig.cache).keep(path.name)
    path.unlink()
    for number in range(10):
        rig.old(str(number))
    rig.govern(evicted(path, size=4 * MIB), governed=False)
    rig.indexer.add(ev.NoticeEvent(time=time.time(), message="") for _ in range(3000))
    rig.govern()
    assert path.exists() and rig.indexer.counted_bytes <= 10 * MIB
    assert [event.kind for event in rig.indexer.recent(2)] == ["deletion", "restored"]


def test_a_kept_file_that_vanishes_is_released_only_once_the_log_has_had_its_say(rig):
    path, kept = rig.old("kept"), Kept(rig.cache)
    kept.keep(path.name)
    path.unlink()
    rig.govern(settled=False)
    assert path.name in kept.files()
    rig.govern()
    assert rig.reasons("released") == {path.name: "it was deleted from outside"}
    assert not kept.files() and not path.exists()


def test_a_lower_budget_releases_what_exceeds_half_of_it(rig):
    older, newer = rig.old("older", size=2 * MIB), write_checkpoint(rig.cache, "newer", size=2 * MIB)
    for path in (older, newer):
        Kept(rig.cache).keep(path.name)
    rig.govern(budget=6 * MIB)
    assert list(Kept(rig.cache).files()) == [older.name]
    assert "half of the budget" in rig.reasons("released")[newer.name]


def test_a_burst_of_stores_widens_the_headroom(rig, monkeypatch):
    monkeypatch.setattr("ds4ctl.cache.eviction.governor._BURST_SECONDS", 60)
    for number in range(9):
        rig.old(str(number))
    rig.govern(stored(10), stored(10))
    assert not rig.reasons("deletion")
    rig.govern(stored(10), stored(10))
    assert len(rig.reasons("deletion")) == 2


@pytest.mark.parametrize("is_live", [True, False])
def test_hits_in_memory_keep_the_oldest_file(rig, is_live):
    oldest, now = rig.old("start<｜Assistant｜>"), time.time()
    for number in range(12):
        write_checkpoint(rig.cache, f"{number}<｜Assistant｜>", created=now - 900)
    rig.indexer.add([record("a", now - 3600, "disk", file=oldest.name)])
    rig.indexer.add(record("a" if is_live else "b", now, "live") for _ in range(200))
    rig.govern()
    assert oldest.exists() == is_live


def miss(prompt):
    return f"live kv cache miss live=900 prompt={prompt} common=1 reason=token-mismatch"


def start(prompt):
    return f"chat ctx=0..{prompt}:{prompt} prompt start"


def overfill(rig, **fields):
    return [rig.old(str(number), **fields) for number in range(12)]


@pytest.mark.parametrize(
    ("before", "last"),
    [
        ([miss(1500), stored(900)], start(1500)),
        (["batched mode enabled resident_sessions=2", miss(1500), miss(1800), start(1500)], start(1800)),
        (["batched mode enabled resident_sessions=2", miss(1500), start(1200)], start(1500)),
    ],
    ids=["one slot", "two misses", "an empty slot"],
)
def test_nothing_that_a_request_may_load_goes_between_its_miss_and_its_lookup(rig, before, last):
    paths = overfill(rig)
    rig.govern(*before)
    assert all(path.exists() for path in paths)
    rig.govern(last)
    assert rig.indexer.counted_bytes < 10 * MIB


def test_a_miss_that_is_logged_while_the_victims_are_chosen_stops_their_deletion(rig, monkeypatch):
    paths, choose = overfill(rig), Policy.victims

    def choose_as_a_request_arrives(*args):
        rig.log.write_text(stamped(miss(1500)))
        return choose(*args)

    monkeypatch.setattr(Policy, "victims", choose_as_a_request_arrives)
    rig.govern()
    assert all(path.exists() for path in paths)


def test_other_lines_that_come_meanwhile_wait_for_the_deletions_and_are_not_lost(rig, monkeypatch):
    overfill(rig)
    choose = Policy.victims

    def choose_as_a_short_request_arrives(*args):
        rig.log.write_text(stamped(miss(500)))
        return choose(*args)

    monkeypatch.setattr(Policy, "victims", choose_as_a_short_request_arrives)
    rig.govern()
    assert rig.reasons("deletion") and not rig.indexer.event_builder.requests.misses
    until(rig.indexer.read_log)
    assert [each.prompt for each in rig.indexer.event_builder.requests.misses] == [500]


@pytest.mark.parametrize(("flags", "may_go"), [(0, True), (4, False)])
def test_a_file_longer_than_the_prompt_may_go_meanwhile_unless_it_hides_reasoning(rig, flags, may_go):
    for path in overfill(rig):
        patched(path, 6, flags)
    rig.govern(miss(500))
    assert bool(rig.reasons("deletion")) == may_go


def test_the_file_of_a_waiting_request_is_spared_until_a_later_request_has_been_served(rig):
    needed = write_checkpoint(rig.cache, "question<｜Assistant｜>answer", created=1000)
    rig.indexer.add([record("a", 1000, "disk", file=needed.name)])
    rig.indexer.add(record("b", 2000, "live") for _ in range(1000))
    overfill(rig)
    now = time.time()
    journal.append(rig.journal, journal.Entry(request_id="1", path="/", arrived=now, conversation="a"))
    rig.govern()
    assert needed.exists() and rig.reasons("deletion")
    rig.indexer.add([record("b", now + 1, "live", arrived_at=now + 1)])
    rig.govern(budget=8 * MIB)
    assert not needed.exists()
