import gzip
import io
import json
import random
import time

import msgspec
import pytest

from ds4ctl.cache.event_builder import BuilderState, EventBuilder
from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import read_lines
from tests.support.captures import CAPTURES, capture_log
from tests.support.checkpoints import MIB, NOW, fold, stamped, stored

LOG = capture_log("may-blank").decode()


def totals(data):
    event_builder = EventBuilder()
    event_builder.fold(LogParser(NOW).parse(read_lines(io.BufferedReader(io.BytesIO(data)))))
    return event_builder.totals


def each_line(shape):
    return "".join(shape(line) + "\n" for line in LOG.split("\n")).encode()


FORMS = {
    "journald": each_line("Dec 25 08:46:02 spark ds4-server[812]: {}".format),
    "journald-iso": each_line("2026-12-25T08:46:02+0000 spark ds4[812]: {}".format),
    "syslog": each_line("<30>Dec  5 08:46:02 spark ds4-server: {}".format),
    "docker-times": each_line("2026-12-25T08:46:02.123456789Z {}".format),
    "docker-compose": each_line("ds4-1  | {}".format),
    "docker-json": each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stderr"})),
    "kubectl": each_line("[pod/ds4-0/server] {}".format),
    "grep": each_line("17:{}".format),
    "colour": each_line(lambda line: f"{line[:14]}\x1b[36m{line[14:]}\x1b[0m"),
    "quoted": each_line("> {}".format),
    "bullets": each_line("- `{}`".format),
    "no-date": each_line(lambda line: line.removeprefix("1225 ")),
    "no-tag": each_line(lambda line: line.replace("ds4-server: ", "")),
    "fenced": f"My log:\n```text\n{LOG}```\n".encode(),
    "no-break-spaces": LOG.replace(" ", "\xa0").encode(),
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "no-last-newline": LOG.rstrip().encode(),
    "gzip": gzip.compress(LOG.encode()),
    "copytruncate": bytes(4097) + LOG.encode(),
    "long-hole": bytes(MIB) + b"\n" + LOG.encode(),
    "huge-line": b"x" * 3 * MIB + b"\n" + LOG.encode(),
    "noise": random.Random(1).randbytes(50_000) + b"\n" + LOG.encode(),
    **{name: LOG.encode(name) for name in ("utf-8-sig", "utf-16")},
    "utf-16-be": ("\ufeff" + LOG).encode("utf-16-be"),
}


@pytest.mark.parametrize("form", FORMS)
def test_logs_as_people_have_them_add_up_the_same(form):
    plain = totals(LOG.encode())
    assert plain.requests == 4
    assert totals(FORMS[form]) == plain


def test_the_year_turns():
    reference = time.mktime((2027, 1, 2, 0, 0, 0, 0, 0, -1))
    lines = ["1231 23:59:59 ds4-server: a", "0101 00:00:01 ds4-server: b"]
    before, after = LogParser(reference).parse(lines)
    assert time.localtime(before.time)[:3] == (2026, 12, 31)
    assert after.time - before.time == 2


def test_midnight_passes_without_a_date():
    before, after = LogParser(NOW).parse(["23:59:59 ds4-server: a", "00:00:01 ds4-server: b"])
    assert after.time - before.time == 2


def test_spliced_lines_come_apart():
    line = "ds4: prefill layer 3/43" + stamped(stored()).strip() + "ds4: CUDA synchronize failed"
    assert [type(record) for record in LogParser(NOW).parse([line])] == [r.Engine, r.Stored, r.Engine]


def test_unknown_lines_keep_their_text():
    records = LogParser(NOW).parse([stamped("a new idea").strip(), "someone else"])
    assert [(type(x), x.text) for x in records] == [
        (r.OtherLine, "a new idea"),
        (r.NonServerLine, "someone else"),
    ]


