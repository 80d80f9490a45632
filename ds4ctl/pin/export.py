"""Copies a commit, or a checkout with its edits, into a folder to build in."""

import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.pin.git import Git
from ds4ctl.pin.guard import changed_files


def export_commit(git: Git, commit: str, folder: Path) -> None:
    # Not `git archive`, which drops export-ignore files and rewrites export-subst ones.
    whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", f"--work-tree={folder}")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        index = Path(scratch) / "index"
        git.text(*whole, "read-tree", commit, index=index)
        git.text(*whole, "checkout-index", "--all", "--force", index=index)


def edits_digest(git: Git, untracked: str = "all") -> str | None:
    """Stands for how the files differ from HEAD, or None if they do not."""
    names = sorted(set(changed_files(git, untracked)))
    digest = hashlib.sha256()
    for name in names:
        git.job.check()
        digest.update(os.fsencode(name) + b"\0" + _fingerprint(git.tree / name) + b"\0")
    return digest.hexdigest()[:16] if names else None


def export_edited(git: Git, edits: str, folder: Path) -> None:
    """Tracked and untracked files as they are now, never ignored ones."""
    for name in set(git.fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")):
        git.job.check()
        source = git.tree / name
        # A tracked folder may have been replaced by a link, which is copied as a link.
        behind_link = any((git.tree / parent).is_symlink() for parent in Path(name).parents[:-1])
        if not behind_link and (source.is_symlink() or source.is_file()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, folder / name, follow_symlinks=False)
    if edits_digest(git) != edits:
        raise Failed(f"{git.tree} changed while it was being copied.", "Try again.")


def _fingerprint(path: Path) -> bytes:
    if path.is_symlink():
        return b"link " + os.fsencode(os.readlink(path))
    if not path.is_file():
        return b"none"
    with path.open("rb") as file:
        kind = b"program " if path.stat().st_mode & stat.S_IXUSR else b"file "
        return kind + hashlib.file_digest(file, "sha256").hexdigest().encode()
