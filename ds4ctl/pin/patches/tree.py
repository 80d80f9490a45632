"""A commit with patches on top, held in memory. Nothing here writes to the checkout."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from ds4ctl.pin.export import export_commit
from ds4ctl.pin.git import Git
from ds4ctl.pin.patches.patch import LINK_MODE, PROGRAM_MODE, Content, FileChange, Patch, read_content


@dataclass(frozen=True)
class Merge:
    changes: Mapping[str, FileChange]
    """What the patch would change in the tree, which is nothing if the tree has it already."""
    conflicts: tuple[str, ...]


class PatchedTree:
    def __init__(self, git: Git, commit: str) -> None:
        self.git, self.commit = git, commit
        self.changed: dict[str, Content | None] = {}
        """The files that the patches have changed so far. None is a removal."""

    def merge(self, patch: Patch) -> Merge:
        """Works out a three-way merge of the patch into the tree, and changes nothing."""
        changes, conflicts = {}, []
        is_moved = any(change.before and not self._has(path) for path, change in patch.files.items())
        renames = self._renames_since(patch.base) if is_moved else {}
        for old_path, change in patch.files.items():
            path = old_path if self._has(old_path) else renames.get(old_path, old_path)
            current = self._read(path)
            if current == change.after:
                continue
            if current == change.before:
                changes[path] = change
            elif not (merged := self._merge_file(current, change)):
                conflicts.append(path)
            elif merged != current:
                changes[path] = FileChange(current, merged)
        return Merge(changes, (*conflicts, *self._blocked(changes)))

    def apply(self, merge: Merge) -> None:
        self.changed |= {path: change.after for path, change in merge.changes.items()}

    def export(self, folder: Path) -> None:
        export_commit(self.git, self.commit, folder)
        for name in self.changed.keys() & self._committed.keys():
            (folder / name).unlink()
            # A file of a patch may take the place of a folder that this empties.
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()
        for name, content in self.changed.items():
            if not content:
                continue
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content.mode == LINK_MODE:
                path.symlink_to(os.fsdecode(content.data))
            else:
                with path.open("xb") as file:
                    file.write(content.data)
                path.chmod(0o755 if content.mode == PROGRAM_MODE else 0o644)

    @cached_property
    def _committed(self) -> dict[str, tuple[str, str]]:
        """Each file's mode and blob."""
        rows = (row.split("\t", 1) for row in self.git.fields("ls-tree", "-r", "-z", self.commit))
        return {path: (facts.split()[0], facts.split()[2]) for facts, path in rows if " blob " in facts}

    def _has(self, path: str) -> bool:
        return self.changed[path] is not None if path in self.changed else path in self._committed

    def _read(self, path: str) -> Content | None:
        if path in self.changed:
            return self.changed[path]
        return read_content(self.git, *self._committed[path]) if path in self._committed else None

    def _renames_since(self, base: str) -> dict[str, str]:
        if not self.git.commit(base):
            return {}
        fields = self.git.fields("diff-tree", "-r", "-z", "-M", "--diff-filter=R", base, self.commit)
        return dict(zip(fields[1::3], fields[2::3], strict=True))

    def _merge_file(self, current: Content | None, change: FileChange) -> Content | None:
        """None for a conflict."""
        before, after = change.before, change.after
        if not (current and before and after) or LINK_MODE in (current.mode, before.mode, after.mode):
            return None
        mode = current.mode if before.mode == after.mode else after.mode
        if before.data == after.data:
            return Content(mode, current.data)
        with tempfile.TemporaryDirectory() as scratch:
            sides = {f"{scratch}/{n}": side for n, side in enumerate((current, before, after))}
            for file, side in sides.items():
                Path(file).write_bytes(side.data)
            finished = self.git.attempt("merge-file", "--stdout", "--quiet", *sides)
        return None if finished.code else Content(mode, finished.output)

    def _blocked(self, changes: Mapping[str, FileChange]) -> list[str]:
        """The new files that would be below a file or a link, or in the place of a folder."""
        added = [PurePosixPath(path) for path, change in changes.items() if not change.before]
        if not added:
            return []
        staying = (path for path in {*self._committed, *self.changed} - changes.keys() if self._has(path))
        written = (path for path, change in changes.items() if change.after)
        files = set(map(PurePosixPath, (*staying, *written)))
        folders = {folder for file in files for folder in file.parents}
        return [str(path) for path in added if path in folders or not files.isdisjoint(path.parents)]
