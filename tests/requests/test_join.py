"""The join of the journal and the log, on seeded traffic whose truth is known, and on a clock of its own."""

import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from itertools import permutations

import pytest
from msgspec.structs import replace

from ds4ctl.api.usage import UsageRow, split_time
from ds4ctl.cache import indexer as indexer_module
from ds4ctl.cache import log_follower
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.proxy import journal
from ds4ctl.proxy.journal import Entry, ErrorKind
from ds4ctl.requests import join
from ds4ctl.requests.journal_reader import read_entries
from tests.support.soak import variants

START = time.time() // 1 - 3600 + 0.37


class Rig:
    """A proxy and a server that follow a script, and a daemon that reads what they write."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.journal, self.now = folder, folder / "requests.jsonl", START
        self.script, self.run, self.indexer = deque(), 0, None
        for module in (join, log_follower, indexer_module):
            monkeypatch.setattr(module, "time", self)

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds
        while self.script and self.script[0][0] <= self.now:
            when, what = self.script.popleft()
            if isinstance(what, Entry):
                journal.append(self.journal, what)
                continue
            self.run += what.startswith("listening")
            with open(self.folder / f"{self.run:04}.log", "a") as log:
                log.write(f"{time.strftime('%m%d %H:%M:%S', time.localtime(when))} ds4-server: {what}\n")

    def at(self, seconds, what):
        self.script = deque(sorted([*self.script, (START + seconds, what)], key=lambda each: each[0]))

    def entry(self, name, arrived, *sent, **times_and_more):
        """Writes the lines that the proxy would. Times count from the start."""
        more = {
            key: START + value if key in ("answered", "left", "ended") and value is not None else value
            for key, value in times_and_more.items()
        }
        entry = Entry(request_id=name, path="/v1/messages", arrived=START + arrived, client=f"{name}/1")
        entry.body_bytes = more.get("body_bytes", 0)
        for when in sent:
            entry = replace(entry, sent=(*entry.sent, START + when), is_own=more.get("is_own", False))
            self.at(when, entry)
        if "ended" in more:
            self.at(times_and_more["ended"], replace(entry, conversation=f"of-{name}", **more))

    def served(self, prompt, start, end):
        span = f"chat ctx=0..{prompt}:{prompt}"
        self.at(start, f"{span} prompt start")
        self.at((start + end) / 2, f"{span} prompt done {(end - start) / 2:.3f}s")
        self.at(end, f"{span} gen=5 finish=stop {end - start:.3f}s")

    def restart(self):
        """As after kill -9."""
        if self.indexer:
            self.indexer.store.writer.close()
        logs = lambda: sorted(self.folder.glob("*.log"))  # noqa: E731
        self.indexer = Indexer(self.folder / "index.db", logs, CacheTarget(), journal=self.journal)

    def read(self):
        if not self.indexer:
            self.restart()
        while not self.indexer.read_log():
            pass

    def follow(self, until):
        while self.now < START + until:
            self.sleep(0.05)
            self.read()

    def events(self, kind):
        self.indexer.save()
        return self.indexer.history.events(kinds=[kind])


@pytest.fixture
def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path, monkeypatch)
    rig.at(0, "listening on http://127.0.0.1:8000")
    yield rig
    rig.indexer.close()


@dataclass
class Truth:
    name: str
    wait: float
    total: float


def one_slot(rig, dice, cancels):
    """Returns what each start in the log was. A server that `cancels` drops a request whose client left."""
    truths, free, server_free, arrived = [], 1, 1, 1
    for number in range(60):
        name, prompt = f"r{number}", 1000 + dice.randrange(300)
        arrived += dice.expovariate(1 / 2)
        sent = [max(arrived, free) + 0.002]
        start, took = max(sent[0], server_free) + dice.uniform(0.01, 0.2), dice.uniform(0.4, 3)
        fate = dice.choice(["served"] * 5 + ["left", "left at once", "rejected", "crash"])
        starts, ending = [start], {}
        if fate == "crash":
            rig.at(start, f"chat ctx=0..{prompt}:{prompt} prompt start")
            rig.at(start + took, "listening on http://127.0.0.1:8000")
            sent.append(start + took + 0.05)
            starts.append(start := sent[1] + 0.02)
        if fate == "rejected":
            starts, free = [], sent[0] + 0.01
            ending = {"status": 400, "error": ErrorKind.REJECTED}
        elif fate.startswith("left"):
            free = sent[0] + 0.004 if fate == "left at once" else start + took / 3
            ending = {"left": free, "error": ErrorKind.CLIENT_LEFT}
            if not cancels:
                rig.served(prompt, start, server_free := start + took)
            elif fate == "left":
                rig.at(start, f"chat ctx=0..{prompt}:{prompt} prompt start")
                server_free = free + 0.3
            else:
                starts = []
        else:
            rig.served(prompt, start, server_free := start + took)
            free = server_free + dice.uniform(0.001, 0.1)
            streamed, whole = {"answered": start + took / 2}, {"answered": free, "prompt_tokens": prompt}
            ending = {"status": 200, **dice.choice((streamed, whole))}
        rig.entry(name, arrived, *sent, ended=free, **ending)
        truths += [Truth(name, each - arrived, free - arrived) for each in starts]
    return truths


def four_slots(rig, dice):
    rig.at(0.1, "batched mode enabled resident_sessions=4")
    truths, free, arrived = [], [1] * 4, 1
    for number in range(60):
        arrived += dice.expovariate(1)
        sent = max(arrived, min(free)) + 0.002
        # A request that loads a checkpoint starts after one that was sent later.
        start, took, prompt = sent + dice.choice((0.01, 0.8)), dice.uniform(1, 6), 1000 + number
        rig.served(prompt, start, start + took)
        ended = free[free.index(min(free))] = start + took + 0.002
        rig.entry(f"r{number}", arrived, sent, ended=ended, answered=ended, status=200, prompt_tokens=prompt)
        truths.append((ended, Truth(f"r{number}", start - arrived, ended - arrived)))
    return [truth for _, truth in sorted(truths, key=lambda each: each[0])]


def play(rig, dice, daemon):
    end = rig.script[-1][0] - START + 70
    while daemon != "away" and rig.now < START + end - 70:
        rig.follow(rig.now - START + dice.uniform(1, 10))
        if daemon == "killed":
            if dice.random() < 0.7:
                rig.indexer.save()
            rig.restart()
            rig.sleep(dice.uniform(0, 8))
    rig.sleep(START + end - rig.now)
    rig.read()


@pytest.mark.parametrize("daemon", ["following", "killed", "away"])
@pytest.mark.parametrize("server", ["cancels", "never cancels", "batched"])
@pytest.mark.parametrize("seed", variants(0, 1))
def test_every_start_in_the_log_gets_its_own_request(rig, monkeypatch, seed, server, daemon):
    if daemon != "away":
        monkeypatch.setattr(journal, "FILE_BYTES", 8000)
    dice = random.Random(seed)
    truths = four_slots(rig, dice) if server == "batched" else one_slot(rig, dice, server == "cancels")
    play(rig, dice, daemon)
    requests = rig.events("request")
    assert [each.request_id for each in requests] == [truth.name for truth in truths]
    for request, truth in zip(requests, truths, strict=True):
        assert request.client == f"{truth.name}/1"
        assert request.total_seconds == pytest.approx(truth.total, abs=0.002)
        assert request.wait_seconds == pytest.approx(truth.wait, abs=0.35 if daemon == "following" else 1)
    assert Counter(each.request_id for each in rig.events("proxied")) == {f"r{n}": 1 for n in range(60)}
    assert rig.indexer.snapshot().requests == []
    assert len(rig.indexer.event_builder.join.state.pending) <= 2


def running(rig):
    return [(each.request_id, each.client_left) for each in rig.indexer.snapshot().requests]


def test_an_abandoned_request_counts_as_running_and_as_the_next_ones_queue(rig):
    rig.entry("curl", 1, 1, left=2, ended=2, error=ErrorKind.CLIENT_LEFT)
    rig.served(900, 1.1, 20)
    rig.entry("pi", 3, 3, answered=21, ended=21, status=200)
    rig.served(50, 20.05, 20.99)
    rig.follow(9)
    assert running(rig) == [("curl", True)]
    rig.follow(22)
    first, second = rig.events("request")
    assert (first.client_left, first.outcome, first.total_seconds) == (True, "stop", 1)
    assert second.behind == ("curl/1",)
    assert (second.queued_seconds, second.wait_seconds) == pytest.approx((17, 17), abs=0.15)


def test_a_batched_request_of_equal_length_that_waited_in_the_server_was_queued(rig):
    """The times are those of the real server on a CPU, where one slot's prefill holds up another's start."""
    rig.at(0.1, "batched mode enabled resident_sessions=2")
    rig.entry("a", 1, 1, answered=100, ended=115.85, status=200)
    rig.served(6, 1.01, 115.84)
    rig.entry("b", 1.3, 1.3, answered=153, ended=153, status=200, prompt_tokens=6)
    rig.served(6, 42.9, 152.99)
    rig.follow(154)
    assert [
        (each.request_id, round(each.wait_seconds), round(each.queued_seconds))
        for each in rig.events("request")
    ] == [("a", 0, 0), ("b", 42, 42)]


def test_a_cancelled_request_is_recorded_once_and_without_a_next_one(rig):
    rig.entry("a", 1, 1, left=2, ended=2, error=ErrorKind.CANCELLED)
    rig.at(1.1, "chat ctx=0..900:900 prompt start")
    rig.at(10, "chat ctx=0..900:900 prefill chunk 450/900 (50.0%) chunk=50 t/s avg=50 t/s 9.0s")
    rig.at(30, "chat ctx=0..70:70 prompt start")
    rig.follow(1.5)
    assert running(rig) == [("a", False)]
    rig.follow(5)
    assert running(rig) == []
    assert [(each.request_id, each.error) for each in rig.events("request")] == [("a", "cancelled")]
    assert rig.events("request")[0].time == pytest.approx(START + 2, abs=0.001)
    rig.follow(11)
    assert running(rig) == [("a", True)]  # The server was only slow.
    assert rig.indexer.snapshot().requests[0].is_cancelled
    rig.follow(31)
    assert len(rig.events("request")) == 1


@pytest.mark.parametrize(
    ("line", "next_sent", "worked"),
    [
        ("kv cache discarded reason=prefill-failed file=/kv/a.kv", None, 23),
        ("chat ctx=0..6:6 gen=1 finish=length 23.000s", None, 23),
        ("live kv cache miss live=5 prompt=7 common=2 reason=token-mismatch", 6.5, 23),
        ("live kv cache miss live=5 prompt=7 common=2 reason=token-mismatch", 14, 23),
        ("live kv cache miss live=5 prompt=7 common=2 reason=token-mismatch", 24, 5),
    ],
)
def test_work_for_a_client_that_left_counts_until_the_server_is_free(rig, line, next_sent, worked):
    rig.entry("erin", 1, 1, left=6.1, ended=6.1, error=ErrorKind.CLIENT_LEFT)
    rig.at(1.1, "chat ctx=0..6:6 prompt start")
    rig.at(24.1, line)
    if next_sent:
        rig.entry("fay", next_sent, next_sent)
        rig.at(24.3, "chat ctx=0..7:7 prompt start")
    rig.follow(28)
    (erin,) = rig.events("request")
    split = split_time(erin)
    assert (split.prefilling + split.decoding, split.lost > 0) == (pytest.approx(worked, abs=0.2), True)


def test_a_request_that_a_dead_server_never_started_is_not_the_next_servers_first(rig):
    rig.entry("a", 1, 1, left=1.2, ended=1.2, error=ErrorKind.CLIENT_LEFT)
    rig.at(2, "listening on http://127.0.0.1:8000")
    rig.entry("b", 2.1, 2.1, answered=2.2, ended=2.3, status=200)
    rig.served(900, 2.15, 2.29)
    rig.follow(3)
    assert [each.request_id for each in rig.events("request")] == ["b"]


def test_own_requests_are_known_by_their_mark_and_not_by_their_size(rig):
    rig.entry("own", 1, 1, ended=2, is_own=True)
    rig.served(5000, 1.1, 1.99)
    rig.entry("curl", 2.1, 2.1, answered=3, ended=3, status=200)
    rig.served(5, 2.2, 2.99)
    rig.follow(4)
    assert [each.is_verification for each in rig.events("request")] == [True, False]
    assert [each.request_id for each in rig.events("proxied")] == ["curl"]


def test_the_whole_time_of_a_slow_reader_is_sent_as_a_correction(rig):
    rig.entry("slow", 1, 1, answered=1.5, ended=9, status=200)
    rig.served(900, 1.1, 2)
    rig.follow(5)
    assert [each.total_seconds for each in rig.events("request")] == [None]
    rig.restart()
    rig.follow(10)
    assert [each.total_seconds for each in rig.indexer.take_revised()] == [8]
    assert [each.total_seconds for each in rig.events("request")] == [8]


def test_a_request_that_the_server_drops_before_its_start_is_unserved(rig):
    rig.entry("first", 1, 1, answered=1.5, ended=2, status=200)
    rig.served(900, 1.1, 1.99)
    rig.entry("dropped", 1.2, 3, left=3.5, ended=3.5, error=ErrorKind.CLIENT_LEFT)
    rig.entry("last", 9, 9, answered=9.5, ended=10, status=200, prompt_tokens=700)
    rig.served(700, 9.1, 9.99)
    rig.follow(12)
    assert [each.request_id for each in rig.events("proxied") if each.dropped] == ["dropped"]
    total = UsageRow.total(rig.indexer.history.usage("client"))
    assert (total.requests, total.unserved) == (2, 1)
    assert total.wait_seconds == pytest.approx(2.3 + 0.1 + 0.1, abs=0.1)
    assert rig.indexer.snapshot().work == total


@pytest.mark.parametrize("restarts", [False, True])
def test_the_timeline_and_the_metrics_count_a_stopped_prefill_and_its_correction_as_usage_does(rig, restarts):
    span = "chat ctx=0..900:900"
    rig.entry("stopped", 1, 1, left=3, ended=3, error=ErrorKind.CLIENT_LEFT)
    rig.at(1.1, f"{span} prompt start")
    rig.at(201.1, f"{span} prompt done 200.000s")
    rig.follow(150)
    (early,) = rig.events("request")
    before = rig.indexer.snapshot().work.prefill_seconds
    assert (early.seconds_lost, before) == (None, pytest.approx(2, abs=0.2))
    if restarts:
        rig.restart()
    rig.follow(203)
    rig.indexer.save()
    history, counted = rig.indexer.history, rig.indexer.snapshot().work.prefill_seconds
    assert history.usage("client")[0].lost_seconds == pytest.approx(200, abs=0.2)
    assert history.timeline(rig.now, 600).total(0).seconds_lost == pytest.approx(200, abs=0.2)
    assert counted + before * restarts == pytest.approx(200, abs=0.2)


@pytest.mark.parametrize("prompts", list(permutations((300, 2000, 9000))))
def test_batched_requests_that_start_together_keep_their_ids(rig, prompts):
    rig.at(0.5, "batched mode enabled resident_sessions=3")
    for tokens in (2000, 9000, 300):
        rig.entry(f"r{tokens}", 1, 1 + tokens / 10**6, body_bytes=4 * tokens)
    for tokens in prompts:
        rig.at(1.2, f"chat ctx=0..{tokens}:{tokens} prompt start")
    rig.follow(2)
    running = {each.prompt_tokens: each.request_id for each in rig.indexer.snapshot().requests}
    assert running == {300: "r300", 2000: "r2000", 9000: "r9000"}


def test_batched_requests_of_equal_length_keep_their_phases_and_name_whom_they_waited_for(rig):
    """The times are those of the real server on a CPU, after a cancelled request."""
    span = "chat ctx=0..5:5"
    rig.at(0.1, "batched mode enabled resident_sessions=2")
    rig.entry("k", 0.2, 0.2, left=0.5, ended=0.5, error=ErrorKind.CANCELLED)
    rig.at(0.25, "chat ctx=0..7:7 prompt start")
    rig.entry("h", 50, 50, answered=171.4, ended=171.4, status=200, prompt_tokens=9)
    rig.served(9, 50.01, 171.39)
    rig.entry("g", 50.1, 50.1, answered=193, ended=193, status=200, prompt_tokens=5)
    rig.entry("i", 50.2, 171.5, answered=199, ended=199, status=200, prompt_tokens=5)
    lines = {
        152.5: "prompt start",
        175.4: "prompt done 22.935s",
        175.5: "prompt start",
        192.99: "gen=1 finish=length 40.440s",
        196.4: "prompt done 20.869s",
        198.99: "gen=1 finish=length 23.467s",
    }
    for when, line in lines.items():
        rig.at(when, f"{span} {line}")
    rig.follow(195)
    assert [(each.request_id, each.phase) for each in rig.indexer.snapshot().requests] == [("i", "prefill")]
    rig.follow(200)
    events = {each.request_id: each for each in rig.events("request")}
    assert (events["g"].prefill_seconds, events["i"].prefill_seconds) == (22.935, 20.869)
    assert (events["g"].behind, events["i"].behind) == (("h/1",), ("g/1",))


def test_requests_that_never_end_are_bounded(rig, monkeypatch):
    monkeypatch.setattr(join, "MOST_PENDING", 5)
    for number in range(9):
        rig.entry(f"r{number}", 1, 1)
    rig.follow(2)
    assert list(rig.indexer.event_builder.join.state.pending) == [f"r{n}" for n in range(4, 9)]


def test_the_reader_passes_over_damage_and_reads_a_late_line_of_a_rotated_file(tmp_path):
    path, offsets = tmp_path / "requests.jsonl", {}

    def write(file, name):
        journal.append(file, Entry(request_id=name, path="/", arrived=1))

    def read():
        return [
            each.request_id for entries in iter(lambda: read_entries(path, offsets), None) for each in entries
        ]

    assert read() == []
    write(path, "a")
    with open(path, "ab") as file:
        file.write(b"\xff{\n" + bytes(600_000) + b'{"request_id":')
    write(path, "b")
    assert read() == ["a", "b"]
    path.replace(journal.older_file(path))
    write(path, "d")
    assert read() == ["d"]
    write(journal.older_file(path), "c")
    assert (read(), read()) == (["c"], [])
