"""Each kind of operator's report in other lengths, speeds and wordings, and its healthy look-alikes."""

import gzip
import random

import pytest

from ds4ctl.api import events as ev
from ds4ctl.doctor.server_setup import ServerSetup
from tests.doctor.test_findings import FILE, START, analyze, events_of, eviction, store
from tests.doctor.test_operator_reports import case, found, live
from tests.support.captures import DATA
from tests.support.checkpoints import stamped


class Server:
    """Writes a log as the real server does, with a line for each chunk and for each 50 tokens."""

    def __init__(self, continued=10240, chunk=2048, backend="metal", slots=1, saves_off_grid=False):
        self.text, self.now, self.live = "", START, 0
        self.step, self.chunk, self.saves_off_grid = continued, chunk, saves_off_grid
        self.say(f"context buffers 9.00 MiB (ctx=500000, backend={backend}, prefill_chunk={chunk})")
        self.say(f"KV disk cache /kv (budget=65536 MiB, cold_max=500000, continued={continued})")
        self.say(*[f"batched mode enabled resident_sessions={slots}"] * (slots > 1))
        self.say("listening on http://h:1")

    def say(self, *bodies, after=0):
        self.now += after
        self.text += stamped(*bodies, at=self.now)
        return self

    def miss(self, prompt, common, hit=0):
        self.say(f"live kv cache miss live={self.live} prompt={prompt} common={common}", store(self.live))
        self.say(*[f"kv cache hit text tokens={hit} load=9.0 ms file={FILE}"] * bool(hit))
        self.live = hit
        return self.prefill(prompt)

    def prefill(self, prompt, speed=400):
        cached = done = self.live
        self.span, self.began, self.prompt = (
            f"chat ctx={cached}..{prompt}:{prompt - cached}",
            self.now,
            prompt,
        )
        self.say(f"{self.span} prompt start")
        while done < prompt:
            step = min(self.chunk - (done % self.chunk if self.saves_off_grid else 0), prompt - done)
            done += step
            timing = f"avg={speed}.00 t/s {(done - cached) / speed:.3f}s"
            self.say(
                f"{self.span} prefill chunk {done - cached}/{prompt - cached} {timing}", after=step / speed
            )
            if self.step and done % self.step == 0:
                self.say(store(done, "continued"))
        self.live, self.prefilled_at = prompt, self.now
        return self.say(f"{self.span} prompt done {self.now - self.began:.3f}s")

    def decode(self, tokens, speed=20, flags="TOOLS"):
        for _ in range(tokens // 50):
            self.live, self.now = self.live + 50, self.now + 50 / (speed() if callable(speed) else speed)
            written, took = self.live - self.prompt, self.now - self.prefilled_at
            span = f"chat ctx={self.live - 50}..{self.live}:50 gen={written}"
            self.say(f"{span} {flags} decoding avg={written / took:.2f} t/s {took:.3f}s")
        return self

    def finish(self, ending="finish=stop", after=0):
        took = self.now + after - self.began
        return self.say(f"{self.span} gen={self.live - self.prompt} {ending} {took:.3f}s", after=after).say(
            after=2
        )

    def turn(self, prompt, tokens=200, speed=20):
        return self.prefill(prompt).decode(tokens, speed).finish()

    @property
    def findings(self):
        return found(self.text)


STAGING = "skipped tokens=9 reason=shutdown because KV payload staging failed"
CLIENT_GONE = 'finish=error error="client stream write failed"'


@pytest.mark.parametrize(
    ("options", "length", "remedy"),
    [
        ({}, 48_000, "patch add pr/903"),
        ({"continued": 16384, "chunk": 4096}, 140_000, "patch add pr/903"),
        ({"continued": 12288, "chunk": 4096}, 40_000, "patch add pr/903"),
        ({"continued": 0}, 70_000, "--kv-cache-continued-interval-tokens 10240"),
        ({"chunk": 8192, "saves_off_grid": True}, 38_000, "--kv-cache-continued-interval-tokens 16384"),
        ({"saves_off_grid": True}, 48_000, None),
    ],
)
def test_a_small_change_after_a_prefill_that_saved_nothing(options, length, remedy):
    server = Server(**options).turn(9100).turn(length)
    assert server.findings == {}, "nothing has been lost yet"
    hit = 8903 if remedy else length - length % 10240
    findings = server.miss(length + 900, length - 30, hit).decode(100).finish().findings
    assert [*findings] == ["missing-checkpoints"] * bool(remedy) + ["history-rewritten"]
    assert not remedy or remedy in findings["missing-checkpoints"].remedy
    lost = sum(each.seconds_lost for each in findings.values())
    assert lost == pytest.approx((length + 200 - hit) / 400, abs=0.1)


def test_no_checkpoint_could_have_served_an_early_change_or_replaced_an_evicted_one():
    assert [*Server(continued=0).turn(9100).turn(60_000).miss(61_000, 9000, 8903).findings] == [
        "history-rewritten"
    ]
    server = Server(saves_off_grid=True).turn(9100).turn(48_000)
    findings = server.say(*map(eviction, (20480, 30720, 40960))).miss(48_900, 47_970, 10240).findings
    assert "missing-checkpoints" not in findings and "early-eviction" in findings


def test_the_advised_interval_ends_the_loss_and_is_not_advised_again():
    def run(continued, hit):
        return Server(continued, saves_off_grid=True).turn(9100).turn(70_000).miss(70_900, 69_970, hit).text

    analyzer = analyze(run(0, 8903))[0]
    finding = analyzer.findings(setup=ServerSetup(managed=True, continued=0, prefill_chunk=2048, args=()))[0]
    assert finding.change.value == '["--kv-cache-continued-interval-tokens", "10240"]'
    assert "missing-checkpoints" not in found(run(10240, 61440))
    cured = analyzer.findings(setup=ServerSetup(managed=True, continued=12288, args=()))[0]
    assert cured.remedy.startswith("None is needed") and cured.change is None


@pytest.mark.parametrize(
    ("prompt", "common", "expected"),
    [
        (41_000, 0, ["server-lost-state"]),
        (37_000, 0, ["server-lost-state"]),
        (900, 0, []),
        (41_000, 12_311, ["server-lost-state"]),
        (41_000, 25_100, ["server-lost-state"]),
        # The client changed a tool's result, dropped an old reply's reasoning, or cut the last reply.
        (41_000, 20_000, ["history-rewritten"]),
        (41_000, 12_000, ["history-rewritten"]),
        (41_000, 40_100, ["history-rewritten"]),
        (33_000, 12_311, ["history-rewritten"]),
    ],
)
def test_where_a_prompt_parts_tells_whose_doing_it_is(prompt, common, expected):
    server = Server(saves_off_grid=True).turn(12_000, 600).turn(25_000).turn(40_000)
    findings = server.miss(prompt, common, common - common % 10240).decode(50).finish().findings
    assert [*findings] == expected
    if common and expected:
        (remedy,) = (each.remedy for each in findings.values())
        assert "client" in remedy and "newer ds4" in remedy, "the log cannot tell, so both are named"


@pytest.mark.parametrize(("fast", "slow", "depth"), [(20, 9, 40_000), (62, 30, 3000), (5, 2.4, 150_000)])
@pytest.mark.parametrize("order", ["within", "later", "first"])
def test_a_slow_stretch_is_found_wherever_the_usual_speed_shows(fast, slow, depth, order):
    server = Server(saves_off_grid=True)
    if order == "within":
        server.prefill(depth).decode(1500, fast).decode(4000, slow).decode(3000, fast).finish()
    for tokens, speed in {"later": [(900, fast), (4000, slow)], "first": [(4000, slow), (900, fast)]}.get(
        order, ()
    ):
        server.turn(max(server.live + 300, depth), tokens, speed)
    assert server.findings.keys() == {"slow-decode"}
    assert server.findings["slow-decode"].seconds_lost == pytest.approx(4000 / slow - 4000 / fast, rel=0.06)


def test_what_only_looks_like_slow_decoding():
    dice, growing, speculative = random.Random(1), Server(continued=0), Server(continued=0)
    for depth in (2000, 9000, 30_000, 70_000, 130_000, 250_000, 400_000):
        growing.turn(depth, 3000, 36 / (1 + depth / 200_000))
    for _ in range(8):
        speculative.turn(speculative.live + 500, 2500, lambda: dice.uniform(24, 38))
    speculative.turn(speculative.live + 500, 250, 70)
    batched = Server(slots=2).turn(2000, 1000, 20).say("chat ctx=0..777:777 prompt start").turn(4000, 3000, 9)
    brief = Server().turn(2000, 1000, 20).turn(4000, 300, 9)
    assert [each.findings for each in (growing, speculative, batched, brief)] == [{}] * 4


@pytest.mark.parametrize("ending", [CLIENT_GONE, None])
@pytest.mark.parametrize(("written", "expected"), [(9000, "interrupted-turn"), (0, "repeated-prompt")])
def test_the_same_prompt_after_a_stop(written, expected, ending):
    server = Server(saves_off_grid=True).turn(3500).prefill(9500).decode(written, 30)
    if ending:
        server.finish(ending)
    findings = server.miss(9500, 9500).decode(100).finish().findings
    assert [*findings] == [expected]
    assert findings[expected].seconds_lost == pytest.approx(written / 30 + 9500 / 400, abs=0.2)
    assert ("longest prefill" in findings[expected].remedy) == (not written)


def test_every_one_of_several_stopped_replies_is_lost():
    server = Server(continued=0).prefill(4000)
    for _ in range(3):
        server.decode(3000).miss(4000, 4000)
    assert server.decode(50).finish().findings["interrupted-turn"].seconds_lost == 3 * (150 + 10)


def test_a_stopped_reply_is_lost_time_but_only_a_long_one_is_a_finding():
    for written, expected in ((300, []), (6000, ["interrupted-turn"])):
        server = Server().turn(500).prefill(1200).decode(written).miss(700, 2).decode(50).finish()
        stopped = analyze(server.text)[1][1]
        assert (stopped.cause, stopped.seconds_lost) == ("interrupted-turn", written / 20)
        assert [*server.findings] == expected
    assert Server().turn(500).prefill(1200).decode(6000).findings == {}, "the log ends, and the reply may not"


@pytest.mark.parametrize(
    ("tokens", "ending", "is_found"),
    [
        (32_000, "THINKING finish=length", True),
        (2000, "TOOLS THINKING finish=length", True),
        (50, "THINKING finish=length", False),
        (8000, "finish=length", False),
        (8000, "TOOLS finish=stop", False),
    ],
)
def test_a_reply_that_is_all_reasoning(tokens, ending, is_found):
    findings = Server(continued=0).prefill(900).decode(tokens, 40, "THINKING").finish(ending).findings
    assert [*findings] == ["runaway-reply"] * is_found
    for finding in findings.values():
        assert "reasoning effort" in finding.remedy and finding.seconds_lost == tokens / 40


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("written", [0, 400])
def test_a_stall_that_ends_with_the_client_gone(written, is_first):
    def findings(silence):
        server = Server() if is_first else Server().turn(2000)
        return server.prefill(2600).decode(written).finish(CLIENT_GONE, after=silence).findings

    assert findings(300)["decode-stall"].seconds_lost == pytest.approx(300, abs=2)
    assert findings(2) == {}


def test_a_prefill_that_stalls_until_the_client_is_gone():
    for silence, expected in ((300, ["decode-stall"]), (6, [])):
        server = Server().turn(6000).say("chat ctx=6200..9000:2800 prompt start")
        assert [
            *server.say("chat ctx=6200..9000:2800 stream closed during prefill", after=silence).findings
        ] == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("DS4P send failed: Broken pipe", "peer-lost"),
        ("remote prefill failed: connection closed", "peer-lost"),
        ("recv failed: Connection reset by peer", "peer-lost"),
        ("RDMA completion failed", "peer-lost"),
        ("client stream write failed: Connection reset by peer", None),
        ("metal decode failed", "replies-failing"),
    ],
)
def test_a_broken_link_in_other_words(error, expected):
    assert [*found(case("link-reset-a", "DS4P receive failed: connection reset", error))] == [
        expected
    ] * bool(expected)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("Metal command batch failed: kIOGPUCommandBufferCallbackErrorTimeout", {"peer-lost"}),
        ("CUDA synchronize failed: the launch timed out and was terminated", {"peer-lost"}),
        ("CUDA synchronize failed: an illegal memory access was encountered", {"peer-lost", "gpu-fault"}),
    ],
)
def test_a_gpu_timeout_before_a_failed_link(fault, expected):
    assert found(case("peer-lost-a", "ds4-tp: big", f"ds4: {fault}\nds4-tp: big")).keys() == expected


