"""The guard rails: what of the user's would be lost if HEAD moved."""

import itertools
import os
import shlex
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ds4ctl.errors import Refused
from ds4ctl.pin.git import Git
from ds4ctl.text import one_line
from ds4ctl.units import short_commit

_LISTED = 20
_PATHS_PER_CALL = 200
# In `git status --porcelain=v2`, by the kind of entry: changed, unmerged and untracked.
_FIELDS_BEFORE_NAME = {"1": 8, "u": 10, "?": 1}
# ds4ctl never moves a submodule, so one that is merely on another commit holds no work that is at risk.
_SUBMODULE_LEFT_BEHIND = "1 .M SC.. "
_UNDER_WAY = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply/applying": "am",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "BISECT_LOG": "bisect",
}
STAY_PUT = (
    "To run the checkout as it is, run `DS4_SUPPORT_PIN= ds4ctl restart --daemon`, "
    "or `DS4_SUPPORT_PIN= ds4ctl up` if no daemon is running. "
    "For a service, run `DS4_SUPPORT_PIN= ds4ctl service install`."
)


def changed_files(git: Git, untracked: str = "normal") -> list[str]:
    """What differs from HEAD, even where the index tells git not to look."""
    return [name for _, name in _changes(git, untracked)]


def _changes(git: Git, untracked: str) -> list[tuple[str, str]]:
    """Each change as git's entry for it, and its name."""
    options = ("--porcelain=v2", "-z", "--no-renames", f"--untracked-files={untracked}")
    with _index_that_hides_nothing(git) as index:
        entries = git.text("status", *options, index=index).split("\0")
    return [
        (entry, entry.split(" ", _FIELDS_BEFORE_NAME[entry[0]])[-1])
        for entry in entries
        if entry[:1] in _FIELDS_BEFORE_NAME and not entry.startswith(_SUBMODULE_LEFT_BEHIND)
    ]


def _hidden_files(git: Git) -> dict[str, list[str]]:
    """The files that git is told not to look at, by the option of `update-index` that undoes it."""
    marked = [(entry[0], entry[2:]) for entry in git.fields("ls-files", "-v", "-z")]
    return {
        "--no-assume-unchanged": [name for tag, name in marked if tag in "hs"],
        # A sparse checkout marks the files that it leaves out, and those are no edits.
        "--no-skip-worktree": [
            name for tag, name in marked if tag in "Ss" and os.path.lexists(git.tree / name)
        ],
    }


@contextmanager
def _index_that_hides_nothing(git: Git) -> Iterator[Path | None]:
    """A copy of the index without skip-worktree and assume-unchanged marks, or None if it has none."""
    hidden = _hidden_files(git)
    if not any(hidden.values()):
        yield None
        return
    with tempfile.TemporaryDirectory() as scratch:
        # The copy keeps the index's time, by which git knows which entries to distrust.
        index = Path(shutil.copy2(git.folder / "index", scratch))
        for option, names in hidden.items():
            for some in in_batches(names):
                git.text("-c", "core.splitIndex=false", "update-index", option, "--", *some, index=index)
        yield index


def in_batches(names: list[str]) -> Iterator[list[str]]:
    """Few enough at a time for one command line."""
    return (names[start : start + _PATHS_PER_CALL] for start in range(0, len(names), _PATHS_PER_CALL))


def ignored_files(git: Git) -> list[str]:
    return git.fields("ls-files", "-z", "--others", "--ignored", "--exclude-standard")


def collisions(ignored: Iterable[str], tracked: Iterable[str]) -> list[str]:
    """The ignored files that checking out `tracked` would replace, as a file or as a folder."""
    files = {PurePosixPath(name) for name in tracked}
    taken = files | {folder for file in files for folder in file.parents}
    return [
        name
        for name in ignored
        if PurePosixPath(name) in taken or not files.isdisjoint(PurePosixPath(name).parents)
    ]


