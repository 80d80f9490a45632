import gc
import json
import random
import time
from dataclasses import replace

import pytest

from ds4ctl.api.builds import BuildEntry
from ds4ctl.api.events import DeletionEvent, Event, ListeningEvent, PolicyEvent, StoreEvent
from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.disk_findings import slow_build
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.units import GIB
from tests.support.captures import CAPTURES, REPORTS, capture_log, capture_truth
from tests.support.checkpoints import stamped
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.soak import variants

SPEED = 200
START = time.mktime((2026, 3, 1, 9, 0, 0, 0, 0, -1))
FILE = f"/Users/ada lovelace/kv/{'ab' * 20}.kv"


class Log:
    """A server that prefills at SPEED."""

    def __init__(self, cold_max=30000, cache=True, slots=1):
        self.parts, self.now, self.live = [], START, 0
        banner = f"KV disk cache /kv (budget=65536 MiB, min=512, cold_max={cold_max}, hit_half_life=21600s)"
        self.say("context buffers 9.00 MiB (ctx=100000, backend=metal)", *[banner] * cache)
        self.say(
            *[f"batched mode enabled resident_sessions={slots}"] * (slots > 1), "listening on http://h:1"
        )

    def say(self, *bodies):
        self.parts.append(stamped(*bodies, at=self.now))

    def turn(self, prompt, cached=None, common=None, before=(), speed=SPEED):
        """With no `common`, the turn goes on from memory."""
        cached = (self.live if common is None else 0) if cached is None else cached
        if common is not None:
            self.say(f"live kv cache miss live={self.live} prompt={prompt} common={common} reason=x", *before)
            self.say(*[f"kv cache hit text tokens={cached} load=100.0 ms file={FILE}"] * bool(cached))
        span, seconds = f"chat ctx={cached}..{prompt}:{prompt - cached}", (prompt - cached) / speed
        self.say(f"{span} prompt start")
        self.now += seconds
        self.say(f"{span} prompt done {seconds:.3f}s", f"{span} gen=100 finish=stop {seconds + 5:.3f}s")
        self.now, self.live = self.now + 20, prompt + 100
        return self

    @property
    def text(self):
        return "".join(self.parts)


def store(tokens, reason="evict"):
    return f"kv cache stored tokens={tokens} reason={reason} size={23 + tokens / 76:.2f} MiB save=100.0 ms"


def eviction(tokens):
    return f"kv cache evicted reason=disk-cache-full tokens={tokens} hits=0 size={23 + tokens / 76:.2f} MiB"


def events_of(text):
    event_builder = EventBuilder(may_have_gaps=True)
    return event_builder.fold(LogParser(time.time()).parse(text.splitlines())) + event_builder.end_run()


def analyze(text, window=None):
    analyzer = Analyzer(window)
    events = [analyzer.analyze(event) for event in events_of(text)]
    analyzer.finish()
    return analyzer, [event for event in events if event.kind == "request"]


def found(text, **options):
    return {finding.id: finding for finding in analyze(text)[0].findings(**options)}


@pytest.mark.parametrize("log", REPORTS, ids=lambda log: log.stem)
def test_the_first_finding_of_an_excerpt_is_a_right_one(log):
    right, ids = json.loads(log.with_suffix(".json").read_text())["finding_any_of"], [*found(log.read_text())]
    if right:
        assert ids[0] in right
    elif right is not None:
        assert ids == []


@pytest.mark.parametrize("name", [name for name in CAPTURES if "lifecycle" not in name])
def test_captures(name):
    era, scenario = name.split("-", 1)
    evicts_early = {"early-eviction"} if era != "guard" else set()
    expected = {
        "pr159": evicts_early,
        "mixed": evicts_early | {"slot-stealing", "history-rewritten"},
        "upgrade-rollback": {"load-failing"},
    }
    assert set(found(capture_log(name).decode())) == expected.get(scenario, set())


def test_the_tokens_charged_to_eviction_are_near_what_the_guard_saved():
    saved = capture_truth("guard-pr159")["totals"]["engine_disk_tokens"]
    requests = analyze(capture_log("august-pr159").decode())[1]
    lost = sum(each.seconds_lost * each.prefill_speed for each in requests if each.seconds_lost)
    assert saved < lost < 1.3 * saved