@pytest.mark.parametrize(
    ("notice", "remedy"),
    [
        ("ds4-server exited with status 137", "killed it"),
        ("exit status 137", "killed it"),
        ("ds4-server  Exited (137) 2 minutes ago", "killed it"),
        ("[Process exited with code 139]", "a crash"),
        ("ds4: Metal device Apple M3 Ultra, 256.00 GiB RAM", "a crash"),
        ("ds4-server exited with status 143", None),
        ("backup.sh: exit status 137", None),
    ],
)
def test_one_death_in_a_long_log_is_reported(notice, remedy):
    server = Server()
    for _ in range(40):
        server.turn(server.live + 10, 50)
    findings = found(server.prefill(server.live + 10).decode(400).text + notice)
    assert [*findings] == ["crashing"] * bool(remedy)
    for finding in findings.values():
        assert "during a request" in finding.summary and remedy in finding.remedy
        assert finding.seconds_lost == 20


def test_a_supervised_server_that_dies_in_a_request_stays_reported():
    died = ev.ServerEvent(
        time=START + 9, state="starting", previous="serving", reason="it died", failure="crash"
    )
    events = [*events_of(Server().say("chat ctx=0..900:900 prompt start").text), died]
    assert [*live(*events, *events_of(Server().turn(900).turn(1200).text))] == ["crashing"]


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (
            f"{STAGING}: session has no valid checkpoint to stage",
            None,
        ),
        ("store failed (evict): session has no valid checkpoint to save", None),
        (
            f"{STAGING}: failed to write session payload",
            "/tmp",
        ),
        (
            f"{STAGING}: failed to synchronize accelerator",
            "not at fault",
        ),
    ],
)
def test_only_a_failed_write_blames_the_disk(line, remedy):
    findings = Server().turn(900).say(f"kv cache {line}").findings
    assert remedy in findings["store-failing"].remedy if remedy else findings == {}


