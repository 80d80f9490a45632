import json
import os
import random
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.job import Job
from ds4ctl.pin import upstream
from ds4ctl.pin.checkout import ensure_clone
from ds4ctl.pin.export import export_commit
from ds4ctl.pin.guard import changed_files, collisions
from ds4ctl.pin.move import repair
from ds4ctl.pin.patches.from_commits import patch_from_commits
from tests.support.platforms import write_tool
from tests.support.repos import commit, git, head, make_repo, pull_request

pytestmark = pytest.mark.slow


@pytest.fixture
def origin(tmp_path):
    return make_repo(tmp_path / "origin")


def clone(repo, path):
    return ensure_clone(path, str(repo), "main", Job(), {**os.environ, "no_proxy": "*"}, need_ref=True)


@pytest.fixture
def checkout(origin, tmp_path):
    clone(origin, tmp_path / "checkout")
    return clone(origin, tmp_path / "checkout")


def test_every_kind_of_name_resolves(origin, checkout):
    second = commit(origin, "second")
    git(origin, "tag", "-a", "v2", "-m", "annotated")
    git(origin, "branch", "beef")
    third = commit(origin, "third")
    pulls = [pull_request(origin, number, f"pull {number}") for number in (159, 160, 161)]
    names = {"main": third, "origin/main": third, "v2": second, "beef": second, second[:8]: second}
    names |= {second.upper(): second, "pr/159": pulls[0], pulls[1]: pulls[1], pulls[2][:9]: pulls[2]}
    assert {name: checkout.upstream.resolve(name) for name in names} == names


@pytest.mark.parametrize("name", ["nope", "pr/7", "f" * 40, "abcdef12", "--all", "", "a b", "a:b", "main~1"])
def test_an_unknown_name_is_bad_input(checkout, name):
    with pytest.raises(BadInput):
        checkout.upstream.resolve(name)


def test_export_ignores_export_attributes(origin, checkout, tmp_path):
    files = {".gitattributes": "a export-ignore\nb export-subst\n", "a": "a", "b": "$Format:%H$"}
    commit(origin, "attributes", files)
    (folder := tmp_path / "export").mkdir()
    export_commit(checkout.git, checkout.upstream.resolve("main"), folder)
    assert {name: (folder / name).read_text() for name in files} == files
    assert sorted(os.listdir(folder)) == git(origin, "ls-files").split()
    assert git(checkout.path, "status", "--porcelain") == ""


def test_clone_leaves_a_foreign_folder_alone(origin):
    (folder := origin / "models").mkdir()
    (folder / "big.gguf").write_text("weights")
    with pytest.raises(Refused, match="not a git checkout"):
        clone(origin, folder)
    assert os.listdir(folder) == ["big.gguf"]


def test_clone_clears_what_a_killed_clone_left(origin, tmp_path):
    (tmp_path / "src/.ds4.ds4ctl-clone/0000/.git").mkdir(parents=True)
    (tmp_path / "src/ds4").mkdir()
    assert clone(origin, tmp_path / "src/ds4").head() == head(origin)
    assert os.listdir(tmp_path / "src") == ["ds4"]


