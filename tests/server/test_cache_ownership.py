"""Whose a cache directory is, and what a change costs, decided from files alone."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from ds4ctl.build.history import edit_history
from ds4ctl.build.store import Build
from ds4ctl.cache.index import RECORD_FILE
from ds4ctl.cache.kept import Kept
from ds4ctl.config.settings import CacheSettings, Config, ServerSettings
from ds4ctl.demo.repository import write_model
from ds4ctl.ds4.source_features import Traits
from ds4ctl.errors import Refused
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import check_takeover, claim_cache_dir, restore_cache_dir
from ds4ctl.server.cache_losses import find_loss
from ds4ctl.server.launch import missing_input, plan_launch
from ds4ctl.server.migrations import record_known_caches
from ds4ctl.server.old_caches import other_caches, remove_cache
from ds4ctl.server.state_file import SavedState
from tests.support.checkpoints import write_checkpoint
from tests.support.sparse_models import write_sparse_model

YARN = {"DS4_QWEN4_YARN_FACTOR": "4"}


@pytest.fixture
def make_home(tmp_path):
    def make(name):
        (home := Home(tmp_path / name)).create()
        SavedState(home.record).save().result()
        return home

    return make


@pytest.fixture
def home(make_home):
    return make_home("one")


def config(home, directory=None, weights=0, **server):
    if not (model := home.state.parent / f"{weights}.gguf").exists():
        write_model(model, seed=weights)
    return Config(ServerSettings(model, **server), CacheSettings(dir=directory))


def plan(home, directory=None, weights=0, **server):
    build = Build("abc", "abc", "", "cpu", {}, None, home.builds / "abc", 0, Traits())
    return plan_launch(home, config(home, directory, weights, **server), build)


def start(home, *args, yes=False, **options):
    """Goes through the checks of a start, and returns the directory that the server would get."""
    launch = plan(home, *args, **options)
    check_takeover(home, launch, yes)
    assert claim_cache_dir(home, launch) is None
    saved = SavedState.load(home.record)
    saved.launch = launch
    saved.save().result()
    return launch.flags.cache_dir


def store(directory, text, **header):
    return write_checkpoint(directory, text, **header).name


def names(directory):
    return {path.name for path in directory.glob("*.kv")}


def test_another_spelling_of_the_directory_does_not_get_past_the_guard(home, tmp_path):
    store(start(home, tmp_path / "kv"), "a")
    (tmp_path / "link").symlink_to("kv")
    with pytest.raises(Refused, match=r"1 checkpoint\) was written for other weights"):
        start(home, tmp_path / "link", weights=1)
    assert names(start(home, tmp_path / "link"))


@pytest.mark.parametrize("weights", [0, 1])
def test_another_home_needs_consent_and_the_first_gets_everything_back(home, make_home, tmp_path, weights):
    name = store(directory := start(home, tmp_path / "kv"), "a")
    Kept(directory).keep(name)
    with pytest.raises(Refused, match=f"belongs to the home {home.state}"):
        start(second := make_home("two"), directory, weights)
    assert not names(start(second, directory, weights, yes=True))
    assert other_caches(second, config(second, directory, weights)) == []
    with pytest.raises(Refused, match=f"belongs to the home {second.state}"):
        start(home, directory)
    assert names(start(home, directory, yes=True)) == set(Kept(directory).files()) == {name}
    with pytest.raises(Refused):
        start(second, directory, weights)


def test_no_consent_takes_a_directory_from_a_running_server(home, tmp_path):
    (directory := tmp_path / "kv").mkdir()
    command = [sys.executable, "-c", "print(); input()", "--kv-disk-dir", "kv"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server:
        server.stdout.readline()
        with pytest.raises(Refused, match=f"pid {server.pid}"):
            check_takeover(home, plan(home, directory), confirmed=True, is_imminent=True)
        check_takeover(home, plan(home, directory), confirmed=True)
        assert f"pid {server.pid}" in claim_cache_dir(home, plan(home, directory)).reason
    assert os.listdir(directory) == []


def test_a_named_cache_follows_a_move_but_not_a_copy(home, make_home, tmp_path):
    store(directory := start(home, tmp_path / "kv"), "a")
    copy = Home(shutil.copytree(home.state, tmp_path / "copy"))
    with pytest.raises(Refused, match="belongs to the home"):
        start(copy, directory)
    moved = Home(home.state.rename(tmp_path / "moved"))
    make_home("one")
    assert names(start(moved, directory))
    shutil.rmtree(moved.state)
    assert names(start(make_home("successor"), directory))


def test_settings_that_change_the_models_state_get_a_folder_each(home):
    (home.state / "terse.f32").write_bytes(b"1")
    steering = ("--dir-steering-file", "terse.f32")
    plain = start(home)
    others = [
        start(home, env=YARN),
        start(home, env={"DS4CTL_CACHE_TAG": "mine"}),
        start(home, args=steering),
        start(home, args=(*steering, "--dir-steering-ffn", "2")),
    ]
    (home.state / "terse.f32").write_bytes(b"2")
    assert len({plain, *others, start(home, args=steering)}) == 6
    assert start(home, env={"DS4_QWEN4_YARN_FACTOR": "4.0"}) == others[0]
    assert start(home, env={"DS4_THREADS": "4"}, args=("--threads", "4")) == plain


def test_such_a_setting_needs_consent_in_a_named_directory(home, tmp_path):
    store(directory := start(home, tmp_path / "kv"), "a")
    with pytest.raises(Refused, match="another value of DS4_QWEN4_YARN_FACTOR"):
        start(home, directory, env=YARN)
    assert not names(start(home, directory, env=YARN, yes=True))
    assert names(start(home, directory))


def test_caches_without_a_record_are_claimed_in_place_for_the_last_settings(home, tmp_path):
    base = plan(home).cache_contents.base_name
    (default := home.caches / base).mkdir(parents=True)
    (aside := tmp_path / "kv" / f".ds4ctl-aside-{plan(home, weights=1).cache_contents.base_name}").mkdir(
        parents=True
    )
    stored = [store(folder, folder.name) for folder in (default, aside.parent, aside)]
    with edit_history(home.build_history) as history:
        history.cache_owners[str(aside.parent)] = base
    assert plan(home, env=YARN).flags.cache_dir == default
    record_known_caches(home, plan(home, aside.parent, env=YARN))
    assert json.loads((aside.parent / RECORD_FILE).read_text())["home"] == str(home.state)
    assert start(home) != default
    assert names(start(home, env=YARN)) == {stored[0]}
    assert names(start(home, aside.parent, env=YARN)) == {stored[1]}
    assert names(start(home, aside.parent, weights=1, env=YARN, yes=True)) == {stored[2]}


def test_an_old_cache_loses_only_the_servers_own_checkpoints(home, tmp_path):
    old = start(home)
    kept, _ = store(old, "kept"), store(old, "ordinary")
    Kept(old).keep(kept)
    (foreign := old / f"{'a' * 40}.kv").write_text("somebody's notes, under the name of a checkpoint" * 2)
    (link := old / f"{'b' * 40}.kv").symlink_to(foreign)
    (home.caches / "my-abi-notes").mkdir()
    start(home, weights=1)
    assert [(other.dir, other.used) for other in other_caches(home, config(home, weights=1))] == [
        (str(old), False)
    ]
    remove_cache(old)
    assert names(old) == {kept, foreign.name, link.name}
    assert set(Kept(old).files()) == {kept}


@pytest.mark.parametrize("inside", ["kv", ""])
def test_nothing_is_written_under_a_bare_mount_point(home, tmp_path, monkeypatch, inside):
    (disk := tmp_path / "disk").mkdir()
    table = [SimpleNamespace(mountpoint=str(path)) for path in ("/", disk)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    launch = plan(home, start(home, disk / inside))
    shutil.rmtree(disk / inside)
    assert restore_cache_dir(home, launch)
    disk.rename(tmp_path / "unmounted")
    disk.mkdir()
    table.pop()
    assert not restore_cache_dir(home, launch)
    failure = claim_cache_dir(home, launch)
    assert f"{disk}, which is not mounted" in failure.reason and failure.is_transient
    assert os.listdir(disk) == []


def test_a_change_counts_the_checkpoints_that_it_makes_unusable(home):
    directory = start(home, ctx=100_000)
    for number, ctx in enumerate((100_000, 100_000, 8000, 200_000)):
        store(directory, str(number), ctx=ctx)
    last = plan(home, ctx=100_000)
    lower, other = find_loss(last, plan(home, ctx=9000)), find_loss(last, plan(home, weights=1))
    assert "2 checkpoints" in lower.message and lower.leads_to_deletion
    assert "3 checkpoints" in other.message and not other.leads_to_deletion
    assert find_loss(last, plan(home, ctx=150_000, port=1)) is None


def test_paths_in_the_arguments_mean_what_they_would_in_a_shell(home):
    for path in (home.checkout / "gguf/encoder.gguf", home.builds / "abc/tracked.f32"):
        path.parent.mkdir(parents=True)
        path.touch()
    launch = plan(
        home,
        args=(
            "--trace",
            "~/t.log",
            "--vision",
            "gguf/encoder.gguf",
            "--mtp",
            "--dir-steering-file",
            "tracked.f32",
        ),
    )
    assert launch.args[-6:-3] == [
        os.path.expanduser("~/t.log"),
        "--vision",
        str(home.checkout / "gguf/encoder.gguf"),
    ]
    assert launch.args[-1] == "tracked.f32"
    assert missing_input(launch.args, launch.build.dir) is None
    assert replace(launch, resolved_args=None).differences(launch) == []
    launch = plan(home, args=("--vision", "gguf/typo.gguf"))
    assert str(home.state / "gguf/typo.gguf") in missing_input(launch.args, launch.build.dir)


def test_a_new_daemon_makes_the_checkpoints_of_an_old_server_private(home, tmp_path):
    folders = [start(home, tmp_path / name) for name in ("earlier", "in-use")]
    paths = [*folders, *(write_checkpoint(folder, "a") for folder in folders)]
    (elsewhere := tmp_path / "elsewhere").touch()
    (folders[0] / f"{'b' * 40}.kv").symlink_to(elsewhere)
    for path in (*paths, elsewhere):
        path.chmod(0o755)
    record_known_caches(home, plan(home, folders[1]))
    assert [path.stat().st_mode & 0o777 for path in (*paths, elsewhere)] == [0o700] * 4 + [0o755]


@pytest.fixture
def twins(tmp_path):
    """The models 0 and 1 differ in one small tensor, which lies between the samples of 0.2.0's digest."""
    for weights in (0, 1):
        tensors = ("a", 2**30 + 2**18), ("norm", 4096), ("b", 2**30)
        with open(write_sparse_model(tmp_path / f"{weights}.gguf", "deepseek4", *tensors), "r+b") as file:
            file.seek(-(2**30) - 4096, os.SEEK_END)
            file.write(bytes([weights]) * 4096)


