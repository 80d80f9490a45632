"""What a guard rail says to run is run as printed, and must clear the way and lose nothing."""

import os
import re
import subprocess

import pytest

from ds4ctl.demo.repository import write_model
from ds4ctl.errors import Refused
from ds4ctl.job import Job
from ds4ctl.pin.checkout import ensure_clone
from tests.support.checkpoints import write_checkpoint
from tests.support.command import ds4ctl, follow
from tests.support.patches import PatchedNode, open_pull, source
from tests.support.repos import commit, git, head, make_repo

IDENTITY = {"GIT_AUTHOR_NAME": "test", "GIT_COMMITTER_NAME": "test", "EMAIL": "test@example.invalid"}
OBSTACLES = {
    "skip-worktree": "echo mine >version; git update-index --skip-worktree version",
    "assume-unchanged": "echo mine >version; git update-index --assume-unchanged version",
    "intent-to-add": "echo mine >'a *'; git add -N 'a *'",
    "stash-conflict": "echo mine >version; git stash; git switch -c work; echo x >version; "
    "git commit -am x; git stash pop",
    "am": "git switch -c work; echo mine >version; git commit -am x; git format-patch -1 --stdout | git am",
    "repository": "git init -q tools/own; echo mine >tools/own/notes",
    "submodule": "git switch -c work; git -c protocol.file.allow=always submodule add ../origin sub; "
    "git commit -m x; echo mine >sub/version",
    "ignored": "mkdir gguf; echo mine >'gguf/a b'",
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_the_checkout_moves_after_the_printed_commands(tmp_path, obstacle):
    origin, env = make_repo(tmp_path / "origin"), os.environ | IDENTITY
    checkout = ensure_clone(tmp_path / "a checkout", str(origin), "main", Job(), os.environ, need_ref=True)
    subprocess.run(OBSTACLES[obstacle], shell=True, cwd=checkout.path, env=env, capture_output=True)
    target = commit(origin, "second", {"version": "second", "gguf/a b": "theirs"})
    git(checkout.path, "fetch", "-q", "origin")
    with pytest.raises(Refused) as refusal:
        checkout.move_to(target)
    for command in re.findall("`((?:git|mkdir) [^`]+)`", refusal.value.hint):
        follow(env, refusal.value.hint, command)
    checkout.move_to(target)
    assert head(checkout.path) == target

    moved = [file.read_bytes() for file in tmp_path.glob("a checkout-*/**/*") if file.is_file()]
    repositories = [checkout.path, *checkout.path.glob("sub")]
    in_git = [git(each, "log", "--all", "-m", "--patch") for each in repositories]
    assert b"mine\n" in moved or any("+mine" in log or "\n mine" in log for log in in_git)


@pytest.mark.soak
def test_a_rebased_pull_request_is_taken_by_the_printed_command_in_the_home_that_was_named(tmp_path):
    node = PatchedNode(tmp_path)
    home = ("--home", node.home.state)
    open_pull(node.origin, 1, {"ds4.c": source(l5="fix")})
    node.add("pr/1")
    tip = commit(node.origin, "Change its line", {"ds4.c": source(l5="upstream")})
    open_pull(node.origin, 1, {"ds4.c": source(l5="rebased fix")})
    assert f"`ds4ctl --home '{node.home.state}' patch add pr/1`" in ds4ctl("update", "--check", *home).stdout
    follow(os.environ, ds4ctl(*home, "patch", "add", "pr/1", expect=1).stderr, "patch rm")
    assert (node.config.source.pin, node.states()) == (tip, [("pr/1", "applied")])
    assert not os.path.exists(os.environ["DS4CTL_HOME"])


def test_a_patch_file_whose_name_begins_with_a_dash_can_be_removed(tmp_path, monkeypatch):
    node = PatchedNode(tmp_path)
    monkeypatch.setenv("DS4CTL_HOME", str(node.home.state))
    (file := tmp_path / "-my fix").write_text("--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+mine\n")
    ds4ctl("patch", "add", file)
    commit(node.origin, "Add the same file", {"new": "theirs\n"})
    follow(os.environ, ds4ctl("update", expect=1).stderr, "patch rm")
    assert node.states() == []


def test_a_kept_checkpoint_of_a_named_directory_is_released(tmp_path):
    (folder := tmp_path / "my cache").mkdir()
    file = write_checkpoint(folder, "text")
    ds4ctl("cache", "keep", file.name, "--dir", folder)
    prune = ("cache", "prune", file.name, "--dir", folder, "--yes")
    follow(os.environ, ds4ctl(*prune, expect=4).stderr, "--release")
    ds4ctl(*prune)
    assert not file.exists()


@pytest.mark.soak
def test_a_cache_of_other_weights_is_set_aside_and_then_pruned_by_the_printed_commands(node):
    cache = node.folder / "my cache"
    node.set("cache.dir", str(cache))
    node.up()
    node.ask(tokens=3000)
    node.call("restart")
    kept = next(cache.glob("*.kv")).name
    node.run("cache", "keep", kept)
    write_model(other := node.folder / "other.gguf", seed=1)
    node.set("server.model", str(other))
    follow(node.env, node.run("restart", expect=4).stderr, "restart --yes")
    (aside,) = cache.glob(".ds4ctl-aside-*")
    assert (aside / kept).exists() and not (cache / kept).exists()

    prune = ("cache", "prune", "--old-dirs", "--yes")
    follow(node.env, node.run(*prune).stderr, "--release")
    node.run(*prune)
    assert not aside.exists()