def test_a_remedy_names_only_what_the_server_has():
    def remedy(name, **setup):
        return analyze(case(name))[0].findings(setup=ServerSetup(managed=True, **setup))[0].remedy

    assert "delete that checkpoint" in remedy("prefill-failure-loop")
    assert "checkpoint" not in remedy("first-prefill-fails-a", has_cache=True)
    assert "remove --dspark from" in remedy("server-dropped-state-a", args=("--dspark",))
    for name in ("server-dropped-state-a", "half-speed-decode-a", "replies-failing-a"):
        assert "peculative" not in remedy(name, args=())
    assert "GPU" not in remedy("decode-stall-a", backend="cpu")
    assert "patch add" not in remedy("unsaved-prefill-a", patches=("pr/903",))
    malformed = Server().prefill(900).decode(100)
    malformed.say(f"{malformed.span} TOOLS invalid tool call returned as assistant text").finish()
    assert "output limit" not in malformed.findings["replies-failing"].remedy
    assert "reasoning" not in found(case("unsaved-prefill-a"))["history-rewritten"].remedy


H100 = r"NVIDIA H100 80GB HBM3 \(sm_90\)"
MAPPED = "ds4: CUDA preparing"


@pytest.mark.parametrize(
    ("changes", "is_found"),
    [
        ((H100, "NVIDIA RTX PRO 6000 Blackwell (sm_120)", r"0\.99 GiB", "80.76 GiB"), True),
        ((H100, "NVIDIA GB10 (sm_121)"), False),
        ((H100, "NVIDIA GH200 480GB (sm_90)"), False),
        ((r"(ds4: CUDA backend init.*dev=)0", r"\g<1>0\n\g<1>1"), False),
        ((MAPPED, f"ds4: SSD streaming auto cache budget\n{MAPPED}"), False),
        ((MAPPED, f"ds4: CUDA model chunk copy complete in 9.000s (0.99 GiB tensors)\n{MAPPED}"), False),
        ((r"registered 0\.99 GiB model.*", "host registration skipped: operation not supported"), False),
        ((r"avg=4\.", "avg=54."), False),
    ],
)
def test_weights_off_the_gpu(changes, is_found):
    findings = found(case("weights-off-gpu-a", *changes))
    assert [*findings] == ["weights-off-gpu"] * is_found
    assert not is_found or "`ds4ctl patch add pr/622`" in findings["weights-off-gpu"].remedy


def test_the_logs_of_a_real_h100():
    operations, slots = (
        gzip.decompress((DATA / f"cuda/{name}.log.gz").read_bytes()).decode()
        for name in ("operations", "four-slots")
    )
    assert found(operations).keys() == {"weights-off-gpu", "crashing", "out-of-memory"}
    causes = {request.prompt_tokens: request.cause for request in analyze(operations)[1]}
    assert (causes[31066], causes[53004]) == ("interrupted-turn", "crashing")
    assert found(slots).keys() == {"weights-off-gpu"}


@pytest.mark.parametrize(("count", "length"), [(3, 80_000), (5, 13_000)])
def test_clients_that_take_turns_in_a_small_cache_are_not_blamed(count, length):
    server = Server(saves_off_grid=True).turn(length)
    for number in range(1, 5 * count):
        left = server.live
        server.say(*map(eviction, range(10240, left, 10240)))
        server.miss(length + 700 * (number // count), 1).say(eviction(left)).decode(200).finish()
    assert next(iter(server.findings)) == "early-eviction" and "history-rewritten" not in server.findings
