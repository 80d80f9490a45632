"""What `server.binary` makes of a build: another of its programs, or a server that a package installed."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from ds4ctl.build.store import BINARY, PACKAGED, Build
from ds4ctl.config.settings import Config
from ds4ctl.ds4.source_features import Traits


def as_configured(build: Build, config: Config) -> Build:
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
