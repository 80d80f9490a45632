"""Weights and payload formats never share checkpoints."""

import shutil
from pathlib import Path

import pytest

from ds4ctl.control import client, messages
from ds4ctl.demo.repository import add_commit, write_model
from ds4ctl.files import exclusive_lock
from tests.support.soak import variants


def cache_dir(node):
    return Path(node.status()["cache"]["dir"])


def checkpoints(directory):
    return {path.name for path in directory.glob("*.kv")}


def test_each_format_has_its_own_directory_and_a_rollback_finds_the_old_one_warm(node):
    node.up()
    node.ask(3000)
    first = cache_dir(node)
    add_commit(node.repo, "Older format", era="decay")
    node.run("update")
    assert cache_dir(node) != first
    assert node.ask(3000).cached_tokens == 0
    node.run("rollback")
    assert cache_dir(node) == first
    assert node.ask(3000).cached_tokens > 0
    assert node.json("cache", "prune", "--old-dirs", "--yes")["files"] == []


def test_weights_are_known_by_content_and_old_directories_can_be_pruned(node):
    node.up()
    node.ask(3000)
    first = cache_dir(node)
    node.set("server.model", str(shutil.copy(node.model, node.folder / "renamed.gguf")))
    node.call("restart")
    assert cache_dir(node) == first
    write_model(node.folder / "renamed.gguf", seed=1)
    node.call("restart")
    assert cache_dir(node) != first
    node.ask(3000)
    assert [other["dir"] for other in node.json("cache", "stats")["other_dirs"]] == [str(first)]
    node.run("cache", "prune", "--old-dirs", "--dry-run")
    assert checkpoints(first)
    node.run("cache", "prune", "--old-dirs", "--yes")
    assert not first.exists()
    assert checkpoints(cache_dir(node))


@pytest.fixture
def named(node):
    directory = node.folder / "my-kv"
    node.set("cache.dir", str(directory))
    node.up()
    node.ask(3000)
    return directory


@pytest.mark.soak
def test_a_named_directory_changes_format_only_with_consent(node, named):
    pid, before = node.server()["pid"], checkpoints(named)
    add_commit(node.repo, "Older format", era="decay")
    assert "--yes" in node.run("update", expect=4).stderr
    assert (node.server()["pid"], node.pin) == (pid, node.first_commit)
    node.run("update", "--yes")
    assert not checkpoints(named)
    node.run("rollback", expect=4)
    node.run("rollback", "--yes")
    assert checkpoints(named) >= before


@pytest.mark.soak
def test_a_failed_update_gets_its_checkpoints_back_without_asking(node, named):
    add_commit(node.repo, "Older format, broken", era="decay", fault="error-on-request")
    node.run("update", "--yes", expect=1)
    assert node.ask(3000).cached_tokens > 0


@pytest.mark.parametrize("running", variants(True, False))
def test_a_named_directory_changes_weights_only_with_consent(node, named, running):
    if not running:
        node.run("down")
    write_model(node.model, seed=1)
    command = "restart" if running else "up"
    assert "other weights" in node.run(command, expect=4).stderr
    node.run(command, "--yes")
    assert node.ask(3000).cached_tokens == 0


@pytest.mark.soak
def test_consent_counts_when_it_joins_the_start_that_a_new_daemon_makes(node, named):
    node.run("down")
    write_model(node.model, seed=1)
    with exclusive_lock(node.home.build_lock):
        node.start_daemon()
        start = client.connect(node.home, messages.Start(yes=True))
        node.call("reload")  # Configs are loaded in turn, so the start has joined the build by now.
    with start:
        node.until_state("serving")
