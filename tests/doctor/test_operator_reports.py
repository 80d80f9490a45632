"""The findings about failures and interruptions: each report, its other spellings, and its look-alikes."""

import json
import re
import time

import pytest

from ds4ctl.api import events as ev
from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.pipeline import analyze_log
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.log.parser import LogParser
from tests.support.captures import DATA, REPORTS
from tests.support.checkpoints import stamped

MANAGED = ServerSetup(managed=True, ctx=100_000)
SPECULATION = "distributed speculative decode failed"
FORCED = "tool call inside unclosed <think>; forced </think> after 12 generated tokens"
LISTENING = "listening on http://127.0.0.1:8000"


def case(name, *changes):
    """A report's log, with each pattern replaced by the text that follows it."""
    text = (DATA / f"reports/{name}.log").read_text()
    for pattern, replacement in zip(changes[::2], changes[1::2], strict=True):
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    return text


def found(text):
    return {finding.id: finding for finding in analyze_log(text.splitlines(), time.time()).findings}


def live(*events):
    analyzer = Analyzer()
    analyzer.analyze_all(events)
    return {finding.id: finding for finding in analyzer.findings(setup=MANAGED)}


def folded(text):
    builder = EventBuilder()
    return builder, builder.fold(LogParser(time.time()).parse(text.splitlines()))


@pytest.mark.parametrize("log", REPORTS, ids=lambda log: log.stem)
def test_a_report_has_no_false_alarm_and_the_right_cost(log):
    truth, findings = json.loads(log.with_suffix(".json").read_text()), found(log.read_text())
    assert not set(truth.get("finding_none_of", ())) & set(findings)
    remedies = " ".join(finding.remedy for finding in findings.values())
    assert [words for words in truth.get("remedy_none_of", ()) if words in remedies] == []
    if seconds := truth.get("seconds_lost_about"):
        assert sum(each.seconds_lost for each in findings.values()) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (("common=21444", "common=78120"), ["interrupted-turn"]),
        (
            (
                r"live prefix rewind.*",
                'chat ctx=77079..78120:1041 gen=163 finish=error error="client stream write failed" 8s',
            ),
            ["interrupted-turn"],
        ),
        # The prompt parts inside a tool's result, which the client wrote.
        (("common=21444", "common=60000"), ["history-rewritten"]),
        (
            ("live prefix rewind.*", "chat ctx=77079..78120:1041 gen=163 finish=stop 8s"),
            ["history-rewritten"],
        ),
        (("78231", "78120", "common=21444", "common=78120"), ["interrupted-turn"]),
        # Until August 2026, a client that had left did not change the `finish=` line.
        (
            (
                "(.*)live prefix rewind.*",
                r"\1chat ctx=77079..78120:1041 TOOLS final stream failed\n"
                r"\1chat ctx=77079..78120:1041 gen=163 finish=stop 8s",
            ),
            ["interrupted-turn"],
        ),
        # The user pasted a file after the stop, or took back the message that was stopped.
        (("78231", "99000", "common=21444", "common=78120"), ["interrupted-turn"]),
        (("78231", "77200", "common=21444", "common=77081"), ["interrupted-turn"]),
        (
            (
                "(.*)live prefix rewind.*",
                r"\1live kv cache miss live=78283 prompt=700 common=2\n\1chat ctx=0..700:700 prompt start\n"
                r"\1chat ctx=0..700:700 gen=9 finish=stop 2s",
                "live=78283 prompt=78231 common=21444",
                "live=709 prompt=78231 common=2",
            ),
            ["interrupted-turn"],
        ),
        (("78231", "9000", "common=21444", "common=3"), []),
    ],
)
def test_a_stopped_reply(changes, expected):
    # The excerpt leaves out its stores.
    assert [*found(case("interrupted-turn-a", *changes)).keys() - {"missing-checkpoints"}] == expected


