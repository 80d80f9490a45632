"""The patches that were added, one archive each. None is deleted, since it may be the only copy."""

import hashlib
import io
import json
import shlex
import zipfile
import zlib
from pathlib import Path

import msgspec

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically
from ds4ctl.home import Home
from ds4ctl.pin.patches.patch import Content, FileChange, Patch, check_path, name_of
from ds4ctl.pin.upstream import pull_number

_FORMAT = 1
_INDEX = "patch.json"


class _Index(msgspec.Struct):
    format: int
    entry: str
    subject: str
    base: str
    head: str | None
    path: str | None
    modes: dict[str, tuple[str | None, str | None]]
    """Each file's mode before and after. Its contents are the members `N.before` and `N.after`."""


class PatchStore:
    def __init__(self, home: Home) -> None:
        self._folder = home.state / "patches"

    def save(self, patch: Patch) -> None:
        """An entry keeps the content that it first had, since builds are known by their entries."""
        if self.get(patch.entry):
            return
        modes = {}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for number, (path, change) in enumerate(patch.files.items()):
                before, after = change.before, change.after
                modes[path] = (before.mode if before else None, after.mode if after else None)
                for side, content in (("before", before), ("after", after)):
                    if content:
                        archive.writestr(f"{number}.{side}", content.data)
            index = _Index(_FORMAT, patch.entry, patch.subject, patch.base, patch.head, patch.path, modes)
            archive.writestr(_INDEX, json.dumps(msgspec.to_builtins(index)))
        self._folder.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._file(patch.entry), buffer.getvalue())

    def get(self, entry: str) -> Patch | None:
        """None also for a damaged archive, which adding the patch again replaces."""
        try:
            with zipfile.ZipFile(self._file(entry)) as archive:
                index = msgspec.convert(json.loads(archive.read(_INDEX)), _Index)
                if (index.format, index.entry) != (_FORMAT, entry):
                    return None
                files = {}
                for number, (path, (before, after)) in enumerate(index.modes.items()):
                    check_path(path, entry)
                    files[path] = FileChange(
                        Content(before, archive.read(f"{number}.before")) if before else None,
                        Content(after, archive.read(f"{number}.after")) if after else None,
                    )
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
            return None
        return Patch(entry, index.subject, index.base, index.head, index.path, files)

    def load(self, entries: tuple[str, ...]) -> list[Patch]:
        patches = {entry: self.get(entry) for entry in entries}
        if missing := [name_of(entry) for entry, patch in patches.items() if not patch]:
            names = shlex.join(missing)
            # Only the lost archive knew where a patch file was.
            sources = names if all(map(pull_number, missing)) else "FILE_OR_COMMIT"
            raise Failed(
                f"source.patches lists {', '.join(missing)}, whose content is not in {self._folder}.",
                f"Take the content again with `ds4ctl patch add {sources}`, "
                f"or go without it: `ds4ctl patch rm {names}`.",
            )
        return [patch for patch in patches.values() if patch]

    def _file(self, entry: str) -> Path:
        return self._folder / f"{hashlib.sha256(entry.encode()).hexdigest()[:16]}.zip"
