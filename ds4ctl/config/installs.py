"""Copies of ds4 that the user had before ds4ctl. They are only read."""

import os
from dataclasses import dataclass
from pathlib import Path

PI_DS4_PORT = 8000
"""pi-ds4's watchdog adopts, and later stops, any ds4-server that listens here."""

_CHECKOUT_FILES = ("Makefile", "ds4_server.c")
_USUAL_PARENTS = ("", "src", "code", "Code", "dev", "git", "projects", "Projects", "Developer", "repos")
_DEFAULT_MODEL = "ds4flash.gguf"


@dataclass(frozen=True)
class Install:
    kind: str
    folder: Path
    model: Path
    cache: Path | None = None


def pi_ds4_folder() -> Path | None:
    folder = Path.home() / ".pi" / "ds4"
    return folder if os.path.isdir(folder) else None


def find_installs(*nearby: Path) -> list[Install]:
    """Each model once: pi-ds4's first, then those of `nearby` checkouts, then those of the usual places."""
    found = []
    if pi := pi_ds4_folder():
        # The original pi-ds4 names its cache after the quant, so only `kv` is known to go with the link.
        cache = pi / "kv" if os.path.isdir(pi / "kv") else None
        found += [
            Install("pi-ds4", pi, model, cache if _is_default(model, pi / "support") else None)
            for model in _models(pi / "support")
        ]
    usual = (Path.home() / parent / "ds4" for parent in _USUAL_PARENTS)
    for folder in (*nearby, *usual):
        if all(os.path.isfile(folder / name) for name in _CHECKOUT_FILES):
            found += [Install("a ds4 checkout", folder, model) for model in _models(folder)]
    by_model: dict[Path, Install] = {}
    for install in found:
        by_model.setdefault(install.model, install)
    return list(by_model.values())


def _models(checkout: Path) -> list[Path]:
    """Links are resolved, because the next download would point `ds4flash.gguf` at other weights."""
    try:
        downloaded = sorted((checkout / "gguf").glob("*.gguf"))
    except OSError:
        downloaded = []
    paths = (Path(os.path.realpath(path)) for path in (checkout / _DEFAULT_MODEL, *downloaded))
    return [path for path in paths if os.path.isfile(path) and not _is_companion(path)]


def _is_default(model: Path, checkout: Path) -> bool:
    return str(model) == os.path.realpath(checkout / _DEFAULT_MODEL)


def _is_companion(path: Path) -> bool:
    """Draft models for speculation are downloaded to the same folder, and cannot be served."""
    return "-mtp-" in path.name.lower() or "-dspark-support" in path.name.lower()