def test_a_cancelled_prefill_is_logged_upstream_as_a_failed_one():
    assert [*found(case("interrupted-turn-c", "cancelled-during-prefill", "prefill-failed"))] == [
        "interrupted-turn"
    ]
    assert "interrupted-turn" not in found(case("interrupted-turn-c", "122650", "30000"))


@pytest.mark.parametrize(
    ("repair", "remedy"),
    [
        (FORCED, "4 August"),
        ("recovered a complete tool call from unclosed reasoning after 12 generated tokens", "newer ds4"),
        ("repaired unterminated tool call (1 calls recovered)", "newer ds4"),
        ("invalid tool call; continuing with model-visible tool error", "stream"),
    ],
)
def test_each_repair_takes_the_blame_from_the_client(repair, remedy):
    findings = found(case("server-repaired-reply", FORCED, repair))
    assert [*findings] == ["server-repaired-reply"]
    assert remedy in findings["server-repaired-reply"].remedy


def test_a_rebuild_after_a_tool_call_is_the_servers_own_doing():
    rebuild = (
        "tool checkpoint rebuild done ctx=0..44431:44431 request_ctx=44144..44390:246 replay=44431 88.000s"
    )
    log = case("server-repaired-reply", rf"chat \S+ TOOLS {FORCED}", rebuild).partition("0904 14:21:57")[0]
    assert found(log)["server-repaired-reply"].seconds_lost == 88
    assert found(log.replace("replay=44431", "replay=300")) == {}


def test_a_repair_explains_no_change_before_the_reply():
    assert [*found(case("server-repaired-reply", "common=44394", "common=30000"))] == ["history-rewritten"]


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ((), "reasoning"),
        ((r"(09:03:29.*ctx=)200000", r"\g<1>100000"), "Lower the context"),
        (("finish=stop 9.579s", 'finish=error error="shutdown requested" 9.579s'), "between turns"),
        (("71050", "69300"), "reasoning"),
        (("71050", "66200"), None),
        (("71050", "20000"), None),
        ((r"(09:03:29.*)/srv/kv", r"\1/srv/other"), None),
        ((r"(.*09:03:29 ds4-server: )KV", r"\1kv cache evicted tokens=70244 hits=0\n\1KV"), None),
    ],
)
def test_a_restart_miss_needs_the_same_conversation_and_its_file(changes, remedy):
    miss = found(case("restart-missed-checkpoint", *changes)).get("restart-miss")
    assert remedy in miss.remedy if remedy else miss is None


@pytest.mark.parametrize(
    ("error", "expected", "restarts"),
    [
        ("metal decode failed", ["replies-failing"], True),
        ("unterminated tool call", ["replies-failing"], False),
        ("client stream write failed", [], False),
        ("shutdown requested", [], False),
        ("tp: gate transport failed", ["peer-lost"], True),
        ("distributed worker closed connection", ["peer-lost"], False),
        ("distributed route has no live first-hop connection", ["peer-lost"], False),
        ("unable to connect to 10.0.0.2:9000: Connection refused", ["peer-lost"], False),
    ],
)
def test_only_the_engines_errors_restart_the_server(error, expected, restarts):
    log = case("replies-failing-a", SPECULATION, error)
    assert [*found(log)] == expected
    assert bool(folded(log)[0].health.verdict) == restarts


@pytest.mark.parametrize("name", ["replies-failing-a", "dropped-tool-call"])
def test_failures_are_found_in_what_grep_left_of_a_log(name):
    lines = [line for line in case(name).splitlines() if re.search("finish=|thinking not closed", line)]
    assert [*found("\n".join(lines))] == ["replies-failing"]


def test_a_good_reply_between_failures_prevents_a_restart():
    log = case("replies-failing-a", r"(0\.\.960:960 gen=77 TOOLS finish=)error.*\"", r"\1stop")
    assert folded(log)[0].health.verdict is None


def test_errors_that_only_the_proxy_sees():
    health = EventBuilder().health
    for status in (500, 500, 200, 400, 400, 400, 500, None, 500):
        health.answered(status)
        assert health.verdict is None
    health.answered(500)
    assert "HTTP 500" in health.verdict
    errors = [ev.ProxiedEvent(time=at, started_at=at, path="/v1/messages", status=500) for at in (10, 20, 30)]
    assert [*live(*errors)] == ["replies-failing"]


