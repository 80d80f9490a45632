import ast
import hashlib
import json
import random
import signal
import struct
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import ds4ctl.demo.server
from ds4ctl.demo.repository import add_commit, create_repository, write_model
from ds4ctl.demo.server.transcript import Transcript, render
from ds4ctl.demo.traffic import ChatFailed, Conversation, chat, filler
from ds4ctl.ds4.source_features import Traits, read_traits
from tests.demo.simulated import make
from tests.support.waiting import until

HELLO = [{"role": "user", "content": "hello"}]


def test_stands_alone():
    for source in Path(ds4ctl.demo.server.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                assert {name.name.partition(".")[0] for name in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 1 or node.module.partition(".")[0] in sys.stdlib_module_names


def test_each_era_shows_its_traits(tmp_path):
    tree = tmp_path / "ds4"
    create_repository(tree)
    assert read_traits(tree) == Traits("upstream", 2, False)
    for era in ("decay", "guard", "original"):
        add_commit(tree, "--change the era", era=era)
        add_commit(tree, "Keep the era")
        assert read_traits(tree) == Traits(era, 0, True)


def test_builds_one_process_that_survives_a_move(server, monkeypatch):
    python = server.folder / "it's a $python #1"
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    (Path.home() / ".gitconfig").write_text("[commit]\ngpgsign = true\n[init]\ndefaultBranch = trunk\n")
    tree = server.folder / "a tree"
    create_repository(tree)
    assert make(tree).returncode == 0
    assert make(tree, "cuda").returncode == 2
    assert not (tree / "ds4-server").exists()
    assert make(tree, "ds4-server").returncode == 0
    assert subprocess.check_output(["git", "status", "--short", "--branch"], cwd=tree) == b"## main\n"
    binary = tree.rename(server.folder / "moved tree") / "ds4-server"
    assert b"simulated" in subprocess.check_output([binary, "--ctx", "5", "--help", "api", "--bad"])
    server.spawn(binary, "-m", "blank.gguf", "--port", server.port)
    server.logs("listening on")
    assert psutil.Process(server.process.pid).children() == []
    assert (server.folder / "ds4.lock").read_text() == f"{server.process.pid}\n"


def test_a_commit_can_be_bad_and_the_next_is_good(server):
    server.trees = server.folder
    tree = server.binary().parent
    add_commit(tree, "Break the build", broken_build=True)
    assert make(tree, "cpu").returncode == 2
    add_commit(tree, "Crash", fault="crash-on-start")
    make(tree, "cpu")
    server.launch()
    assert server.process.wait(30) == -signal.SIGABRT
    add_commit(tree, "Mend it")
    make(tree, "cpu")
    server.start()
    assert chat(server.url, HELLO, 1).completion_tokens == 1
    with pytest.raises(ValueError, match="unknown fault"):
        add_commit(tree, "Typo", fault="crush")


def test_seeds_change_only_the_weights(tmp_path):
    models = []
    for seed in (0, 0, 1):
        write_model(tmp_path / "model.gguf", seed)
        models.append((tmp_path / "model.gguf").read_bytes())
    assert models[0] == models[1] != models[2]
    assert models[0][:-4096] == models[2][:-4096]


def test_any_head_of_a_transcript_has_that_many_tokens():
    chance = random.Random(1)
    for _ in range(100):
        roles = chance.choices(["system", "user", "assistant", "tool"], k=5)
        whole = render(
            [{"role": r, "content": "é<x"[: chance.randrange(4)] * chance.randrange(9)} for r in roles]
        )
        for count in range(whole.tokens + 1):
            assert Transcript(whole.head(count)).tokens == count == whole.shared_tokens(whole.head(count))


def test_replayed_replies_hit_memory_then_disk(server):
    server.start("--ctx", 300_000)
    talk = Conversation(server.url)
    first = talk.say(filler(199_996), max_tokens=700)
    assert (first.prompt_tokens, first.cached_tokens, first.completion_tokens) == (200_000, 0, 700)
    second = talk.say(filler(96), max_tokens=5, stream=True)
    assert (second.prompt_tokens, second.cached_tokens) == (200_800, 200_700)
    assert "cache hit" not in server.log
    server.stop()
    server.start("--ctx", 300_000)
    assert talk.say("more").cached_tokens == 200_805
    path = Path(server.log.split("file=")[1].splitlines()[0])
    with open(path, "rb") as file:
        tokens, hits, text_bytes = struct.unpack("<8xII32xI", file.read(52))
        assert (tokens, hits, hashlib.sha1(file.read(text_bytes)).hexdigest()) == (200_805, 1, path.stem)


def test_a_file_deleted_from_outside_is_a_miss(server):
    server.start()
    prompt = [{"role": "user", "content": filler(3000)}]
    first, again = chat(server.url, prompt), chat(server.url, prompt, stream=True)
    assert (again.text, again.cached_tokens) == (first.text, 2048)
    for path in server.cache.iterdir():
        path.unlink()
    assert chat(server.url, prompt).cached_tokens == 0


def test_routes(server):
    server.start("--ctx", 100)
    assert json.loads(server.send("/v1/models")[1])["data"][0]["context_length"] == 100
    assert server.send("/health")[0] == 404
    too_long = json.dumps({"messages": [{"role": "user", "content": filler(100)}]})
    for body in ("{", "[]", "{}", '{"messages": [1]}', '{"messages": [], "max_tokens": 1e999}', too_long):
        assert server.send("/v1/chat/completions", body)[0] == 400
    assert "prompt start" not in server.log
    text = chat(server.url, HELLO, 3).text
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "hello"}]}], "max_tokens": 3}
    message = json.loads(server.send("/v1/messages", json.dumps(body))[1])
    assert (message["content"][0]["text"], message["usage"]["cache_creation_input_tokens"]) == (text, 6)
    stream = server.send("/v1/messages", json.dumps(body | {"stream": True}))[1]
    assert text in stream and "event: message_stop" in stream
    completion = server.send("/v1/completions", json.dumps({"prompt": "hello", "max_tokens": 3}))[1]
    assert json.loads(completion)["choices"][0]["text"] == text