def test_a_silent_remote_fails_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(upstream, "SILENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(Failed, match="no progress"):
        clone(f"git://127.0.0.1:{server.getsockname()[1]}/ds4", tmp_path / "src/ds4")
    assert os.listdir(tmp_path / "src") == []


@pytest.mark.parametrize("credentials", ["", "me:secret@"])
def test_a_remote_that_wants_a_password_fails_without_asking(tmp_path, credentials):
    class Locked(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Locked) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        with pytest.raises(Failed, match=r"prompts disabled|Authentication failed") as failure:
            clone(f"http://{credentials}127.0.0.1:{server.server_port}/ds4", tmp_path / "ds4")
        server.shutdown()
    assert "secret" not in str(failure.value)


def test_collisions_cover_files_and_folders():
    ignored = ["same", "file", "dir/model", "gguf/model"]
    assert collisions(ignored, ["same", "file/inner", "dir", "gguf/README"]) == ignored[:3]


def test_a_model_stays_ignored_when_the_new_commit_forgets_it(origin, checkout):
    (checkout.path / "my [big].gguf").write_text("weights")
    commit(origin, "no ignores", {".gitignore": None})
    checkout.move_to(checkout.upstream.resolve("main"))
    assert git(checkout.path, "status", "--porcelain") == ""
    assert (checkout.path / "my [big].gguf").read_text() == "weights"


@pytest.mark.parametrize("seed", range(8))
def test_a_move_cut_short_is_undone_and_later_edits_stay(origin, checkout, seed):
    commit(origin, "old", {"a": "old a", "b": "old b", "swap": "file", "gone/c": "old c"})
    checkout.move_to(old := checkout.upstream.resolve("main"))
    changes = {"swap": None, "gone/c": None, "a": "new a", "b": "new b", "new/d": "d", "swap/e": "new e"}
    new = commit(origin, "new", changes)
    git(checkout.path, "fetch", "-q")
    (checkout.git.folder / "ds4ctl-move.json").write_text(json.dumps({"from": old, "to": new, "ignored": []}))
    for name, text in list(changes.items())[:seed]:
        path = checkout.path / name
        path.parent.mkdir(exist_ok=True)
        path.unlink() if text is None else path.write_text(text[: random.Random(seed).randint(0, 5)])
    if seed > len(changes):
        git(checkout.path, "read-tree", new)
    (checkout.git.folder / "index.lock").touch()
    if edited := seed % 2:
        (checkout.path / "a").write_text("mine")
    repair(checkout.git)
    assert git(checkout.path, "status", "--porcelain") == ("M a" if edited else "")
    assert (checkout.path / "a").read_text() == ("mine" if edited else "old a")


@pytest.fixture
def grown(origin, checkout):
    """The checkout is on a commit with a file `a`, which the returned commit adds lines to."""
    commit(origin, "old", {"a": "one\ntwo\n"})
    checkout.move_to(checkout.upstream.resolve("main"))
    new = commit(origin, "new", {"a": "one\ntwo\nthree\nfour\n"})
    git(checkout.path, "fetch", "-q")
    return new


def interrupt_move(checkout, target):
    journal = {"from": checkout.head(), "to": target, "ignored": []}
    (checkout.git.folder / "ds4ctl-move.json").write_text(json.dumps(journal))


@pytest.mark.parametrize(
    "marks", [["skip-worktree"], ["assume-unchanged"], ["skip-worktree", "assume-unchanged"]]
)
def test_an_edit_that_git_status_does_not_show_counts_as_dirty(checkout, grown, marks):
    for mark in marks:
        git(checkout.path, "update-index", f"--{mark}", "a")
    assert changed_files(checkout.git) == []
    (checkout.path / "a").write_text("one\n")
    index = git(checkout.path, "ls-files", "-v")
    with pytest.raises(Refused, match="uncommitted changes:\n  a"):
        checkout.move_to(grown)
    assert (checkout.path / "a").read_text() == "one\n"
    assert git(checkout.path, "ls-files", "-v") == index


def test_the_files_that_a_sparse_checkout_leaves_out_are_no_edits(checkout, grown):
    git(checkout.path, "sparse-checkout", "set", "--no-cone", "/Makefile")
    checkout.move_to(grown)
    assert changed_files(checkout.git) == []


def test_a_repair_leaves_a_shortened_file_and_staged_work(checkout, grown):
    interrupt_move(checkout, grown)
    (checkout.path / "a").write_text("staged")
    git(checkout.path, "add", "a")
    (checkout.path / "a").write_text("one\n")
    repair(checkout.git)
    assert (checkout.path / "a").read_text() == "one\n"
    assert git(checkout.path, "show", ":a") == "staged"


def test_git_can_give_back_a_half_written_file_that_a_repair_replaced(checkout, grown):
    interrupt_move(checkout, grown)
    (checkout.path / "a").write_text("one\ntwo\nthr")
    repair(checkout.git)
    checkout.move_to(grown)
    git(checkout.path, "gc", "-q", "--prune=now")
    saved = git(checkout.path, "for-each-ref", "--format=%(refname)", "refs/ds4ctl-saved")
    assert git(checkout.path, "show", saved) == "one\ntwo\nthr"


def test_a_repair_leaves_the_lock_of_a_later_git_command(checkout, grown):
    interrupt_move(checkout, grown)
    os.utime(checkout.git.folder / "ds4ctl-move.json", (0, 0))
    (lock := checkout.git.folder / "index.lock").touch()
    with pytest.raises(Failed, match="Another git command"):
        repair(checkout.git)
    assert lock.exists()


def test_a_shallow_clone_can_be_the_source(origin, tmp_path):
    tip = commit(origin, "second")
    git(tmp_path, "clone", "-q", "--depth", "1", f"file://{origin}", "shallow")
    assert clone(tmp_path / "shallow", tmp_path / "checkout").head() == tip
    tip = commit(tmp_path / "shallow", "third")
    assert clone(tmp_path / "shallow", tmp_path / "checkout").upstream.resolve("main") == tip


@pytest.mark.slow
def test_a_submodule_that_a_move_leaves_behind_is_not_dirty_until_it_is_edited(origin, tmp_path):
    library, local = make_repo(tmp_path / "library"), ("-c", "protocol.file.allow=always")
    git(origin, *local, "submodule", "add", str(library), "lib")
    commit(origin, "with a submodule")
    checkout = clone(origin, tmp_path / "checkout")
    git(checkout.path, *local, "submodule", "update", "--init")
    commit(origin / "lib", "newer")
    git(origin, "add", "lib")
    commits = [commit(origin, "a newer submodule"), commit(origin, "no submodule", {"lib": None})]
    git(checkout.path, "fetch", "-q", "--no-recurse-submodules")
    checkout.move_to(commits[0])
    assert changed_files(checkout.git) == []
    (checkout.path / "lib/version").write_text("mine")
    assert changed_files(checkout.git) == ["lib"]
    (checkout.path / "lib/version").write_text("first")
    checkout.move_to(commits[1])
    assert changed_files(checkout.git) == []


def test_a_clone_works_where_git_defaults_to_sha256(origin, tmp_path, monkeypatch):
    # The variable has the same effect as init.defaultObjectFormat, which older versions of git lack.
    script = f'GIT_DEFAULT_HASH=${{GIT_DEFAULT_HASH:-sha256}} exec {shutil.which("git")} "$@"'
    monkeypatch.setenv("PATH", f"{write_tool(tmp_path, 'git', script)}:{os.environ['PATH']}")
    assert clone(origin, tmp_path / "checkout").head() == head(origin)


def test_a_pull_request_can_be_taken_in_a_shallow_checkout(origin, tmp_path):
    base = head(origin)
    pull_request(origin, 1, "a fix")
    tip = commit(origin, "later", {"other": "file"})
    git(tmp_path, "clone", "-q", "--depth", "1", f"file://{origin}", "shallow")
    patch = patch_from_commits(clone(origin, tmp_path / "shallow"), "pr/1", "main", tip)
    assert (patch.base, patch.subject) == (base, "a fix") and "other" not in patch.files