def test_each_slow_request_has_its_cause_and_no_second_is_charged_twice():
    log = Log().turn(20000).turn(20500)
    log.turn(21000, common=12000, before=[store(20600), eviction(10240)])
    analyzer, requests = analyze(log.text)
    assert [each.cause for each in requests] == ["long-prompt", None, "history-rewritten"]
    costs = {finding.id: finding.seconds_lost for finding in analyzer.findings()}
    assert costs == {"history-rewritten": (20600 - 10240) / SPEED, "early-eviction": 10240 / SPEED}
    assert requests[2].seconds_lost == 20600 / SPEED


def test_a_timestamp_at_the_very_start_is_a_rewrite():
    log = Log().turn(8000)
    for prompt in range(9000, 15000, 1000):
        log.turn(prompt, common=3)
    assert "In 6 requests" in found(log.text)["history-rewritten"].summary


@pytest.mark.parametrize(("cache", "finding"), [(True, "slot-stealing"), (False, "no-disk-cache")])
def test_side_requests(cache, finding):
    log = Log(cache=cache).turn(20000)
    for prompt in (20500, 21000):
        log.turn(300, common=2).turn(prompt, common=2)
    findings = found(log.text)
    assert [*findings] == [finding]
    assert findings[finding].seconds_lost == (20100 + 20600) / SPEED


def test_new_conversations_on_one_system_prompt_are_healthy():
    log, dice = Log(), random.Random(1)
    for session in range(200):
        opening = {"cached": 12000, "common": 12003, "before": [store(log.live)]} if session else {}
        log.turn(12050 + dice.randrange(900), **opening)
        for _ in range(dice.randrange(12)):
            log.turn(log.live + dice.randrange(50, 4000))
        log.now += 7200
    assert found(log.text) == {}


@pytest.mark.parametrize("opening", variants(40, 2, 12000))
@pytest.mark.parametrize("spread", [300, 15000])
def test_unrelated_prompts_are_healthy_however_their_lengths_fall(opening, spread):
    log, dice = Log(cold_max=100000).turn(15000), random.Random(opening)
    for _ in range(2000):
        cached = opening - 2 if opening > 512 else 0
        log.turn(14000 + dice.randrange(spread), cached, common=opening)
    assert found(log.text) == {}


def test_batched_requests_that_overlap():
    log = Log(slots=2)
    for step in range(0, 3000, 1000):
        rewritten, appended = (
            f"chat ctx=10240..{41000 + step}:1",
            f"chat ctx={20000 + step}..{20900 + step}:900",
        )
        log.say(f"live kv cache miss live={40100 + step} prompt={41000 + step} common=12000 reason=x")
        log.say(f"kv cache hit text tokens=10240 load=1.0 ms file={FILE}")
        for ending in ("prompt start", "prompt done 5.0s", "gen=100 finish=stop 9.0s"):
            log.say(f"{rewritten} {ending}", f"{appended} {ending}")
    assert [each.cause for each in analyze(log.text)[1]] == ["history-rewritten", None] * 3


def test_a_retry_after_a_timeout():
    log = Log(cold_max=100000)
    for _ in range(3):
        log.say("chat ctx=0..90000:90000 prompt start")
        log.say("chat ctx=0..90000:90000 prefill chunk 60000/90000 (66.7%) chunk=1 t/s avg=200.00 t/s 300.0s")
        log.now += 300
        log.say("chat ctx=0..90000:90000 stream closed during prefill")
    assert {name: each.seconds_lost for name, each in found(log.text).items()} == {"repeated-prompt": 600}


def test_one_odd_turn_is_not_the_story_of_a_long_log():
    def month(rewrites):
        log = Log(cold_max=100000).turn(20000)
        for turn in range(1500):
            if turn % 30 == 29:
                log.turn(20000 + turn, common=2)
            elif turn in rewrites:
                log.turn(log.live + 50, common=log.live - 200, speed=1 if turn == 100 else SPEED)
            else:
                log.turn(log.live + 2000)
        return found(log.text)

    assert [*month({100})] == ["decode-stall"]
    assert month({100, 400, 700, 1000})["history-rewritten"].seconds_lost < 4 * 45000 / SPEED


