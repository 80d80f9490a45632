import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4ctl.build.store import BuildStore
from ds4ctl.config.edit import set_setting
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.home import Home
from ds4ctl.job import Cancelled, Job
from ds4ctl.update.provision import Provisioner
from tests.support.repos import commit, git, head, make_repo, pull_request
from tests.support.waiting import until


class Node:
    def __init__(self, folder, origin):
        self.home = Home(folder)
        self.home.create()
        self.home.config.write_text(
            f'[source]\nrepo = "{origin}"\n[build]\nbackend = "cpu"\n[server]\nmodel = "/m.gguf"\n'
        )
        self.tree = self.home.checkout
        self.said = []

    def set(self, key, value):
        set_setting(self.home.config, key, value)

    @property
    def pin(self):
        return load_config(self.home.config).source.pin

    def open(self, job=None, **environ):
        return Provisioner(self.home, load_config(self.home.config), environ, job or Job(self.said.append))

    def do(self, action, *arguments, **environ):
        with self.open(**environ) as provisioner:
            prepared = getattr(provisioner, f"for_{action}")(*arguments)
            provisioner.commit_pin(prepared)
        return prepared

    def start(self, last_good=None, **environ):
        return self.do("start", last_good, **environ)


@pytest.fixture
def origin(tmp_path):
    return make_repo(tmp_path / "origin")


@pytest.fixture
def node(tmp_path, origin):
    return Node(tmp_path / "a home", origin)


@pytest.fixture
def first(node):
    return node.start().build


def version(prepared):
    return (prepared.build.dir / "version").read_text()


def test_first_start_clones_builds_and_pins_the_tip(node, origin, first):
    assert node.pin == head(node.tree) == first.commit == head(origin)
    assert first.subject == "first"
    assert git(node.tree, "status", "--porcelain", "--ignored") == ""


def test_a_built_pin_starts_offline(node, origin, first):
    shutil.rmtree(origin)
    again = node.start()
    assert (again.build, again.built, again.warning) == (first, False, None)
    shutil.rmtree(node.tree)
    assert node.start().build == first


def test_nothing_moves_before_settle_and_settle_checks_again(node, origin, first):
    commit(origin, "second")
    with node.open() as provisioner:
        prepared = provisioner.for_update()
        assert version(prepared) == "second"
        (node.tree / "notes").write_text("mine")
        with pytest.raises(Refused, match="notes"):
            provisioner.commit_pin(prepared)
    assert node.pin == head(node.tree) == first.commit


def test_check_lists_new_commits_and_update_takes_them(node, origin, first):
    commit(origin, "second")
    tip = commit(origin, "third \x1b[2J")
    with node.open() as provisioner:
        check = provisioner.check_update()
    assert (check.pin, check.tip, node.pin) == (first.commit, tip, first.commit)
    assert [entry.subject for entry in check.commits] == ["third \ufffd[2J", "second"]
    node.do("update")
    assert node.pin == head(node.tree) == tip


def test_pull_requests_and_force_pushes_are_not_local_work(node, origin, first):
    pull = pull_request(origin, 159, "pull")
    assert node.do("pin", "pr/159").commit == node.pin == pull
    git(origin, "update-ref", "refs/pull/159/head", first.commit)
    git(origin, "commit", "-q", "--amend", "-m", "rewritten")
    node.do("pin", "pr/159")
    assert node.do("update").commit == head(origin)
    git(node.tree, "reflog", "expire", "--expire=now", "--all")
    git(node.tree, "gc", "-q", "--prune=now")
    assert node.do("pin", pull).built is False


def edit(tree):
    (tree / "version").write_text("mine")
    return "version"


def add_file(tree):
    git(tree, "config", "status.showUntrackedFiles", "no")
    (tree / "notes.txt").write_text("mine")
    return "notes.txt"


def commit_locally(tree):
    commit(tree, "my experiment")
    return "my experiment"


def begin_merge(tree):
    side = git(tree, "commit-tree", "HEAD^{tree}", "-p", "HEAD", "-m", "side")
    git(tree, "merge", "--no-ff", "--no-commit", side)
    return "merge"


def add_model(tree):
    (tree / "tiny.gguf").write_text("weights")
    return "tiny.gguf"