def test_models_that_differ_in_one_tensor_never_share_checkpoints(home, twins, tmp_path):
    assert plan(home).weights == plan(home, weights=1).weights
    first = store(start(home), "first")
    assert not names(start(home, weights=1))
    second = store(start(home, weights=1), "second")
    assert (names(start(home)), names(start(home, weights=1))) == ({first}, {second})

    store(named := start(home, tmp_path / "kv"), "first")
    with pytest.raises(Refused, match="other weights"):
        start(home, named, weights=1)
    store(start(home, named, weights=1, yes=True), "second")
    assert names(start(home, named)) == {first}
    assert names(start(home, named, weights=1)) == {second}

    running = plan(home)
    os.replace(tmp_path / "1.gguf", tmp_path / "0.gguf")
    assert running.differences(plan(home)) == ["server.model"]
    assert names(start(home)) == {second}


@pytest.mark.parametrize("has_record", [False, True], ids=["0.1.0", "0.2.0"])
@pytest.mark.parametrize("is_last", [False, True], ids=["a preset", "the last model"])
def test_an_old_cache_stays_warm_for_its_model_and_not_for_a_twin(home, twins, tmp_path, has_record, is_last):
    name = store(folder := start(home), "a")
    record = json.loads((folder / RECORD_FILE).read_text())
    del record["contents"]["tensors"]
    (folder / RECORD_FILE).write_text(json.dumps(record))
    if not has_record:
        (folder / RECORD_FILE).unlink()
    last = replace(plan(home, weights=0 if is_last else 2), tensors=None)
    record_known_caches(home, last, [tmp_path / ("1.gguf" if is_last else "0.gguf")])
    assert last.differences(plan(home, weights=0 if is_last else 2)) == []
    assert not names(start(home, weights=1))
    assert names(start(home)) == {name}