def test_deletions_count_only_if_a_request_paid():
    def findings(tokens):
        events = events_of(Log().turn(20000).turn(21000, common=20050, before=[eviction(tokens)]).text)
        for at, event in enumerate(events):
            if event.kind == "eviction":
                about = {"time": event.time, "file": event.file, "tokens": event.tokens, "size": event.size}
                events[at] = DeletionEvent(**about, by="governor", reason="idle", hits=0)
        analyzer = Analyzer()
        analyzer.analyze_all(events)
        return [finding.id for finding in analyzer.findings()]

    assert findings(18432) == ["early-eviction"]
    assert findings(50000) == ["history-rewritten"]


def test_remedies_fit_the_setup():
    log = capture_log("august-pr159").decode()
    assert "--kv-disk-space-mb 32768" in found(log)["early-eviction"].remedy
    assert found(log)["early-eviction"].remedy.startswith("Run the server under ds4ctl")
    assert "Update ds4" in found(capture_log("original-pr159").decode())["early-eviction"].remedy
    assert "cache.policy" in found(log, setup=ServerSetup(managed=True))["early-eviction"].remedy
    governed = ServerSetup(managed=True, governed=True, budget=64 * GIB)
    for advised, words in ((None, "cache simulate"), (128 * GIB, '"128 GiB"'), (64 * GIB, "Keep the budget")):
        assert words in found(log, setup=replace(governed, advised_budget=advised))["early-eviction"].remedy
    long_start = Log().turn(45000).text
    assert "--kv-cache-cold-max-tokens 100000" in found(long_start)["cold-limit"].remedy
    assert "None is needed" in found(long_start, setup=ServerSetup(cold_max=60000))["cold-limit"].remedy
    assert found(Log(cold_max=60000).turn(45000).text) == {}


def test_findings_age_out():
    log = Log().turn(20000).turn(20500, common=15000)
    analyzer = analyze(log.text, window=86400)[0]
    last = events_of(log.text)[-1].time
    assert analyzer.findings(last + 80000)
    assert not analyzer.findings(last + 90000)


def test_write_volume():
    log = Log()
    for _ in range(120):
        log.now += 600
        log.say(store(81920, "continued"))
    assert "--kv-cache-continued-interval-tokens 24576" in found(log.text)["write-volume"].remedy


@pytest.mark.parametrize(
    ("line", "ids"),
    [
        ("NVRM: Xid (PCI:0:1): 43, pid=7, name=ds4-server, channel 2", ["gpu-fault"]),
        ("NVRM: Xid (PCI:0:1): 43, pid=7, name=firefox, channel 2", []),
        (
            "ds4: Metal batch failed: Insufficient Memory (kIOGPUCommandBufferCallbackErrorOutOfMemory)",
            ["out-of-memory"],
        ),
        ("ds4-server: failed to create cuda session 2/4", ["out-of-memory"]),
        ("ds4: CUDA host registration skipped: out of memory", []),
        ("fatal: Out of memory, malloc failed", []),
        ("ds4-server: kv cache store failed (cold): No space left on device save=1.0 ms", ["store-failing"]),
        ("ds4-server: kv cache skipped tokens=9 reason=cold because live checkpoint is at 12", []),
        (
            "ds4-server: chat ctx=0..9000:9000 prefill failed after stream closed: cuda prefill failed",
            ["prefill-failing"],
        ),
        ("ds4-server: chat ctx=0..9000:9000 prefill failed after stream closed: interrupted", []),
        (
            "ds4-server: chat ctx=0..9000:9000 prefill SSE error failed: cuda prefill failed",
            ["prefill-failing"],
        ),
        ("ds4-server: chat ctx=0..9000:9000 prefill SSE error failed: Broken pipe", []),
        (
            "ds4: Metal batch failed: (0e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)",
            ["gpu-fault"],
        ),
        ("live kv cache miss live=50000 prompt=50300 common=49800", ["history-rewritten"]),
        ("live kv cache miss live=900 prompt=950 common=800", []),
    ],
)
def test_single_lines(line, ids):
    assert [*found(line)] == ids


def test_any_part_of_a_log_gives_costs_within_its_prefill_time():
    dice, lines = random.Random(5), capture_log("may-mixed").decode().splitlines()
    whole = sum(each.seconds or 0 for each in analyze("\n".join(lines))[1])
    for _ in range(40):
        start, keep = dice.randrange(len(lines)), dice.uniform(0.3, 1)
        part = [line for line in lines[start : start + 300] if dice.random() < keep]
        part = [" ".join(word for word in line.split() if dice.random() > 0.03) for line in part]
        assert 0 <= sum(finding.seconds_lost or 0 for finding in found("\n".join(part)).values()) <= whole


