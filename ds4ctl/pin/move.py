"""Moves HEAD under a journal, so that a move cut short is never mistaken for the user's work."""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically
from ds4ctl.job import Cancelled
from ds4ctl.pin.export import export_commit
from ds4ctl.pin.git import Git
from ds4ctl.pin.guard import changed_files, ignored_files, in_batches
from ds4ctl.text import one_line
from ds4ctl.units import short_commit

_JOURNAL = "ds4ctl-move.json"
_SCRATCH = "ds4ctl-repair"
_GIT_LOCKS = ("index.lock", "HEAD.lock")
_SAVED = "refs/ds4ctl-saved"
# A move takes its locks within moments of the journal. A later lock is another git command's.
_LOCKING_SECONDS = 300


def move(git: Git, head: str | None, target: str) -> None:
    """The caller has checked the guard rails."""
    # Checked first, so that a lock found beside the journal later is known to be ours.
    for lock in (git.folder / name for name in _GIT_LOCKS):
        if lock.exists():
            raise _in_use(git, lock)
    # git leaves a submodule's folder behind when a commit drops it, and then calls it untracked.
    entries = git.fields("ls-files", "-z", "--stage")
    submodules = [entry.partition("\t")[2] + "/" for entry in entries if entry.startswith("160000")]
    ignored = ignored_files(git) + submodules
    journal = {"from": head, "to": target, "ignored": ignored}
    write_atomically(git.folder / _JOURNAL, json.dumps(journal).encode())
    try:
        git.text("checkout", "--quiet", "--detach", "--no-overwrite-ignore", target, "--")
    except Cancelled:
        raise
    except Failed:
        repair(git)
        raise
    _keep_ignoring(git, ignored)
    (git.folder / _JOURNAL).unlink()


def repair(git: Git) -> None:
    """Undo a move that was cut short. Files that the user has changed since are left alone."""
    try:
        journal = json.loads((git.folder / _JOURNAL).read_bytes())
    except FileNotFoundError:
        return
    git.job.report("Repairing the checkout after an interrupted move")
    head = git.commit("HEAD")
    if head in (journal["from"], journal["to"]):
        _remove_own_locks(git)
    # git writes the files, then the index, and HEAD last.
    if head == journal["to"]:
        _keep_ignoring(git, journal["ignored"])
    elif head and head == journal["from"]:
        _put_back(git, head, journal["to"])
    (git.folder / _JOURNAL).unlink()


def _remove_own_locks(git: Git) -> None:
    began = (git.folder / _JOURNAL).stat().st_mtime
    for lock in (git.folder / name for name in _GIT_LOCKS):
        with suppress(FileNotFoundError):
            if lock.stat().st_mtime > began + _LOCKING_SECONDS:
                raise _in_use(git, lock)
            lock.unlink()


def _in_use(git: Git, lock: Path) -> Failed:
    return Failed(f"Another git command is using {git.tree}.", f"If none is running, remove {lock}.")


def _put_back(git: Git, head: str, target: str) -> None:
    scratch = git.folder / _SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)
    versions = scratch / "from", scratch / "to"
    for commit, folder in zip((head, target), versions, strict=True):
        folder.mkdir(parents=True)
        export_commit(git, commit, folder)
    differing = git.fields("diff-tree", "-r", "-z", "--name-only", "--no-renames", head, target)
    ours = [name for name in differing if _is_ours(git.tree, name, versions)]
    for name in ours:
        if (found := _content(git.tree, name)) is not None:
            if found and found not in (_content(version, name) for version in versions):
                _save(git, name)
            (git.tree / name).unlink()
        with suppress(OSError):
            os.removedirs((git.tree / name).parent)
    restore = [name for name in ours if _content(versions[0], name) is not None]
    # Only entries that the move wrote are reset, since the user may have staged something since.
    unlike_target = set(git.fields("diff-index", "--cached", "-z", "--name-only", "--no-renames", target))
    for some in in_batches([name for name in differing if name not in unlike_target]):
        git.text("reset", "--quiet", head, "--", *some)
    for some in in_batches(restore):
        # Without --force, so that whatever the user has put in the way stays.
        git.attempt("checkout-index", "--index", "--", *some)
    shutil.rmtree(scratch)


def _is_ours(tree: Path, name: str, versions: tuple[Path, Path]) -> bool:
    """Whether the file is missing, is one of the two versions, or is the new one half written."""
    found, old, new = (_content(folder, name) for folder in (tree, *versions))
    if found is None or found in (old, new):
        return True
    if new is None or (tree / name).is_symlink():
        return False
    # The beginning of the old version is what somebody who cut its last lines would leave.
    return not found or (new.startswith(found) and not (old or b"").startswith(found))


def _save(git: Git, name: str) -> None:
    """Nothing proves that a half-written file is git's work, so git keeps it."""
    blob = git.text("hash-object", "-w", "--no-filters", "--", name)
    git.text("update-ref", f"{_SAVED}/{blob}", blob)
    git.job.report(f"{one_line(name)} was half written. `git show {short_commit(blob)}` prints what it held.")


def _content(tree: Path, name: str) -> bytes | None:
    path = tree / name
    if any((tree / parent).is_symlink() for parent in Path(name).parents[:-1]):
        return None
    if path.is_symlink():
        return os.fsencode(os.readlink(path))
    return path.read_bytes() if path.is_file() else None


def _keep_ignoring(git: Git, ignored: list[str]) -> None:
    """A model must not turn into an untracked file because the new commit's .gitignore omits it."""
    if not ignored or not (exposed := set(ignored) & set(changed_files(git, untracked="all"))):
        return
    exclude = git.tree / git.text("rev-parse", "--git-path", "info/exclude")
    exclude.parent.mkdir(exist_ok=True)
    patterns = ["/" + re.sub(r"[\\*?\[ ]", r"\\\g<0>", name).replace("\n", "?") for name in sorted(exposed)]
    with exclude.open("ab") as file:
        file.write(os.fsencode("\n".join(["", "# Ignored before ds4ctl moved HEAD", *patterns, ""])))
