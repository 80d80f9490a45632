"""The simulated server against what real server code wrote."""

import fcntl
import json
import os
import re
import signal
import socket
import struct
from contextlib import ExitStack

import pytest

from ds4ctl.demo.server.checkpoint import payload_bytes
from ds4ctl.demo.traffic import Conversation, chat, filler
from tests.support.captures import CAPTURES, DATA, capture_log, capture_truth, restore_cache

ERAS = {"august": "upstream", "may": "decay", "guard": "guard", "original": "original"}
STARTUP_CASES = [
    pytest.param(era, case, id=f"{era}-{case['name']}", marks=[pytest.mark.soak] * (era == "may"))
    for era in ("august", "may")
    for case in json.loads((DATA / f"captures/{era}-startup/expected.json").read_text())["cases"]
]


def shape(line):
    line = re.sub(r"(file=|file |disk cache |load failed )/[^\s:]+", r"\1PATH", line)
    return re.sub(r"\d+(\.\d+)?", lambda number: "N" + re.sub(r"\d", "d", number[1] or ""), line)


def prompt_of(tokens, seed):
    # Four markers surround a lone question.
    return [{"role": "user", "content": f"{seed:04}{filler(tokens - 5, seed)}"}]


@pytest.mark.parametrize(("era", "case"), STARTUP_CASES)
def test_starts_and_fails_as_the_real_one(server, era, case):
    folder = server.folder
    (folder / "garbage.gguf").write_text("not a model " * 20)
    (folder / "truncated.gguf").write_bytes((folder / "blank.gguf").read_bytes()[:-1])
    (folder / "a-file").touch()
    args = list(case["args"])
    if "--port" in args:
        args[args.index("--port") + 1] = server.port
    with ExitStack() as held:
        if case["name"] == "port-in-use":
            held.enter_context(socket.create_server(("127.0.0.1", server.port)))
        if case["name"] == "lock-held":
            lock = held.enter_context(open(os.environ["DS4_LOCK_FILE"], "w"))
            print(os.getpid(), file=lock, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        # Under nohup the server would inherit an ignored SIGHUP.
        held.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL))
        server.spawn(server.binary(ERAS[era]), *args)
        if case["signal_sent"]:
            server.logs("listening on")
            server.process.send_signal(signal.Signals[case["signal_sent"]])
        assert server.process.wait(30) == case["returncode"]
    if case["name"] in ("unknown-flag", "version-flag"):
        assert server.log.splitlines()[0].endswith(f"ds4-server: unknown option: {args[-1]}")
    else:
        real = (DATA / f"captures/{era}-startup" / case["stderr"]).read_text() if case["stderr"] else ""
        assert shape(server.log) == shape(real)


def test_payload_sizes():
    files = [file for name in CAPTURES for file in capture_truth(name)["files"]]
    assert len(files) > 100
    assert [payload_bytes(file["tokens"]) for file in files] == [file["payload_bytes"] for file in files]


@pytest.mark.parametrize("era", ERAS)
def test_every_line_has_a_real_shape(server, era):
    server.start("--kv-disk-space-mb", 3000, era=ERAS[era])
    talks = [Conversation(server.url, filler(900)) for _ in range(2)]
    for turn in range(5):
        for number, talk in enumerate(talks):
            talk.say(filler(8000, f"{turn} {number}"), stream=bool(number))
    assert server.stop() == 0
    logs = b"".join(capture_log(name) for name in CAPTURES if name.startswith(era))
    real = {shape(line) for line in logs.decode(errors="replace").splitlines()}
    assert {shape(line) for line in server.log.splitlines()} - real == set()
    assert all(word in server.log for word in ("cache hit", "evicted", "reason=evict", "reason=shutdown"))
    assert ("consumed" in server.log) == (era != "august")


def age_files(cache, seconds):
    for path in cache.glob("*.kv"):
        with open(path, "r+b") as file:
            times = struct.unpack("<QQ", file.read(40)[24:])
            file.seek(24)
            file.write(struct.pack("<QQ", *(time - seconds for time in times)))


@pytest.mark.parametrize("era", ERAS)
def test_fills_the_cache_as_the_real_one(server, era):
    """Long, unrelated prompts of the captured lengths cause the same stores and evictions, in order."""
    truth = capture_truth(f"{era}-pr159")
    pauses = [note["after_request"] for note in truth["notes"] if note["what"] == "after 62 s idle"]
    server.start(era=ERAS[era])
    for request in truth["requests"][: pauses[-1]]:
        prompt = prompt_of(request["api_prompt_tokens"], request["n"])
        reply = chat(server.url, prompt, request["api_output_tokens"])
        assert reply.prompt_tokens == request["api_prompt_tokens"]
        if request["n"] in pauses:
            age_files(server.cache, 62)

    def steps(log):
        return re.findall(r"cache (?:stored|evicted) .*(?= size=)|ctx=\S+ prompt \w+", log)

    ours, real = steps(server.log), steps(capture_log(f"{era}-pr159").decode())
    assert any("evicted" in step for step in ours)
    assert ours == real[: len(ours)]


@pytest.mark.parametrize("era", ERAS)
def test_writes_real_headers(server, era):
    real = restore_cache(f"{era}-pr159", server.folder / "real")
    wanted = next(f for f in capture_truth(f"{era}-pr159")["files"] if f["reason"] == "cold")
    server.start(era=ERAS[era])
    chat(server.url, prompt_of(wanted["tokens"] + 100, 1))
    ours = max(server.cache.iterdir(), key=lambda path: path.stat().st_size)

    def fields(path):
        with open(path, "rb") as file:
            head = file.read(52)
            text = file.read(struct.unpack("<I", head[48:])[0])
            return (
                head[:5],
                head[6:12],
                head[16:24],
                head[40:48],
                file.read(52),
                path.stat().st_size - len(text),
            )

    assert fields(ours) == fields(real / wanted["name"])
    assert ours.stat().st_blocks * 512 < 2**20


@pytest.mark.parametrize(("writer", "reader"), [("decay", "upstream"), ("upstream", "decay")])
def test_payload_formats_do_not_mix(server, writer, reader):
    server.start(era=writer)
    chat(server.url, prompt_of(3000, 1))
    server.stop()
    server.start(era=reader)
    assert chat(server.url, prompt_of(3000, 1)).cached_tokens == 0
    real = capture_log("may-upgrade-rollback").decode().splitlines()
    failures = {shape(line) for line in server.log.splitlines() if "load failed" in line}
    assert failures == {shape(line) for line in real if "load failed" in line and reader == "decay"}
