import fcntl
import os
import socket
from pathlib import Path

import psutil
import pytest

from ds4ctl.build.builder import Builder, Source
from ds4ctl.build.make import Make
from ds4ctl.build.store import BuildStore
from ds4ctl.config.settings import CacheSettings, Config, ProxySettings, ServerSettings
from ds4ctl.demo.repository import create_repository, write_model
from ds4ctl.ds4.failures import Cause
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.launch_warnings import memory_needed
from ds4ctl.server.preflight import advisories, find_failure, program_failure, run_checks
from ds4ctl.units import GIB
from tests.support.ports import free_port
from tests.support.sparse_models import QWEN_TABLE, write_sparse_model


@pytest.fixture
def model(tmp_path):
    write_model(tmp_path / "model.gguf")
    return tmp_path / "model.gguf"


@pytest.fixture
def plan(tmp_path, model):
    builder = Builder(BuildStore(tmp_path / "builds"), "cpu", Make(Job(), os.environ, {}))
    build = builder.build(Source("ab" * 20, "subject", None, create_repository))
    free = free_port()

    def plan(*args, cache=None, port=free, model=model):
        server = ServerSettings(model, port=port, ctx=1, args=args)
        config = Config(server, CacheSettings(dir=cache), proxy=ProxySettings(enabled=False))
        return plan_launch(Home.find(), config, build)

    return plan


def test_a_download_is_one_failure_that_passes(plan, model):
    whole, seen = model.read_bytes(), set()
    for size in (30, len(whole) // 2, len(whole) - 1):
        model.write_bytes(whole[:size])
        seen.add(find_failure(plan()))
    [failure] = seen
    assert (failure.cause, failure.is_transient) == (Cause.BAD_MODEL, True)
    assert "lacks 1 byte" in next(check.detail for check in run_checks(plan(), None) if not check.ok)
    model.write_bytes(whole)
    assert find_failure(plan()) is None


def test_the_server_starts_when_the_download_ends(node):
    whole = node.model.read_bytes()
    node.model.write_bytes(whole[:-100])
    assert "is truncated" in node.run("up", expect=1).stderr
    assert node.logs() == []
    with node.model.open("ab") as file:
        file.write(whole[-100:])
    assert node.until_state("serving")["restarts"] == 0


@pytest.mark.parametrize(
    ("name", "said"),
    [("file", "is not a folder"), ("file/kv", "cannot be created"), ("unmounted/kv", "is a link to nothing")],
)
def test_an_unusable_cache_blocks_all_but_a_recovery(plan, tmp_path, name, said):
    (tmp_path / "file").touch()
    (tmp_path / "unmounted").symlink_to(tmp_path / "nowhere")
    launch = plan(cache=tmp_path / name)
    failure = find_failure(launch)
    assert (failure.cause, failure.is_transient) == (Cause.CACHE_UNUSABLE, True)
    assert said in failure.reason
    assert find_failure(launch, after_crash=True) is None


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_cache_blocks(plan, tmp_path):
    (tmp_path / "kv").mkdir(mode=0o500)
    assert "is not writable" in find_failure(plan(cache=tmp_path / "kv")).reason


def test_holders_are_named_unless_they_are_our_server(plan, tmp_path):
    launch = plan(cache=tmp_path / "new" / "kv")
    with socket.create_server(("127.0.0.1", launch.flags.port)):
        assert find_failure(plan("--role", "worker", "--coordinator", "127.0.0.1", "9")) is None
        with launch.lock_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(os.getpid(), file=lock, flush=True)
            failed = {check.name: check.detail for check in run_checks(launch, None) if not check.ok}
            assert list(failed) == ["lock", "port"]
            assert all(f"(pid {os.getpid()})" in detail for detail in failed.values())
            assert all(check.ok for check in run_checks(launch, os.getpid()))
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["--cors"], None),
        (["--no-such-flag"], "unknown option: --no-such-flag"),
        (["--threads", "many"], "invalid value for --threads: many"),
        (["--trace"], "missing value for --trace"),
        (["--listen", "127.0.0.1"], "missing value for --listen"),
    ],
)
def test_the_build_judges_its_flags(plan, args, reason):
    launch = plan(*args)
    failure = program_failure(launch)
    assert (failure and (failure.cause, failure.reason)) == (reason and (Cause.BAD_FLAG, reason))
    assert not launch.lock_file.exists()


@pytest.mark.parametrize(
    "script",
    [
        "exit 2",
        "if then",
        "kill -9 $$",
        "echo 'ds4: unknown option: x' >&2; exit 1",
        "echo 'ds4: failed to open lock file x: Not a directory' >&2; exit 2",
    ],
)
def test_an_odd_exit_is_no_refusal(plan, script):
    launch = plan()
    launch.build.binary.write_text(f"#!/bin/sh\n{script}\n")
    assert next(check.detail for check in run_checks(launch, None) if check.name == "flags").startswith("n/a")


def test_pi_ds4_matters_only_on_its_port(plan):
    assert not any(advisories(plan(port=8000)).values())
    (Path.home() / ".pi" / "ds4").mkdir(parents=True)
    assert "server.port 8001" in advisories(plan(port=8000))["pi-ds4"]
    assert advisories(plan(port=8001))["pi-ds4"] is None
    assert advisories(plan("--role", "worker", port=8000))["pi-ds4"] is None


def test_a_model_too_large_is_a_warning_unless_part_is_loaded(plan, model):
    os.truncate(model, 2 * psutil.virtual_memory().total)
    assert "--ssd-streaming" in advisories(plan())["memory"]
    assert find_failure(plan()) is None
    assert advisories(plan("--ssd-streaming"))["memory"] is None
    assert advisories(plan("--layers", "0:9"))["memory"] is None
    assert advisories(plan("--layers", "10:output"))["memory"]
    assert memory_needed(plan("--ssd-streaming", "--ssd-streaming-cache-experts", "1GB")) // GIB == 1


def test_every_shard_counts(plan, tmp_path):
    for name in ("a-00001-of-00002", "a-00002-of-00002", "b-00001-of-00002"):
        write_model(tmp_path / f"{name}.gguf")
        os.truncate(tmp_path / f"{name}.gguf", GIB)
    assert memory_needed(plan(model=tmp_path / "a-00001-of-00002.gguf")) // GIB == 2


@pytest.mark.parametrize(("resident", "fits"), [(4, True), (41.73, True), (69.74, False)])
def test_qwen_needs_only_what_is_resident(plan, tmp_path, monkeypatch, resident, fits):
    model = write_sparse_model(tmp_path / "q.gguf", "qwen4exp", ("weights", int(resident * GIB)), QWEN_TABLE)
    monkeypatch.setattr("ds4ctl.host.model_memory.total_memory", lambda: 64 * GIB)
    assert resident < memory_needed(plan(model=model)) / GIB < resident + 4
    advice = advisories(plan("--power", "50", model=model))
    assert (advice["memory"] is None) == fits and "--ssd-streaming" not in str(advice["memory"])
    assert "does not accept --power" in advice["family"]


def test_an_unknown_family_gets_no_advice(plan, tmp_path):
    model = write_sparse_model(tmp_path / "new.gguf", "unheard-of", ("weights", 4000 * GIB))
    assert not any(advisories(plan("--power", "50", model=model)).values())