def listing(items: Sequence[str]) -> str:
    lines = [f"  {one_line(item)}" for item in items[:_LISTED]]
    if len(items) > _LISTED:
        lines.append(f"  and {len(items) - _LISTED} more")
    return "\n".join(lines)


def check_move(git: Git, head: str | None, target: str) -> None:
    """Raise `Refused` unless going from `head` to `target` loses nothing."""
    found, remedies = [], []
    run_git = f"git -C {shlex.quote(str(git.tree))}"
    if doing := next((name for file, name in _UNDER_WAY.items() if (git.folder / file).exists()), None):
        what = "series of patches" if doing == "am" else doing
        found.append(f"A {what} is under way.")
        ending = "reset" if doing == "bisect" else "--abort"
        remedies.append(f"finish the {what} or end it with `{run_git} {doing} {ending}`")
    if changed := changed_files(git):
        found.append(f"It is dirty, with uncommitted changes:\n{listing(changed)}")
        stash = " && ".join(f"{run_git} {step}" for step in _steps_to_stash(git, is_midway=bool(doing)))
        remedies.append(f"commit the changes to a branch or put them by with `{stash}`")
        # git lists a repository inside the checkout as a folder, and cannot stash it.
        if nested := [name.removesuffix("/") for name in changed_files(git, "all") if name.endswith("/")]:
            remedies.append(f"move the repositories in it with `{_move_out(git, nested, 'repos')}`")
    if head and (orphans := _orphans(git, head, target)):
        found.append(f"It has local commits that no branch holds:\n{listing(orphans)}")
        remedies.append(
            f"keep the commits with `{run_git} branch kept-{short_commit(head)} {short_commit(head)}`"
        )
    if (ignored := ignored_files(git)) and (
        in_the_way := collisions(ignored, git.fields("ls-tree", "-r", "-z", "--name-only", target))
    ):
        found.append(f"That commit would overwrite ignored files:\n{listing(in_the_way)}")
        remedies.append(f"move the ignored files with `{_move_out(git, in_the_way, 'ignored')}`")
    if found:
        raise Refused(
            "\n".join(
                [f"The checkout {one_line(str(git.tree))} cannot move to {short_commit(target)}.", *found]
            ),
            f"In the checkout, {', and '.join(remedies)}.\n{STAY_PUT}",
        )


def _steps_to_stash(git: Git, is_midway: bool) -> list[str]:
    """`git stash` passes over hidden edits and submodules, and fails on a conflict or after `git add -N`."""
    changes, steps = _changes(git, "normal"), []
    changed = {name for _, name in changes}
    for option, hidden in _hidden_files(git).items():
        if names := [name for name in hidden if name in changed]:
            steps.append(f"update-index {option} -- {shlex.join(names[:_PATHS_PER_CALL])}")
    # Ending a merge or the like clears its own conflicts.
    unstashable = ("1 .A ",) if is_midway else ("1 .A ", "u ")
    if names := [name for entry, name in changes if entry.startswith(unstashable)]:
        steps.append(f"--literal-pathspecs add -- {shlex.join(names[:_PATHS_PER_CALL])}")
    if any(entry.startswith("1 .M S") for entry, _ in changes):
        steps.append("submodule foreach --recursive git stash --include-untracked")
    return [*steps, "stash --include-untracked"]


def _move_out(git: Git, names: list[str], label: str) -> str:
    """A command that moves them to a new folder beside the checkout. The next refusal names any others."""
    folders = (Path(f"{git.tree}-{label}-{number}") for number in itertools.count(1))
    folder = next(folder for folder in folders if not os.path.lexists(folder))
    names = names[:_LISTED]
    commands = [["mkdir", "-p", *sorted({str((folder / name).parent) for name in names})]]
    commands += [["mv", "-n", str(git.tree / name), str(folder / name)] for name in names]
    return " && ".join(map(shlex.join, commands))


def _orphans(git: Git, head: str, target: str) -> list[str]:
    holders = (target, "--branches", "--tags", "--remotes", "--glob=refs/ds4ctl/*")
    return git.fields("log", "-z", "--format=%h %s", head, "--not", *holders, "--")
