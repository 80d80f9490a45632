"""Each of our parsers, with the code that uses its result, and valid samples to mutate."""

import io
import json
import struct
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import msgspec

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.cache.event_builder import EventBuilder
from ds4ctl.cache.eviction.policy import Limits
from ds4ctl.cache.eviction.text_digests import FileText
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.simulation.simulator import POLICIES, simulate
from ds4ctl.cache.simulation.workload import read_workload
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.load import parse_config
from ds4ctl.config.settings import CacheSettings
from ds4ctl.demo.repository import write_model
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.ds4 import kv, payload
from ds4ctl.ds4.failures import explain_exit
from ds4ctl.ds4.gguf import check_model, read_metadata
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import read_lines
from ds4ctl.ds4.source_features import Traits
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.ledger.writer import LedgerWriter
from ds4ctl.prompt.render import render
from ds4ctl.prompt.request import read_request
from ds4ctl.prompt.template import Template
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.vllm import wire
from ds4ctl.routing.vllm.index import BlockIndex
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.process import Identity
from ds4ctl.server.state_file import RunningServer, SavedState
from ds4ctl.units import GIB
from tests.support.captures import CAPTURES, DATA, REPORTS, capture_log
from tests.support.checkpoints import NOW, write_checkpoint
from tests.support.workloads import invent_workload

CONFIG = b"""\
[source]
repo = "/srv/ds4"
ref = "main"
checkout = "~/src/ds4"
[build]
backend = "cuda"
vars = { CUDA_ARCH = "sm_120" }
[server]
model = "~/model.gguf"
host = "127.0.0.1"
port = 8000
ctx = "100000"
args = ["--batched-session", "2"]
env = { DS4_LOCK_FILE = "ds4.lock" }
stall_seconds = 300
[cache]
budget = "32 GiB"
overdraft = "1.5g"
guard_seconds = 60
[metrics]
listen = "127.0.0.1:9184"
[alerts]
command = ["true"]
[models.small]
windows = [0, 4096]
[nodes.second]
ssh = "me@127.0.0.1"
url = "http://127.0.0.1:8001"
[nodes.third]
vllm_events = "tcp://127.0.0.1:5557"
url = "http://127.0.0.1:8002"
"""


class Parser(NamedTuple):
    read: Callable[[bytes], object]
    samples: list[bytes]
    errors: tuple = ()


def _lines(data):
    return read_lines(io.BufferedReader(io.BytesIO(data)))


def _build(folder):
    return Build("a-cpu-b", "a" * 40, "First", "cpu", {"A": "b"}, None, folder, NOW, Traits("upstream", 2))


def config(folder):
    def read(data):
        return plan_launch(Home(folder), parse_config(data, folder / "config.toml"), _build(folder)).flags

    return Parser(read, [CONFIG], (BadInput,))


