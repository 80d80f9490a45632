"""Where models lie: in copies of ds4 that the user had before ds4ctl, and in the folder of downloads."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.home import xdg_folder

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


def models_folder() -> Path:
    """ds4's own download script reads the same variable."""
    if named := os.environ.get("DS4_GGUF_DIR"):
        return Path(os.path.abspath(os.path.expanduser(named)))
    return xdg_folder("XDG_DATA_HOME", ".local/share") / "ds4ctl" / "models"


def nearby_checkouts() -> list[Path]:
    with suppress(OSError):  # The current folder may have been deleted.
        return [Path.cwd(), Path.cwd() / "ds4"]
    return []


def find_installs(*nearby: Path) -> list[Install]:
    """Each GGUF once: pi-ds4's, those of `nearby` checkouts, those of the usual places, then downloads."""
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
    downloads = models_folder()
    found += [Install("the downloads", downloads, model) for model in _real_files(_ggufs(downloads))]
    by_model: dict[Path, Install] = {}
    for install in found:
        by_model.setdefault(install.model, install)
    return list(by_model.values())


def _models(checkout: Path) -> list[Path]:
    """Links are resolved, because the next download would point `ds4flash.gguf` at other weights."""
    return _real_files([checkout / _DEFAULT_MODEL, *_ggufs(checkout / "gguf")])


def _ggufs(folder: Path) -> list[Path]:
    try:
        return sorted(folder.glob("*.gguf"))
    except OSError:
        return []


def _real_files(paths: list[Path]) -> list[Path]:
    return [Path(os.path.realpath(path)) for path in paths if os.path.isfile(path)]


def _is_default(model: Path, checkout: Path) -> bool:
    return str(model) == os.path.realpath(checkout / _DEFAULT_MODEL)