def test_unclosed_reasoning_is_a_lost_call_only_if_the_model_stopped():
    assert found(case("dropped-tool-call", "finish=stop", "finish=length")) == {}
    assert "4 August" in found(case("dropped-tool-call", "incomplete ", ""))["replies-failing"].remedy


def test_a_gpu_that_times_out_on_a_lost_peer_is_not_blamed():
    timeout = "ds4: Metal command batch failed: kIOGPUCommandBufferCallbackErrorTimeout\n"
    builder, events = folded(case("peer-lost-a") + timeout)
    assert [*live(*events)] == ["peer-lost"]
    assert "other machine" in builder.health.verdict
    builder, events = folded(timeout)
    assert builder.health.verdict is None
    assert "ds4ctl restarts" not in live(*events)["gpu-fault"].remedy
    assert found("ds4-tp: connecting to h:1 ... (Connection refused)\nds4-tp: worker connected") == {}


def reply(*steps, slots=1):
    """Each step is the seconds that 50 tokens took by the stamps, and by the server's own clock."""
    start = time.time() - 86400
    lines = [(0, f"batched mode enabled resident_sessions={slots}")] * (slots > 1)
    lines += [(0, "chat ctx=0..100:100 prompt start"), (0, "chat ctx=0..100:100 prompt done 0.1s")]
    wall = clock = generated = 0
    for by_stamps, own in steps:
        wall, clock, generated = wall + by_stamps, clock + own, generated + 50
        if slots > 1:
            lines.append((wall - 1, "chat ctx=0..9000:9000 prefill chunk 1/9000 (0%) avg=9.00 t/s 1.0s"))
        span = f"{generated + 50}..{generated + 100}:50"
        lines.append((wall, f"chat ctx={span} gen={generated} decoding chunk=1.00 t/s avg=1.00 t/s {clock}s"))
    return "\n".join(
        f"{time.strftime('%m%d %H:%M:%S', time.localtime(start + at))} ds4-server: {text}"
        for at, text in lines
    )


def test_stalls_and_what_only_looks_like_one():
    asleep = found(reply((2, 2), (902, 2), (2, 2)))["decode-stall"]
    assert "slept" in asleep.summary
    assert asleep.seconds_lost == pytest.approx(900, abs=1)
    assert found(reply((202, 202), (2, 2)))["decode-stall"].seconds_lost == pytest.approx(200)
    assert found(reply((180, 180), (200, 200), (170, 170))) == {}
    assert found(reply((2, 2), (3602, 2))) == {}
    assert "decode-stall" not in found(reply((2, 2), (200, 200), slots=2))


def prefill(*steps):
    """A second prompt of the first one's conversation. Each step is its tokens and its seconds."""
    total = sum(tokens for tokens, _ in steps)
    span, done, clock = f"chat ctx=0..{total}:{total}", 0, 0
    lines = [(0, f"live kv cache miss live={total - 500} prompt={total} common={total - 900}")]
    lines.append((0, f"{span} prompt start"))
    for tokens, seconds in steps:
        done, clock = done + tokens, clock + seconds
        lines.append((clock, f"{span} prefill chunk {done}/{total} (9%) avg=9.00 t/s {clock}.000s"))
    lines += [(clock, f"{span} prompt done {clock}.000s"), (clock, f"{span} gen=1 finish=stop {clock}.100s")]
    return "".join(stamped(text, at=time.time() - 86400 + at) for at, text in lines)