@pytest.mark.parametrize("work", [edit, add_file, commit_locally, begin_merge, add_model])
def test_local_work_is_never_lost(node, origin, first, work):
    second = commit(origin, "second", {"version": "second", "tiny.gguf": "tracked now"})
    named = work(node.tree)

    def state():
        return head(node.tree), {path: path.read_text() for path in node.tree.iterdir() if path.is_file()}

    before = state()
    for action in (("update",), ("pin", second)):
        with pytest.raises(Refused, match=named) as refusal:
            node.do(*action)
        assert "DS4_SUPPORT_PIN=" in refusal.value.hint
    assert node.pin == first.commit

    node.set("source.pin", second)
    held = node.start(first)
    assert (held.build, held.commit) == (first, second)
    assert named in held.warning
    assert version(node.start()) == "second"
    assert state() == before


def test_edits_at_the_pin_are_left_out_with_a_warning(node, first):
    edit(node.tree)
    prepared = node.start(first)
    assert prepared.build == first
    assert "version" in prepared.warning


def test_a_start_brings_a_strayed_head_back(node, origin, first):
    second = commit(origin, "second")
    node.do("update")
    git(node.tree, "checkout", "-q", first.commit)
    add_model(node.tree)
    assert node.start().warning is None
    assert head(node.tree) == second
    assert (node.tree / "tiny.gguf").read_text() == "weights"


def test_a_pin_edited_by_hand_becomes_a_full_commit(node, origin, first):
    second = commit(origin, "second")
    git(origin, "tag", "v2")
    for name, full in (("v2", second), (first.commit[:7], first.commit)):
        node.set("source.pin", name)
        node.start()
        assert node.pin == head(node.tree) == full


def test_a_failed_build_changes_nothing(node, origin, first):
    broken = commit(origin, "broken", {"Makefile": "cpu:\n\t@echo 'ds4.c: error'; false\n"})
    with pytest.raises(Failed, match=r"ds4\.c: error"):
        node.do("update")
    assert node.pin == first.commit
    node.set("source.pin", broken)
    held = node.start(first)
    assert held.build == first
    assert "ds4.c: error" in held.warning
    assert head(node.tree) == first.commit


def test_a_cancelled_build_changes_nothing(node, origin, first, tmp_path):
    slow = commit(origin, "slow", {"Makefile": f"cpu:\n\ttouch {tmp_path}/begun; sleep 600\n"})
    node.set("source.pin", slow)
    job = Job()
    with node.open(job) as provisioner, ThreadPoolExecutor() as pool:
        running = pool.submit(provisioner.for_start, first)
        until((tmp_path / "begun").exists)
        job.cancel()
        with pytest.raises(Cancelled):
            running.result()
    assert [path for path in node.home.builds.iterdir() if path.is_dir()] == [first.dir]


def test_a_kill_in_the_middle_of_a_move_is_repaired(node, origin, first, tmp_path):
    commit(origin, "second", {"a": "new", "version": "second", "z": "last"})
    with node.open() as provisioner:
        provisioner.for_update()
    # git stops in this filter, with the other files already written.
    (node.tree / ".git/info/attributes").write_text("z filter=stall\n")
    git(node.tree, "config", "filter.stall.smudge", f"echo $PPID > {tmp_path}/git; sleep 600")
    script = (
        "import sys; from pathlib import Path; from ds4ctl.update.provision import *;"
        "from ds4ctl.config.load import load_config; home = Home(Path(sys.argv[1]));"
        "p = Provisioner(home, load_config(home.config), {}, Job()).__enter__(); p.commit_pin(p.for_update())"
    )
    with subprocess.Popen([sys.executable, "-c", script, node.home.state]) as updater:
        os.kill(
            int(until(lambda: (tmp_path / "git").exists() and (tmp_path / "git").read_text())), signal.SIGSTOP
        )
        updater.kill()
    (node.tree / ".git/info/attributes").unlink()
    assert git(node.tree, "--no-optional-locks", "status", "--porcelain") != ""
    assert node.start(first).warning is None
    assert node.pin == head(node.tree) == first.commit
    assert version(node.do("update")) == "second"