def test_a_worker_opens_no_port(server):
    server.launch("--role", "worker", "--layers", "0:9", "--coordinator", "127.0.0.1", server.port)
    server.logs("distributed worker: connected")
    assert psutil.Process(server.process.pid).net_connections() == []
    until(lambda: server.process.terminate() or server.process.poll())
    assert server.process.returncode == 130


def test_one_signal_waits_for_the_prefill_and_saves(server):
    server.faults("hold slow-shutdown")
    server.start()
    with server.ask_and_leave_open(filler(3000)):
        server.logs("prefill chunk", times=2)
        server.process.terminate()
        server.logs("shutdown requested, draining")
        server.logs("prefill chunk", times=server.log.count("prefill chunk") + 1)
        server.faults("slow-shutdown")
        server.logs('gen=0 finish=error error="shutdown requested"')
    server.logs("persisting")
    (temporary,) = until(lambda: list(server.cache.glob(f"*.kv.tmp.{server.process.pid}")))
    size = temporary.stat().st_size
    until(lambda: temporary.stat().st_size > size)
    server.faults("")
    assert server.process.wait(30) == 0
    assert "reason=shutdown" in server.log and not temporary.exists()


def test_a_hung_server_answers_probes_and_needs_a_second_signal(server):
    server.faults("hang")
    server.start()
    with server.ask_and_leave_open("hello"):
        server.logs("prompt start")
        assert server.send("/v1/models")[0] == 200
        server.process.terminate()
        server.logs("shutdown requested")
        assert server.stop() == 130


def test_a_signal_during_the_load_is_remembered(server):
    server.faults("hold-load")
    server.launch()
    until((server.folder / "ds4.lock").exists)
    server.process.terminate()
    with pytest.raises(ConnectionRefusedError):
        server.send("/v1/models")
    server.faults("")
    assert server.process.wait(30) == 0
    assert "listening on" in server.log


@pytest.mark.parametrize(
    ("fault", "sign", "status", "recovers"),
    [
        ("crash-on-request", "simulated crash", None, False),
        ("error-on-request", "finish=error", 500, True),
        ("gpu-fault", "illegal memory access", 500, False),
        ("prefill-fails", "discarded reason=prefill-failed", 500, True),
        ("silent-cancel", "prompt start", None, True),
    ],
)
def test_request_faults(server, fault, sign, status, recovers):
    server.start()
    prompt = [{"role": "user", "content": filler(3000)}]
    chat(server.url, prompt)
    before = len(server.log)
    server.faults(fault)
    with pytest.raises(OSError) as failure:
        chat(server.url, prompt)
    assert getattr(failure.value, "status", None) == status
    assert sign in server.log[before:]
    assert ("finish=" in server.log[before:]) == (fault == "error-on-request")
    server.faults("")
    if recovers:
        assert chat(server.url, prompt).finish == "stop"
    else:
        with pytest.raises((ChatFailed, ConnectionError)):
            chat(server.url, prompt)


def test_ignores_signals_when_told_to(server):
    server.faults("ignore-sigterm slow-decode")
    server.start()
    for _ in range(2):
        server.process.terminate()
        assert chat(server.url, HELLO, 1).finish == "length"
    server.faults("")
    assert server.stop() == 0