@pytest.mark.parametrize("is_stored", [True, False])
def test_two_agents_on_one_system_prompt_are_not_a_rewrite(is_stored):
    log = Log().turn(22000)
    first, second = log.live, 23000 if is_stored else 15000
    for step in range(6):
        second = log.turn(second + 700, second if is_stored and step else 6144, common=8100).live
        first = log.turn(first + 800, first if is_stored else 6144, common=8100).live
    assert [*found(log.text)] == ["slot-stealing"]


@pytest.mark.parametrize(
    ("has_worked", "gap", "progress", "ids"),
    [
        (True, 60, False, ["prefill-failing"]),
        (True, 60, True, []),
        # With no end anywhere, this may be the output of grep.
        (False, 60, False, []),
        (False, 2, False, ["prefill-failing"]),
    ],
)
def test_requests_that_only_start(has_worked, gap, progress, ids):
    log = Log().turn(5000) if has_worked else Log()
    for prompt in (9000, 20000, 4000, 14000, 6000):
        span = f"chat ctx=0..{prompt}:{prompt}"
        log.say(f"{span} prompt start", *[f"{span} prefill chunk 2048/{prompt} avg=200.00 t/s"] * progress)
        log.now += gap
    assert [*found(log.text)] == ids


def test_a_loop_of_failures_is_not_blamed_on_the_clients_timeout():
    log = Log()
    for _ in range(6):
        log.say("chat ctx=40960..52000:11040 prompt start")
        log.now += 3
    assert [*found(log.text)] == ["prefill-failing"]


@pytest.mark.parametrize(("after", "ids"), [(0, ["prefill-failing"]), (20, [])])
def test_a_file_discarded_at_once_is_a_failure_and_later_may_be_a_cancellation(after, ids):
    log = Log()
    log.say("chat ctx=40960..52000:11040 prompt start")
    log.now += after
    log.say(f"kv cache discarded reason=prefill-failed file={FILE}")
    assert [*found(log.text)] == ids


def test_tiny_prompts_need_no_disk_cache():
    log = Log(cache=False)
    for prompt in range(40, 60):
        log.turn(prompt, common=2)
    assert found(log.text) == {}
    assert [*found(log.turn(9000, common=2).text)] == ["no-disk-cache"]


def test_evidence_is_in_time_order_and_shares_are_not_rounded_to_all():
    log = Log().turn(9000)
    for _ in range(8):
        log.turn(log.live + 10, common=log.live - 3000)
    evidence = found(log.text)["history-rewritten"].evidence
    assert len(evidence) == 6
    assert list(evidence) == sorted(evidence, key=lambda line: line[:13])
    assert "prompt=9880" in evidence[-2]
    miss = "live kv cache miss live=50000 prompt=50100 common=49000\nchat ctx=0..50100:50100 prompt start"
    assert "(over 99% of all prefill)" in found(miss)["history-rewritten"].summary


@pytest.mark.parametrize(
    ("line", "finding"),
    [
        ("Memory access fault by GPU node-1 (Agent handle: 0x55) on address 0x7f.", "gpu-fault"),
        ("HW Exception by GPU node-1 (Agent handle: 0x5) reason :GPU Hang", "gpu-fault"),
        ("TOPK-BOUND-VIOL idx=9", "gpu-fault"),
        ("NVRM: Xid (PCI:0000:01:00): 79, pid='<unknown>', GPU has fallen off the bus.", "gpu-fault"),
        ("ds4.service: Failed with result 'oom-kill'.", "out-of-memory"),
        ("ds4: CUDA synchronize failed: unspecified launch failure", "gpu-fault"),
        ("NVRM: Xid (PCI:0:1): 43, pid=7, name=firefox, channel 2", None),
        ("nginx.service: Failed with result 'oom-kill'.", None),
    ],
)
def test_what_others_say_of_the_server_counts_and_is_given_no_time(line, finding):
    said = f"Mar 01 09:00:00 box kernel: {line}\n"
    findings = ds4ctl_json("report", "-", input=said + Log().turn(9000).text + said)["findings"]
    expected = [(finding, [line.removeprefix("ds4: ")])] if finding else []
    assert [(each["id"], each["evidence"]) for each in findings] == expected