def test_a_prefill_that_stands_still_while_the_clock_runs():
    usual = [(4000, 10)] * 5
    findings = found(prefill(*usual, (4000, 110), *usual))
    assert findings["decode-stall"].seconds_lost == pytest.approx(100)
    assert findings["history-rewritten"].seconds_lost == pytest.approx(109, abs=1)
    # A cold start, a short last step of a model that streams from the disk, and a long sweep.
    for steps in ([(4000, 200), *usual], [*usual, (300, 70)], [*usual, (32000, 120)]):
        assert "decode-stall" not in found(prefill(*steps))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            (
                r"(.*ctx=9144..9800:656 )gen=28000.*",
                r"\1TOOLS unterminated tool call; continuing with model-visible tool error\n"
                r"\1gen=80 TOOLS DSML_START DSML_END finish=tool_calls 900.000s",
            ),
            ["runaway-reply"],
        ),
        (("finish=length", 'finish=error error="unterminated tool call"'), ["runaway-reply"]),
        (
            (
                r"(.*ctx=9144..9800:656 )gen=28000.*",
                r"\1TOOLS repaired unterminated tool call (1 calls recovered)\n"
                r"\1gen=28000 TOOLS DSML_START DSML_END finish=tool_calls 897.312s",
            ),
            ["runaway-reply"],
        ),
        (("DSML_START finish=length", "DSML_START DSML_END finish=tool_calls"), []),
        ((r"(000 TOOLS) DSML_START", r"\1"), []),
    ],
)
def test_a_runaway_is_cut_off_inside_its_call(changes, expected):
    assert [*found(case("runaway-reply", *changes))] == expected


@pytest.mark.parametrize(
    "line",
    [
        "ds4: another ds4 process is already running (pid 1); refusing to start",
        "ds4: cuda backend requested but this build has no graph backend support; aborting startup",
        "ds4: Qwen3.8 requires Metal or single-GPU CUDA",
        "ds4: tensor blk.0.attn_q has type q5_K, expected q8_0",
        "1225 08:46:30 ds4-server: unknown option: --fast",
        "1225 08:46:30 ds4-server: failed to listen on 127.0.0.1:8000: Address already in use",
    ],
)
def test_a_failed_start_is_a_finding_until_the_server_listens(line):
    assert line.split(": ", 1)[1] in found(line)["start-failed"].summary
    assert found(f"{line}\nds4-server: {LISTENING}") == {}


DEVICE = "ds4: Metal device Apple M3 Ultra, 256.00 GiB RAM\n"
WARMING = "ds4: warming mapped tensor pages: 61.20 GiB\n"
UNFAMILIAR = "ds4: these weights are from another month\n"
EXITED = "ds4.service: Main process exited, code=exited, status=1/FAILURE"


@pytest.mark.parametrize(
    ("log", "quoted"),
    [
        ("ds4: GGUF tokenizer token table is missing or invalid", "token table"),
        (f"{DEVICE}ds4: the expert map cannot be read\nds4:   see the manual", "expert map"),
        ((DEVICE + UNFAMILIAR) * 3, "another month"),
        (DEVICE + UNFAMILIAR + EXITED, "another month"),
        (f"{DEVICE}{WARMING}zsh: killed     ./ds4-server", "(killed) after `warming"),
        ("dyld[41]: Symbol not found: _OBJC_CLASS_$_MTLResidencySetDescriptor", "Symbol not found"),
        (DEVICE + UNFAMILIAR, None),
        ((DEVICE + WARMING) * 2, None),
        (f"{DEVICE}ds4: the expert map cannot be read\n{WARMING}", None),
        (f"{DEVICE}ds4: warning: tensor a has unsupported GGUF type 39", None),
        (f"{DEVICE}ds4: gpu layer-major prefill layer 3 encode failed", None),
        (f"{DEVICE}ds4: CUDA end commands failed: an illegal memory access was encountered", None),
        ("ds4: Metal command batch failed", None),
    ],
)
def test_an_unfamiliar_refusal_is_known_by_the_start_that_it_ends(log, quoted):
    failure = found(log).get("start-failed")
    assert quoted in failure.summary if quoted else failure is None