def _log_samples():
    captured = [capture_log(name).splitlines(keepends=True) for name in CAPTURES]
    pieces = [b"".join(lines[at : at + 30]) for lines in captured for at in (0, len(lines) // 2)]
    return pieces + [report.read_bytes()[:5000] for report in REPORTS]


def pasted_log(_folder):
    def read(data):
        lines, event_builder, analyzer = list(_lines(data)), EventBuilder(may_have_gaps=True), Analyzer()
        analyzer.analyze_all(event_builder.fold(LogParser(NOW).parse(lines)) + event_builder.end_run())
        analyzer.finish()
        json.dumps(msgspec.to_builtins(analyzer.findings()), allow_nan=False)
        explain_exit(1, lines, False)

    return Parser(read, _log_samples())


def live_log(folder):
    log = folder / "server.log"
    (folder / "cache").mkdir()

    def read(data):
        log.write_bytes(data)
        indexer = Indexer(None, lambda: [log], CacheTarget(folder / "cache", GIB))
        while not indexer.read_log():
            pass
        indexer.end_run(log)
        indexer.measure()
        snapshot = indexer.snapshot()
        status = msgspec.to_builtins([snapshot.cache, snapshot.totals, snapshot.requests])
        json.dumps([status, [event.to_json() for event in indexer.take_new_events()]], allow_nan=False)
        indexer.close()
        assert indexer.problem is None

    return Parser(read, _log_samples())


def checkpoint(folder):
    (cache := folder / "cache").mkdir()
    text = "system<｜User｜>question<｜Assistant｜>answer" * 20
    samples = [write_checkpoint(cache, text, size=2000, created=NOW, version=n).read_bytes() for n in (1, 2)]
    (path,), database = cache.iterdir(), LedgerWriter(None)

    def read(data):
        path.write_bytes(data)
        index = DirectoryIndex(cache)
        index.rescan()
        database.save({}, [], index.files, None)
        file = index.files[path.name]
        payload.verify(cache, file)
        if file.valid and file.header.text_bytes <= kv.LONGEST_TEXT:
            payload.byte_split(file.header)
            FileText(cache, file)

    return Parser(read, samples)


def gguf(folder):
    write_model(path := folder / "model.gguf")
    words = struct.pack("<IIQ", 9, 8, 2) + struct.pack("<Q2sQ1s", 2, b"ab", 1, b"c")
    values = [words, struct.pack("<IIQ", 9, 9, 1) + words[4:], struct.pack("<IIQ2i", 9, 5, 2, -1, 4)]
    arrays = [struct.pack("<4sIQQQ1s", b"GGUF", 3, 0, 1, 1, b"k") + value for value in values]

    def read(data):
        path.write_bytes(data)
        check_model(path)
        read_metadata(path, ["k", "general.name"])

    return Parser(read, [path.read_bytes(), *arrays], (BadInput,))


def request(_folder):
    cases = (DATA.parent / "prompt" / "request-cases.jsonl").read_text().splitlines()
    template = Template(preamble="tools", closing="end", effort="more")

    def read(data):
        RoutedRequest(data, length=len(data) + 1)
        render(read_request(data), template)

    return Parser(read, [json.loads(case)["body"].encode() for case in cases], (BadInput,))


def workload(_folder):
    turns = [json.dumps(turn._asdict()).encode() for turn in invent_workload(1, 2, turns=2, shared=2000)]

    def read(data):
        for policy in POLICIES:
            simulate(read_workload(_lines(data), "the workload"), policy, Limits(GIB))

    return Parser(read, [b"\n".join(turns), turns[0]], (BadInput,))


def vllm_frame(_folder):
    frames = [
        json.loads(line)["frames_hex"] for line in (DATA / "vllm-frames.jsonl").read_text().splitlines()
    ]
    index = BlockIndex(1000)

    def read(data):
        for raw in wire.batch(data).events:
            if event := wire.event(raw):
                list(index.applying(event))
        list(index.matching([*range(100, 120)], None, None))

    payloads = [bytes.fromhex(frame[-1]) for frame in frames if frame[-1].startswith("93cb")]
    return Parser(read, payloads, (wire.Malformed,))


def node_record(folder):
    path = folder / "node.json"
    launch = plan_launch(Home(folder), parse_config(CONFIG, folder / "config.toml"), _build(folder))
    SavedState(
        path, run=RunningServer(Identity(1, "boot:1", ["a"]), "server-00000001.log", NOW), launch=launch
    ).save().result()

    def read(data):
        path.write_bytes(data)
        record = SavedState.load(path)
        json.dumps(record.restarts + 1, allow_nan=False)
        if record.run:
            (folder / record.run.log[:100]).exists()
        if record.launch:
            record.launch.cache_target(CacheSettings())
            record.launch.differences(launch)
            json.dumps([str(record.launch.lock_file), str(record.launch.cache_contents)])

    return Parser(read, [path.read_bytes()], (Failed,))


def build_history(folder):
    path, book = (
        folder / "builds.json",
        BuildHistory("b", "c", {"b": "served"}, {"d": "why"}, {"b": "c"}, {"/kv": "w"}, ["w"]),
    )

    def read(data):
        path.write_bytes(data)
        book = BuildHistory.read(path)
        for name in (book.current, book.previous, *book.replaced.values()):
            BuildStore(folder).get(name or "")
        assert all(owner.partition("-") for owner in [*book.cache_owners.values(), *book.confirmed])
        book.promote(_build(folder), "verified")

    return Parser(read, [json.dumps({"format": 1, **asdict(book)}).encode()])


PARSERS = [
    config,
    pasted_log,
    live_log,
    checkpoint,
    gguf,
    request,
    workload,
    vllm_frame,
    node_record,
    build_history,
]
