"""Patches, other programs and the guard rails' remedies, through the commands and a running daemon."""

import json
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from ds4ctl.build.history import edit_history
from ds4ctl.demo.repository import add_commit
from tests.support.command import DS4CTL, follow
from tests.support.patches import open_pull
from tests.support.repos import commit, git, head, make_repo
from tests.support.soak import variants


def update_on_a_terminal(node, answer):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0) as keyboard, open(theirs, "rb") as terminal:
        keyboard.write(answer)
        command = [*DS4CTL, "update"]
        return subprocess.run(command, env=node.env, stdin=terminal, stderr=terminal, timeout=120).returncode


def test_patches_go_through_verification_fall_back_and_rollback(node):
    open_pull(node.repo, 1, {"README.md": "patched\n"})
    open_pull(node.repo, 2, {"simulation.json": json.dumps({"era": "upstream", "fault": "error-on-request"})})
    node.up()
    node.run("patch", "add", "pr/1", "--now")
    carried = node.home.config.read_text()
    assert "back on" in node.run("patch", "add", "pr/2", "--now", expect=1).stderr
    assert node.home.config.read_text() == carried

    pid = node.server()["pid"]
    assert re.search(r"from main .*\n +\+ pr/1 \(applied\)", node.run("status").stdout)
    assert "| Patches | `pr/1@" in node.run("doctor", "--markdown").stdout
    commit(node.repo, "Rewrite the README", {"README.md": "upstream\n"})
    refusal = node.run("update", expect=1).stderr
    assert "pr/1 conflicts" in refusal and node.server()["pid"] == pid

    follow(node.env, refusal, "patch rm")
    assert node.status()["pin"]["patches"] == []
    node.call("change", command="rollback", now=True)
    assert [(each["name"], each["state"]) for each in node.json("patch", "ls")] == [("pr/1", "applied")]
    assert Path(psutil.Process(node.server()["pid"]).cwd(), "README.md").read_text() == "patched\n"


@pytest.mark.soak
def test_a_commit_of_the_pin_is_dropped_only_after_a_word(node):
    node.up()
    commit(node.home.checkout, "My fix", {"mine": "x"})
    node.call("change", command="pin", ref="HEAD", now=True)
    mine, tip = node.pin, add_commit(node.repo, "Newer")
    assert (update_on_a_terminal(node, b"n\n"), node.pin) == (4, mine)
    warning = node.run("update", "--now").stderr
    assert "My fix" in warning and node.pin == tip
    assert "with 1 patch" in follow(node.env, warning, "patch add").stdout


@pytest.mark.soak
def test_edits_run_by_the_printed_remedy_and_are_never_shown_as_the_pin(node):
    node.up()
    (node.home.checkout / "README.md").write_text("edited")
    add_commit(node.repo, "Newer")
    refusal = node.run("update", expect=4).stderr
    for command in ("build", "restart"):
        ignored = subprocess.run(
            [*DS4CTL, command], env=node.env | {"DS4_SUPPORT_PIN": ""}, capture_output=True, text=True
        )
        assert ignored.returncode == 4 and "`DS4_SUPPORT_PIN= ds4ctl restart --daemon`" in ignored.stderr
    assert "with local edits" in follow(node.env, refusal, "restart --daemon").stdout

    follow(node.env, refusal, "stash")
    follow(node.env, node.run("update", expect=4).stderr, "restart --daemon")
    assert node.status()["pin"]["edits"] is None
    warning = node.call("change", command="rollback", now=True)["warning"]
    assert "local edits" in warning and "[build]" not in warning
    assert node.status()["pin"]["edits"]
    assert node.run("builds").stdout.count("local edits") == 1


@pytest.mark.parametrize("obstacle", variants("merge", "commits", "folder", "link", "bad", "package"))
def test_a_refusal_goes_away_when_its_remedy_is_run(node, obstacle):
    checkout, origin = node.home.checkout, make_repo(node.folder / "small")
    node.set("source.repo", str(origin))
    node.env |= {"GIT_AUTHOR_NAME": "test", "GIT_COMMITTER_NAME": "test", "EMAIL": "test@example.invalid"}
    if obstacle in ("merge", "commits"):
        git(node.folder, "clone", "-q", str(origin), str(checkout))
    commit(origin, "second")
    if obstacle == "merge":
        git(checkout, "pull", "-q", "--no-rebase", "--no-ff", "--no-commit")
    elif obstacle == "commits":
        git(checkout, "checkout", "-q", "--detach")
        commit(checkout, "mine")
    elif obstacle == "folder":
        (checkout / "notes").mkdir(parents=True)
    elif obstacle == "link":
        checkout.symlink_to(origin)
    elif obstacle == "bad":
        node.run("build")
        with edit_history(node.home.build_history) as history:
            history.bad[commit(origin, "third")] = "it crashed"
        assert "third (marked bad)" in node.run("update", "--check").stdout
    else:
        node.set("server.binary", "/opt/ds4/ds4-server")
    words = {
        "merge": "--abort",
        "commits": "branch",
        "folder": "config set",
        "link": "rm ",
        "bad": "pin",
        "package": "unset",
    }
    follow(node.env, node.run("update", expect=4).stderr, words[obstacle])
    if obstacle != "bad":
        node.run("update")
    assert node.pin == head(origin)


@pytest.mark.soak
def test_a_packaged_server_needs_no_source_and_a_worker_is_another_program(node):
    subprocess.run(["make", "-s", "cpu"], cwd=node.repo, check=True, capture_output=True)
    package = shutil.move(node.repo / "ds4-server", node.folder / "packaged-server")
    node.set("server.binary", str(package))
    pid = node.up()["pid"]
    node.ask(tokens=3000)
    status = node.status()
    assert (status["pin"]["mode"], status["totals"]["requests"]) == ("packaged", 1)
    assert not node.home.checkout.exists() and not node.home.builds.exists()
    assert "no program" in node.run("config", "set", "server.binary", "/no/such/server", expect=2).stderr
    assert node.server()["pid"] == pid

    makefile = (
        (node.repo / "Makefile").read_text().replace("BACKEND=cpu\n", "BACKEND=cpu\n\tcp ds4-server ds4\n")
    )
    commit(node.repo, "Build ds4 too", {"Makefile": makefile})
    node.set("server.binary", "ds4")
    node.set("server.args", ["--role", "worker", "--coordinator", "127.0.0.1", "1"])
    node.call("reload")
    command = psutil.Process(node.until_state("serving", other_than=pid)["pid"]).cmdline()
    assert "ds4" in map(os.path.basename, command) and not {"--port", "--kv-disk-dir"} & set(command)


@pytest.mark.soak
def test_patches_that_do_not_run_or_are_dropped_unrun_are_pointed_out(node):
    open_pull(node.repo, 1, {"README.md": "patched\n"})
    node.up()
    node.call("stop")
    node.run("patch", "add", "pr/1")
    follow(node.env, node.run("rollback").stderr, "patch add")
    listing = node.run("patch", "ls")
    assert "pr/1" in listing.stdout and not listing.stderr
    node.run("config", "set", "server.binary", str(node.folder / "packaged"))
    assert "not applied" in node.run("patch", "ls").stderr
