"""Finds the build of a source, or makes it."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ds4ctl.api.builds import PatchInfo
from ds4ctl.build.backend import detect_backend
from ds4ctl.build.make import Make, binary_stamp
from ds4ctl.build.store import BINARY, Build, BuildStore, build_id, describe_source
from ds4ctl.ds4.source_features import read_traits
from ds4ctl.errors import Failed


@dataclass(frozen=True)
class Source:
    commit: str
    subject: str
    edits: str | None
    export: Callable[[Path], None]
    """Fills an empty folder with the files."""
    patches: tuple[PatchInfo, ...] = ()


class Builder:
    def __init__(self, store: BuildStore, backend: str, make: Make) -> None:
        self._store = store
        self._setting = backend
        self._make = make
        self._vars = dict(make.variables)

    def find(self, commit: str, edits: str | None = None, patches: tuple[str, ...] = ()) -> Build | None:
        if self._backend:
            return self._store.get(build_id(commit, self._backend, self._vars, edits, patches))
        # At boot the driver may not be up yet. That is no reason to refuse what was built for it.
        wanted = (commit, self._vars, edits, patches)
        alike = (b for b in self._store.all() if (b.commit, b.vars, b.edits, b.patch_entries) == wanted)
        return next((build for build in alike if build.backend != "cpu"), None)

    def build(self, source: Source) -> Build:
        backend = self._needed_backend()
        entries = [patch.entry for patch in source.patches]
        id = build_id(source.commit, backend, self._vars, source.edits, entries)
        what = describe_source(source.commit, source.patches, source.edits)
        with self._store.draft() as tree:
            source.export(tree)
            (tree / BINARY).unlink(missing_ok=True)
            self._make.build(tree, backend, self._store.log(id), what, force=bool(source.edits))
            return self._store.publish(
                Build(
                    id=id,
                    commit=source.commit,
                    subject=source.subject,
                    backend=backend,
                    vars=self._vars,
                    edits=source.edits,
                    dir=tree,
                    built_at=time.time(),
                    traits=read_traits(tree),
                    patches=source.patches,
                )
            )

    def build_in_place(self, tree: Path) -> None:
        # Objects do not record their flags, and the backends share their names.
        self._make.build(tree, self._needed_backend(), self._store.log("dev"), str(tree), force=True)

    def describe_in_place(self, tree: Path, commit: str | None, subject: str) -> Build:
        """A dev tree's binary. How it was made is not known, so the backend is the one set for this node."""
        stamp = hashlib.sha256(repr((str(tree), binary_stamp(tree))).encode()).hexdigest()
        return Build(
            id=f"dev-{stamp[:12]}",
            commit=commit,
            subject=subject,
            backend=self._backend or "unknown",
            vars={},
            edits=None,
            dir=tree,
            built_at=(tree / BINARY).stat().st_mtime,
            traits=read_traits(tree),
        )

    @cached_property
    def _backend(self) -> str | None:
        if self._setting == "auto":
            return detect_backend(self._make.job, self._make.environ)
        return self._setting

    def _needed_backend(self) -> str:
        if not self._backend:
            raise Failed(
                'Found no Metal, CUDA or ROCm GPU, and build.backend = "auto" never picks cpu.',
                "Check the GPU driver, or choose a backend: `ds4ctl config set build.backend cpu` "
                "(or metal, cuda, cuda-spark, rocm).",
            )
        return self._backend