def test_a_waiting_command_says_so_and_sees_the_new_pin(node, origin, first):
    second = commit(origin, "second")
    with ThreadPoolExecutor() as pool:
        with node.open() as provisioner:
            waiting = pool.submit(node.start)
            until(lambda: any("Waiting" in line for line in node.said))
            provisioner.commit_pin(provisioner.for_update())
        assert waiting.result().commit == head(node.tree) == second


def test_two_homes_can_share_a_checkout(origin, tmp_path):
    nodes = [Node(tmp_path / name, origin) for name in "ab"]
    for node in nodes:
        node.set("source.checkout", str(tmp_path / "shared"))
    with ThreadPoolExecutor() as pool:
        assert [prepared.commit for prepared in pool.map(Node.start, nodes)] == [head(origin)] * 2


def test_own_checkout_is_pinned_where_it_is_and_keeps_its_remotes(node, origin, tmp_path):
    git(tmp_path, "clone", "-q", origin, "mine")
    mine, left_at = tmp_path / "mine", head(origin)
    commit(origin, "second")
    node.set("source.checkout", str(mine))
    node.start()
    assert (node.pin, git(mine, "branch", "--show-current")) == (left_at, "main")

    node.set("source.repo", str(make_repo(tmp_path / "fork", {"version": "fork"})))
    assert version(node.do("update")) == "fork"
    assert git(mine, "remote", "get-url", "origin") == str(origin)
    assert git(mine, "rev-parse", "main", "origin/main").split() == [left_at] * 2


def test_override_moves_the_checkout_but_not_the_config(node, origin, first):
    second = commit(origin, "second")
    assert node.start(DS4_SUPPORT_PIN="main").mode == "override"
    assert (head(node.tree), node.pin) == (second, first.commit)
    shutil.rmtree(origin)
    assert node.start(DS4_SUPPORT_PIN="main").commit == second


@pytest.mark.parametrize("variable", ["DS4_SUPPORT_PIN", "DS4_SUPPORT_BRANCH"])
def test_the_environment_blocks_a_new_pin(node, variable):
    for action in (("update",), ("pin", "main")):
        with pytest.raises(Refused, match=variable):
            node.do(*action, **{variable: "main"})


def test_frozen_runs_what_the_checkout_holds(node, first):
    assert node.start(DS4_SUPPORT_PIN="").build == first
    edit(node.tree), add_file(node.tree), add_model(node.tree)
    frozen = node.start(DS4_SUPPORT_PIN="")
    assert (frozen.mode, version(frozen)) == ("frozen", "mine")
    assert (frozen.build.dir / "notes.txt").exists()
    assert not (frozen.build.dir / "tiny.gguf").exists()
    assert not node.start(DS4_SUPPORT_PIN="").built
    (node.tree / "notes.txt").write_text("more")
    assert node.start(DS4_SUPPORT_PIN="").built
    assert len(BuildStore(node.home.builds).all()) == 3


def test_a_branch_from_the_environment_is_cloned_and_not_pinned(node, origin):
    git(origin, "branch", "old")
    commit(origin, "second")
    with pytest.raises(BadInput, match="typo"):
        node.start(DS4_SUPPORT_BRANCH="typo")
    assert version(node.start(DS4_SUPPORT_BRANCH="old")) == "first"
    assert node.pin is None


def test_a_dev_tree_runs_its_own_binary(node, origin):
    node.tree.symlink_to(origin)
    edit(origin)
    started = node.start()
    assert (started.mode, started.built, started.build.dir) == ("dev", True, origin)
    assert node.start().build == started.build
    assert node.do("build").build.id != started.build.id
    for action in (("update",), ("pin", "main")):
        with pytest.raises(Refused, match="dev tree"):
            node.do(*action)
    assert git(origin, "for-each-ref", "refs/ds4ctl") == ""
    assert node.pin is None
    shutil.rmtree(origin / ".git")
    assert node.start().commit is None


def test_a_dangling_link_is_an_error(node, first, tmp_path):
    shutil.rmtree(node.tree)
    node.tree.symlink_to(tmp_path / "gone")
    with pytest.raises(Failed, match="dangling"):
        node.start(first)
