"""A patch is each of its files before and after. That allows a three-way merge with no repository."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ds4ctl.errors import BadInput
from ds4ctl.pin.git import Git
from ds4ctl.text import one_line
from ds4ctl.units import MIB

MOST_FILES = 1000
MOST_CONTENT_BYTES = 64 * MIB
LINK_MODE = "120000"
PROGRAM_MODE = "100755"
_FILE_MODES = ("100644", PROGRAM_MODE, LINK_MODE)
_ID_DIGITS = 12


@dataclass(frozen=True)
class Content:
    mode: str
    """As git writes it."""
    data: bytes


@dataclass(frozen=True)
class FileChange:
    """A side is None if the file does not exist there."""

    before: Content | None
    after: Content | None


@dataclass(frozen=True)
class Patch:
    entry: str
    """NAME@ID, as in `source.patches`. The id is the head commit, or a digest of the content."""
    subject: str
    base: str
    """The commit that the patch was made against."""
    head: str | None
    """The patch's last commit. None for a patch file."""
    path: str | None
    """Where a patch file was read from."""
    files: Mapping[str, FileChange]

    @property
    def name(self) -> str:
        return name_of(self.entry)


def make_entry(name: str, id: str) -> str:
    # A name is printed in commands, where a leading dash would make it an option.
    return f"{one_line(name).strip().lstrip('-')[:200] or 'patch'}@{id[:_ID_DIGITS]}"


def name_of(entry: str) -> str:
    return entry.rpartition("@")[0]


def id_of(entry: str) -> str:
    return entry.rpartition("@")[2]


def changed_lines(changes: Iterable[FileChange]) -> dict[bytes, int]:
    """How many times each line is added, or removed if negative, wherever in the files that is."""
    net: Counter[bytes] = Counter()
    for change in changes:
        net.update(lines_of(change.after))
        net.subtract(lines_of(change.before))
    return {line: count for line, count in net.items() if count}


def lines_of(content: Content | None) -> list[bytes]:
    return content.data.removesuffix(b"\n").split(b"\n") if content else []


def read_content(git: Git, mode: str, blob: str) -> Content | None:
    """None for a file that is absent, and for a submodule, which no build includes."""
    return Content(mode, git.output("cat-file", "blob", blob)) if mode in _FILE_MODES else None


def read_changes(git: Git, before: str, after: str, name: str) -> dict[str, FileChange]:
    """How two trees or commits differ. Raises `BadInput` for what a patch called `name` may not do."""
    fields = git.fields("diff-tree", "-r", "-z", "--no-renames", before, after)
    if len(fields) > 2 * MOST_FILES:
        raise BadInput(f"{name} changes more than {MOST_FILES:,} files, the limit for a patch.", "Split it.")
    files, size = {}, 0
    for summary, path in zip(fields[::2], fields[1::2], strict=True):
        check_path(path, name)
        old_mode, new_mode, old_blob, new_blob, _ = summary.removeprefix(":").split()
        old, new = read_content(git, old_mode, old_blob), read_content(git, new_mode, new_blob)
        size += sum(len(side.data) for side in (old, new) if side)
        if size > MOST_CONTENT_BYTES:
            limit = f"{MOST_CONTENT_BYTES // MIB} MiB"
            raise BadInput(
                f"The files that {name} changes are over {limit}, the limit for a patch.", "Split it."
            )
        if new and new.mode == LINK_MODE:
            _check_link(path, new.data.decode(errors="replace"), name)
        if old != new:
            files[path] = FileChange(old, new)
    if not files:
        raise BadInput(f"{name} changes no file.", "Name a pull request, a commit, a range or a patch file.")
    return files


def check_path(path: str, name: str) -> None:
    parts = re.split(r"[/\\]", path.lower())
    if path.startswith("/") or ".." in parts or ".git" in parts:
        raise BadInput(
            f"{name} touches {one_line(path)[:200]}, which is outside the source tree.",
            "A patch may change only ds4's own files. Make it with `git diff` at the top of the tree.",
        )


def _check_link(path: str, target: str, name: str) -> None:
    # A `..` after another link's name could lead anywhere, so only leading ones are resolved here.
    rest = re.sub(r"^(\.\.?/)+", "", target + "/")
    resolved = posixpath.normpath(posixpath.join(posixpath.dirname(path), target))
    if resolved.split("/")[0] in ("", "..") or ".." in rest.split("/"):
        raise BadInput(
            f"{name} makes {one_line(path)} a link to {one_line(target)[:200]}, outside the source tree.",
            "A patch may change only ds4's own files. Take the link out of it.",
        )
