"""Patches on real repositories, with no daemon."""

import shutil
from dataclasses import replace

import pytest

from ds4ctl.build.history import edit_history
from ds4ctl.build.store import build_id
from ds4ctl.config.edit import set_setting
from ds4ctl.errors import BadInput, Failed, Refused
from ds4ctl.update.patch_set import PatchChange
from tests.support.patches import PatchedNode, open_pull, patch_file, source
from tests.support.repos import commit, git, head

pytestmark = pytest.mark.slow


@pytest.fixture
def node(tmp_path):
    return PatchedNode(tmp_path)


def code(build, name="ds4.c"):
    return (build.dir / name).read_text()


def test_a_build_without_patches_keeps_the_id_of_the_first_release():
    assert build_id("a" * 40, "cpu", {"X": "1"}, None) == "aaaaaaaaaaaa-cpu-244bf2921b"


def test_every_kind_applies_in_order_to_the_build_alone_and_offline(node):
    origin, pin = node.origin, node.first.commit
    commit(origin, "not wanted", {"ds4.c": source(l30="upstream")})
    open_pull(origin, 1, {"ds4.c": source(l30="upstream", l1="one")}, {"new/a.c": "a\n", "version": None})
    single = open_pull(origin, 2, {"skipped": "x"}, {"ds4.c": source(l5="two")}, start=pin)
    last = open_pull(origin, 3, {"b.c": "b\n"}, {"ds4.c": source(l10="three")}, start=pin)
    on_top = "--- a/new/a.c\n+++ b/new/a.c\n@@ -1 +1 @@\n-a\n+edited\n"
    build = node.add("pr/1", single[:8], f"{pin}..{last}", patch_file(on_top))

    assert code(build) == source(l1="one", l5="two", l10="three")
    assert (code(build, "new/a.c"), code(build, "b.c")) == ("edited\n", "b\n")
    assert not (build.dir / "skipped").exists() and not (build.dir / "version").exists()
    assert build.id != node.first.id and node.config.source.pin == pin
    assert (head(node.home.checkout), git(node.home.checkout, "status", "--porcelain")) == (pin, "")

    shutil.rmtree(node.home.checkout)
    git(origin, "clone", "-q", "--no-local", "--single-branch", ".", str(node.home.checkout))
    shutil.rmtree(origin)
    shutil.rmtree(node.home.builds)
    assert [state for _, state in node.states()] == ["applied"] * 4
    again = node.do("build").build
    assert (again.id, code(again)) == (build.id, code(build))


def test_check_tells_each_fate_and_a_conflict_changes_nothing(node):
    origin, lines = node.origin, {"applies": 1, "clashes": 5, "squashed": 10, "reworked": 15, "reverted": 20}
    for name, line in lines.items():
        open_pull(
            origin, line, {"ds4.c": source(**{f"l{line}": "draft"})}, {"ds4.c": source(**{f"l{line}": name})}
        )
    open_pull(origin, 25, {"ds4.c": source(l25="merged")})
    node.add(*(f"pr/{line}" for line in (*lines.values(), 25)))
    git(origin, "merge", "-q", "--no-ff", "-m", "merge", "refs/pull/25/head")
    taken = {"l5": "other", "l10": "squashed", "l15": "reworked", "l20": "reverted", "l25": "merged"}
    commit(origin, "squash several", {"ds4.c": source(**taken)})
    taken |= {"l15": "reworked again", "l20": "line 20", "l25": "merged and reworked"}
    commit(origin, "rework and revert", {"ds4.c": source(**taken)})
    moved = open_pull(origin, 1, {"ds4.c": source(l1="moved")}, start=node.first.commit)

    assert [(p.state, p.files, p.moved_to) for p in node.check().patches] == [
        ("applied", (), moved),
        ("conflict", ("ds4.c",), None),
        ("merged", (), None),
        ("merged", (), None),
        ("applied", (), None),
        ("merged", (), None),
    ]
    before = node.home.config.read_text()
    with pytest.raises(
        Failed, match=r"(?s)pr/5 conflicts with .* in ds4\.c.*`ds4ctl patch rm pr/5`"
    ) as error:
        node.do("update")
    assert (error.value.exit_code, node.home.config.read_text()) == (1, before)

    node.do("patch", patches=PatchChange(remove=node.config.source.patches[1:2]))
    updated = node.do("update")
    assert code(updated.build) == source(**taken | {"l1": "applies", "l20": "reverted"})
    assert "pr/1 has moved" in updated.notes[0] and ("pr/10", "merged") in node.states()
    assert code(node.add("pr/1")).startswith("moved\n") and node.states()[0] == ("pr/1", "applied")


@pytest.mark.parametrize("manner", ["--no-ff", "--squash"])
def test_a_patch_that_upstream_took_and_then_replaced_is_not_applied_again(node, manner):
    open_pull(node.origin, 1, {"ds4.c": source(l5="line 5\nthe first fix")})
    node.add("pr/1")
    git(node.origin, "merge", "-q", "--no-commit", manner, "refs/pull/1/head")
    commit(node.origin, "take it", {})
    commit(node.origin, "do it elsewhere", {"ds4.c": source(l20="a better fix")})
    assert node.check().patches[0].state == "merged"