def test_a_later_shard_counts_but_losing_one_restarts_nothing(home, tmp_path):
    first, second = (tmp_path / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    write_model(first)
    write_model(second)
    (tmp_path / "0.gguf").symlink_to(first)
    store(start(home), "a")
    running = plan(home)
    second.unlink()
    assert running.differences(plan(home)) == []
    write_model(second, seed=1)
    assert not names(start(home))


def test_no_start_moves_files_beside_a_claim_that_timed_out(home, tmp_path, monkeypatch):
    stored = {store(directory := start(home, tmp_path / "kv"), "a"), store(directory, "b")}
    check_takeover(home, new := plan(home, directory, weights=1), confirmed=True)
    is_stuck, answers, move = threading.Event(), threading.Event(), os.replace

    def slow_move(source, target):
        if str(source).endswith(".kv") and not is_stuck.is_set():
            is_stuck.set()
            answers.wait(60)
        move(source, target)

    monkeypatch.setattr(os, "replace", slow_move)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(claim_cache_dir, home, new)
        assert is_stuck.wait(60)
        rollback, elsewhere = (claim_cache_dir(home, plan(home, each)) for each in (directory, None))
        answers.set()
    assert rollback.is_transient and "an earlier start" in rollback.reason
    assert elsewhere is None
    assert names(start(home, directory)) == stored