def test_an_undated_first_line_does_not_shrink_a_month_to_a_day():
    log = Log()
    for _ in range(120):
        log.now += 6 * 3600
        log.say(store(81920, "continued"))
    assert [*found(f"ds4: CUDA alloc failed: out of memory\n{log.text}")] == ["out-of-memory"]


def test_a_slower_build():
    def finding(current):
        speeds = {"prefill_ratio": 0.98, "decode_ratio": 0.6, "decode_speed": 24.0}
        build = BuildEntry("a" * 30, None, "", "cpu", 0, current=current, slower=True, **speeds)
        return slow_build([build])

    assert "decode at 60% of" in finding(current=True).summary
    assert finding(current=False) is None


def test_the_bug_report_names_nobody():
    log = Log().turn(20000).turn(20500, cached=10240, common=15000)
    log.say(
        f"kv cache failed to create {FILE}.tmp.7: Permission denied save=1.0 ms",
        "chat ctx=0..5:5 invalid tool call returned as text [text_snippet: my diary]",
    )
    lines = ["ds4: CUDA backend initialized on NVIDIA L40S (sm_89)", *log.text.splitlines()]
    journal = "".join(f"Mar 01 09:00:00 adas-box ds4-server[7]: {line}\n" for line in lines)
    report = ds4ctl("report", "-", "--markdown", input=journal).stdout
    for wanted in ("L40S", "--ctx 100000", "common=15000", "Permission denied", "### history-rewritten"):
        assert wanted in report
    assert not [word for word in ("ada", "lovelace", "diary", "Users") if word in report]
    first = ds4ctl_json("report", "-", input=journal)["findings"][0]
    assert [*first] == [
        "id",
        "summary",
        "evidence",
        "seconds_lost",
        "remedy",
        "change",
        "last_seen",
        "is_minor",
    ]


@pytest.mark.parametrize(
    "form",
    [
        "Dec 31 23:59:00 box ds4-server[7]: {}",
        "2026-12-31T23:59:00.123456789Z {}\r",
        "ds4-1  | \x1b[36m{}\x1b[0m",
        "> {}",
        "[2026-12-31T23:59:00.000Z] building\n$ make ds4-server\nerror: failed, out of memory\n{}",
    ],
)
def test_a_dressed_up_log_with_a_new_year_in_it_gives_the_same_findings(form):
    def costs(text):
        return [(each.id, each.summary, each.seconds_lost) for each in found(text).values()]

    def moved(line):
        clock = time.mktime(time.strptime(f"2026 {line[:13]}", "%Y %m%d %H:%M:%S"))
        return time.strftime("%m%d %H:%M:%S", time.localtime(clock + shift)) + line[13:]

    lines = capture_log("august-mixed").decode().splitlines()
    middle = time.mktime(time.strptime(f"2026 {lines[700][:13]}", "%Y %m%d %H:%M:%S"))
    shift = time.mktime((2027, 1, 1, 0, 0, 0, 0, 0, -1)) - middle
    assert costs("\n".join(form.format(moved(line)) for line in lines)) == costs("\n".join(lines))


def test_turning_the_governor_on_closes_early_eviction():
    analyzer, _ = analyze(capture_log("august-pr159").decode())
    assert [finding.id for finding in analyzer.findings()] == ["early-eviction"]
    analyzer.analyze_all([PolicyEvent(time=time.time(), policy="lineage")])
    assert analyzer.findings() == []


@pytest.mark.parametrize(("budget", "ids"), [(4 * GIB, ["early-eviction"]), (32 * GIB, [])])
def test_a_start_with_a_larger_budget_closes_early_eviction(budget, ids):
    analyzer, _ = analyze(capture_log("august-pr159").decode())
    analyzer.analyze_all([ListeningEvent(time=time.time(), budget_bytes=budget)])
    assert [finding.id for finding in analyzer.findings()] == ids


def test_stores_that_are_never_evicted_are_not_all_remembered():
    analyzer, chance = Analyzer(), random.Random(0)

    def held_after(count):
        lengths = (2048 * chance.randint(1, 400) for _ in range(count))
        analyzer.analyze_all(StoreEvent(time=START, tokens=n, size=GIB, reason="continued") for n in lengths)
        gc.collect()
        return sum(isinstance(thing, Event) for thing in gc.get_objects())

    assert held_after(5000) + 500 > held_after(20_000)