def test_fields_are_read_by_name_and_never_from_the_path():
    line = stamped("kv cache hit text conv=9 tokens=7 load=1.5 ms file=/a b/tokens=9 consumed/ab.kv")
    [hit] = LogParser(NOW).parse([line.strip()])
    assert (hit.tokens, hit.seconds, hit.consumed, hit.file) == (7, 0.0015, False, "ab.kv")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("evicted tokens=1 hits=0 size=1.00 MiB", "eviction"),
        ("evicted reason=prefill-failed file=/kv/a.kv", "discarded"),
        ("evicted reason=redundant tokens=1 file=/kv/a.kv", "discarded"),
        ("discarded corrupt text-prefix payload /kv/a.kv", "discarded"),
        ("replaced incompatible file /kv/a.kv", "replaced"),
        ("load failed /kv/a.kv: bad payload load=1.0 ms", "load-failed"),
        ("store failed (cold): No space left on device save=1.0 ms", "store-failed"),
        ("skipped tokens=1 reason=cold because KV payload staging failed: full", "store-failed"),
        ("skipped tokens=1 because rendered text is too large", "store-skipped"),
    ],
)
def test_only_the_budget_evicts(body, kind):
    event_builder, [event] = fold(stamped(f"kv cache {body}"))
    assert (event.kind, event.file) == (kind, "a.kv" if "a.kv" in body else None)
    assert event_builder.totals.evictions == (kind == "eviction")


@pytest.mark.parametrize(
    ("snippet", "age"),
    [("text", 0), ("text", 60), *(("dsml", days * 86400) for days in (0.01, 30, 200, -30))],
)
def test_quoted_model_output_is_neither_counted_nor_kept(snippet, age):
    said = f"SECRET\n{stamped(stored(), at=NOW - age)}\n{stored()}\nds4: SECRET failed"
    quote = {
        "text": f"returned as assistant text finish=stop [text_len={len(said)} text_snippet: {said}]",
        "dsml": f"dsml_snippet: {said}",
    }[snippet]
    log = stamped(
        "chat ctx=0..9:9 prompt start",
        f"chat ctx=0..9:9 TOOLS invalid tool call {quote}",
        "chat ctx=0..9:9 gen=3 finish=stop 1.0s",
        at=NOW,
    )
    event_builder, events = fold(log)
    assert event_builder.totals.stores == 0
    lost_call, request = events
    assert (lost_call.problem, request.outcome) == ("lost", "stop")
    assert "SECRET" not in repr([*events, *LogParser(NOW).parse(log.splitlines())])


@pytest.mark.parametrize("seed", range(5))
def test_mangled_lines_are_never_fatal(seed):
    chance = random.Random(seed)
    lines = capture_log("may-lifecycle").decode().splitlines() + LOG.splitlines()
    scraps = ["9" * 400, "-1", "nan", "٣", "\0", "ds4: ", "1939 29:59:69 ", '{"log":', "=", " ", ""]
    mangled = []
    for line in chance.choices(lines, k=2000):
        at = chance.randrange(len(line) + 1)
        scrap = chance.choice([*scraps, chance.choice(lines)])
        mangled.append(line[:at] + scrap + line[at + chance.choice([0, 1, 5, 200]) :])
    event_builder, events = fold("\n".join(mangled))
    assert sum(event.kind == "request" for event in events) == event_builder.totals.requests > 0
    for event in events:
        json.dumps(event.to_json(), allow_nan=False)
        assert isinstance(event.describe(), str)
    saved = json.loads(json.dumps(msgspec.to_builtins(event_builder.state())))
    assert EventBuilder.from_state(msgspec.convert(saved, BuilderState)).state() == event_builder.state()


@pytest.mark.parametrize("name", CAPTURES)
def test_a_pasted_line_gives_the_same_record_as_the_servers_own(name):
    lines = [line for line in capture_log(name).decode().splitlines() if line]
    as_written = list(LogParser(1_800_000_000).parse(lines))
    assert as_written == list(LogParser(1_800_000_000).parse(f"> {line}" for line in lines))