@pytest.mark.parametrize(
    ("line", "is_death"),
    [
        ("Killed", True),
        ("zsh: abort      ./ds4-server", True),
        ("run.sh: line 4:  4411 Killed                  ./ds4-server --ctx 9", True),
        ("fish: Job 1, './ds4-server' terminated by signal SIGSEGV (Address boundary error)", True),
        ("ds4-server: ds4.c:123: eval: Assertion `n > 0' failed.", True),
        ("Oct 03 09:00:00 spark kernel: ds4-server[4411]: segfault at 0 ip 55 sp 7 error 4", True),
        ("ds4-1 exited with code 139", True),
        (EXITED, True),
        ("ds4.service: Main process exited, code=exited, status=0/SUCCESS", False),
        ("cups.service: Main process exited, code=dumped, status=11/SEGV", False),
        ("zsh: segmentation fault  python bench.py", False),
        ("Killed the other one and tried again", False),
    ],
)
def test_the_ways_in_which_a_death_is_reported(line, is_death):
    log = "\n".join([*case("crash-loop").splitlines()[:6], line])
    assert [*found(log)] == ["crashing"] * is_death


def test_a_server_that_is_stopped_is_not_crashing():
    shutdown = r"\1shutdown requested, draining requests\n\1context"
    assert "crashing" not in found(case("crash-loop", r"(.*ds4-server: )context", shutdown))
    once = case("crash-loop").splitlines()[:12]
    assert [*found("\n".join(once))] == ["crashing"]
    assert [*found("\n".join([*once[:6], "zsh: segmentation fault  ./ds4-server --ctx 200000"]))] == [
        "crashing"
    ]


def test_the_supervisor_tells_of_its_own_servers_failures():
    def failure(previous, cause="crash"):
        return ev.ServerEvent(time=1, state="starting", previous=previous, reason="it died", failure=cause)

    assert live(failure("serving"), failure("starting")) == {}
    assert [*live(*[failure("serving")] * 3)] == ["crashing"]
    assert [*live(*[failure("starting")] * 2)] == [*live(failure("starting", "bad-flag"))] == ["start-failed"]
    assert live(failure("starting", "bad-flag"), ev.ServerEvent(time=2, state="serving")) == {}


def test_a_full_context():
    assert found(case("dropped-tool-call", "ctx=200000", "ctx=46500")).keys() == {"replies-failing"}
    assert (
        "41,778 tokens of 46,000"
        in found(case("dropped-tool-call", "200000", "46000"))["context-full"].summary
    )
    pasted = "API Error: 400 Prompt has 101000 tokens, but the configured context size is 100000 tokens"
    assert "101,000 tokens of 100,000" in found(pasted)["context-full"].summary
    span = "ds4-server: chat ctx=0..9000:9000"
    late = f"{span} prompt start\n{span} prefill failed after stream closed: prompt exceeds context"
    assert [*found(late)] == ["context-full"]
    refusal = ev.ProxiedEvent(
        time=1,
        started_at=1,
        path="/v1/messages",
        client="claude-cli/2.1.358",
        status=400,
        error="context-full",
        prompt_tokens=101_000,
        context_tokens=100_000,
    )
    another = ev.ProxiedEvent(time=2, started_at=2, path="/v1/responses", client="codex/1", status=200)
    assert "CLAUDE_CODE_MAX_CONTEXT_TOKENS=100000" in live(refusal, another)["context-full"].remedy
    assert live(refusal, ev.ListeningEvent(time=2, ctx=200_000, cache_dir="/kv")) == {}


@pytest.mark.parametrize(
    ("name", "cause", "seconds"),
    [
        ("decode-stall-a", "decode-stall", 617),
        ("runaway-reply", "runaway-reply", 896),
        ("dropped-tool-call", "replies-failing", 7),
    ],
)
def test_a_troubled_request_has_that_cause(name, cause, seconds):
    events = map(Analyzer().analyze, folded(case(name))[1])
    first, *troubled = (event for event in events if event.kind == "request")
    assert (first.cause, {each.cause for each in troubled}) == ("long-prompt", {cause})
    assert sum(each.seconds_lost or 0 for each in troubled) == pytest.approx(seconds, abs=1)
