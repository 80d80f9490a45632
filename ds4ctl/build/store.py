"""Finished builds: one folder each, never changed once it has its name."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from ds4ctl.api.builds import PatchInfo
from ds4ctl.config.settings import Config
from ds4ctl.ds4.source_features import Traits
from ds4ctl.files import flush_to_disk, read_json, write_atomically
from ds4ctl.units import short_commit

BINARY = "ds4-server"
PACKAGED = "packaged-"
_FORMAT = 1
_METADATA = ".ds4ctl-build.json"
_DRAFT = ".ds4ctl-draft-"
_ID = re.compile(r"[0-9a-z][0-9a-z-]*")
# The home may be a folder that has other people's logs under builds/.
_OWN_LOG = re.compile(r"[0-9a-f]{12}-[a-z-]+-[0-9a-f]{10}\.log")
_SPARE_LOGS = 10


def build_id(
    commit: str, backend: str, variables: Mapping[str, str], edits: str | None, patches: Sequence[str] = ()
) -> str:
    # Patches are appended only if there are any, so that a build without them keeps its id across releases.
    identity = json.dumps([commit, backend, sorted(variables.items()), edits, *patches])
    return f"{commit[:12]}-{backend}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def source_key(commit: str, patches: Sequence[str]) -> str:
    """What is marked bad. A commit that failed with patches may be fine without them."""
    return " ".join((commit, *patches))


def describe_source(commit: str, patches: Sized, edits: str | None) -> str:
    if edits:
        return f"{short_commit(commit)} with local edits"
    if patches:
        return f"{short_commit(commit)} with {len(patches)} {'patch' if len(patches) == 1 else 'patches'}"
    return short_commit(commit)


@dataclass(frozen=True)
class Build:
    id: str
    commit: str | None
    subject: str
    backend: str
    vars: Mapping[str, str]
    edits: str | None
    """A digest of a frozen checkout's edits."""
    dir: Path
    """The server's working directory."""
    built_at: float
    traits: Traits
    patches: tuple[PatchInfo, ...] = ()
    program: str = BINARY
    """The file in `dir` that is run."""

    @property
    def patch_entries(self) -> tuple[str, ...]:
        return tuple(patch.entry for patch in self.patches)

    @property
    def source_key(self) -> str:
        return source_key(self.commit or "", self.patch_entries)

    @property
    def binary(self) -> Path:
        return self.dir / self.program

    @property
    def name(self) -> str:
        """What messages call the build."""
        if self.is_packaged:
            return str(self.binary)
        return describe_source(self.commit or self.id, self.patches, self.edits)

    @property
    def is_dev(self) -> bool:
        return self.id.startswith("dev-")

    @property
    def is_packaged(self) -> bool:
        return self.id.startswith(PACKAGED)

    @property
    def is_kept(self) -> bool:
        """Whether the build is one of the home's own, which can be gone back to."""
        return not self.is_dev and not self.is_packaged

    @property
    def is_runnable(self) -> bool:
        return os.path.isfile(self.binary) and os.access(self.binary, os.X_OK)


def as_configured(build: Build, config: Config) -> Build:
    """What `server.binary` makes of a build: another of its programs, or a server from a package."""
    if path := config.server.packaged_binary:
        return packaged_build(path, config.build.backend)
    # A node that leaves its package keeps running it until a build is ready.
    return build if build.is_packaged else replace(build, program=config.server.binary or BINARY)


def packaged_build(binary: Path, backend: str) -> Build:
    """Its id changes when the package is upgraded. With no source to read, its traits are unknown."""
    try:
        status = binary.stat()
        size, changed = status.st_size, status.st_mtime
    except OSError:
        size, changed = 0, 0.0
    stamp = hashlib.sha256(repr((os.path.realpath(binary), size, changed)).encode()).hexdigest()
    return Build(
        id=PACKAGED + stamp[:12],
        commit=None,
        subject=str(binary),
        backend="unknown" if backend == "auto" else backend,
        vars={},
        edits=None,
        dir=binary.parent,
        built_at=changed,
        traits=Traits(),
        program=binary.name,
    )


class BuildStore:
    """Anyone may read. Whoever writes holds the home's build lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def all(self) -> list[Build]:
        """Newest first."""
        builds = (self.get(path.name) for path in self._folder.glob("*"))
        return sorted(filter(None, builds), key=lambda build: build.built_at, reverse=True)

    def get(self, id: str) -> Build | None:
        """None also for a damaged build, which is then built again."""
        if not _ID.fullmatch(id):
            return None
        try:
            data = read_json(self._folder / id / _METADATA)
            if data["format"] != _FORMAT:
                return None
            # The home may have been moved since.
            data |= {"id": id, "dir": self._folder / id}
            build = msgspec.convert(data, Build)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return build if build.is_runnable else None

    def remove(self, id: str) -> None:
        if _ID.fullmatch(id):
            self._discard(self._folder / id)
            self.log(id).unlink(missing_ok=True)

    def log(self, id: str) -> Path:
        return self._folder / f"{id}.log"

    def tidy(self) -> None:
        """Remove what interrupted builds left, and all but the latest logs of failed ones."""
        for draft in self._folder.glob(_DRAFT + "*"):
            shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            logs = [log for log in self._folder.glob("*.log") if _OWN_LOG.fullmatch(log.name)]
            spare = [log for log in logs if not log.with_suffix("").exists()]
            for log in sorted(spare, key=os.path.getmtime)[:-_SPARE_LOGS]:
                log.unlink()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=self._folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Build) -> Build:
        """Give a build that was made in a draft folder its name."""
        build = replace(draft, dir=self._folder / draft.id)
        # After a power cut, a named build must not hold an empty binary or shader.
        for path in (draft.binary, *draft.dir.glob("metal/*.metal")):
            with path.open("rb") as file:
                flush_to_disk(file.fileno())
        (draft.dir / _METADATA).unlink(missing_ok=True)
        metadata = {"format": _FORMAT, **msgspec.to_builtins(build, enc_hook=os.fspath)}
        write_atomically(draft.dir / _METADATA, json.dumps(metadata).encode())
        self._discard(build.dir)
        draft.dir.rename(build.dir)
        return build

    def _discard(self, folder: Path) -> None:
        # Renamed first, so that nobody sees half a build.
        if folder.exists():
            with self.draft() as scrap:
                folder.rename(scrap / "removed")