def test_a_patch_follows_a_rename_and_may_not_write_through_a_link(node, tmp_path):
    origin = node.origin
    open_pull(origin, 1, {"ds4.c": source(l1="fix")})
    open_pull(origin, 2, {"docs/new": "x"})
    node.add("pr/1", "pr/2")
    (origin / "docs").symlink_to(tmp_path)
    git(origin, "add", "docs")
    commit(origin, "move", {"ds4.c": None, "src/engine.c": source(l9="new")})
    assert [(p.state, p.files) for p in node.check().patches] == [
        ("applied", ()),
        ("conflict", ("docs/new",)),
    ]
    node.do("patch", patches=PatchChange(remove=node.config.source.patches[1:]))
    assert code(node.do("update").build, "src/engine.c") == source(l1="fix", l9="new")


@pytest.mark.parametrize("manner", ["--no-ff", "--ff-only"])
def test_a_pull_request_that_upstream_has_merged_can_be_put_on_an_older_pin(node, manner):
    origin = node.origin
    (origin / "unwanted").write_text("x")
    git(origin, "add", "unwanted")
    git(origin, "commit", "-qm", "another's", "--author", "Other <other@example.invalid>")
    open_pull(origin, 1, {"a.c": "a"}, {"ds4.c": source(l1="fix")})
    git(origin, "merge", "-q", manner, "-m", "merge", "refs/pull/1/head")
    commit(origin, "later")
    build = node.add("pr/1")
    assert (code(build), code(build, "a.c")) == (source(l1="fix"), "a")
    assert not (build.dir / "unwanted").exists()


def test_update_names_the_commits_that_it_drops_unless_they_are_carried_or_squashed(node):
    origin = node.origin
    open_pull(origin, 1, {"ds4.c": source(l1="draft")}, {"ds4.c": source(l1="fix")})
    commit(origin, "second")
    node.do("pin", "pr/1")
    assert node.config.source.pinned_by.startswith("pr/1@")
    dropped = node.check().dropped
    assert [each.subject for each in dropped.commits] == ["pull 1 step 2", "pull 1 step 1"]
    (note,) = node.do("update").notes
    assert "drops 2 commits" in note and f"`ds4ctl patch add {dropped.range}`" in note
    assert code(node.add(dropped.range)) == source(l1="fix")

    node.do("pin", "pr/1")
    assert node.check().dropped is None
    node.do("patch", patches=PatchChange(remove=node.config.source.patches))
    commit(origin, "squashed", {"ds4.c": source(l1="fix")})
    assert node.check().dropped is None


def test_a_commit_is_bad_only_with_the_patches_that_it_failed_with(node):
    open_pull(node.origin, 1, {"a.c": "a"})
    patched = node.add("pr/1")
    commit(node.origin, "second")
    with node.open() as provisioner:
        failed = provisioner.for_update().build
    with edit_history(node.home.build_history) as history:
        history.mark_bad(failed, patched, "x")
    assert node.check().commits[0].bad == "x"
    with pytest.raises(Refused, match="marked bad"):
        node.do("update")
    assert node.do("patch", patches=PatchChange(remove=patched.patch_entries)).build == node.first
    assert node.do("update").build.subject == "second"
    shutil.rmtree(node.origin)
    assert node.add(*patched.patch_entries).id == failed.id


def test_lost_content_is_named_and_adding_it_again_mends_it(node):
    open_pull(node.origin, 1, {"a.c": "a"})
    node.add("pr/1")
    (archive,) = (node.home.state / "patches").iterdir()
    archive.write_bytes(archive.read_bytes()[:40])
    with pytest.raises(Failed, match="`ds4ctl patch add pr/1`"):
        node.check()
    node.add("pr/1")
    assert node.check().patches[0].state == "applied"


def test_the_config_holds_the_most_patches_and_refuses_others(node):
    entries = [f"v1.2.3..fix-{n}.patch@{n:012x}" for n in range(100)]
    set_setting(node.home.config, "source.patches", entries)
    assert node.config.source.patches == tuple(entries)
    with pytest.raises(BadInput, match="more than 100"):
        PatchChange(add=(f"x@{'f' * 12}",)).applied_to(entries)
    with pytest.raises(BadInput, match="ds4ctl patch add"):
        set_setting(node.home.config, "source.patches", ["pr/489"])


def test_too_many_files_are_refused_before_any_is_stored(node):
    files = [
        replace(patch_file("--- /dev/null\n+++ b/x\n@@ -0,0 +1 @@\n+x\n"), path=f"/{n}") for n in range(101)
    ]
    with pytest.raises(BadInput, match="more than 100 patches"):
        node.add(*files)
    assert not (node.home.state / "patches").exists()


def test_edits_that_a_patch_carries_are_not_said_to_be_missing_from_the_build(node):
    checkout = node.home.checkout
    (checkout / "ds4.c").write_text(source(l5="mine"))
    node.add(patch_file(git(checkout, "diff", "HEAD") + "\n"))
    assert node.do("build").warning is None
    (checkout / "ds4.c").write_text(source(l5="mine", l20="more"))
    assert "not in the build:\n  ds4.c" in node.do("build").warning
