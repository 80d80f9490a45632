"""Which files `model pull` downloaded, and which ones a node needs.

A download carries a mark in an extended attribute, so the mark moves with the file and goes when it goes.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ds4ctl.config.installs import models_folder
from ds4ctl.config.settings import Config
from ds4ctl.ds4.model_file import shards_of
from ds4ctl.host.system import attempt, command_output

_ATTRIBUTE = "user.ds4ctl.download"
_PARTIAL = "partial"


def mark_as_download(path: Path, *, is_whole: bool) -> None:
    """On a disk with no extended attributes the file stays unmarked, so `model rm` leaves it alone."""
    mark = _stamp(path) if is_whole else _PARTIAL
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            command_output("/usr/bin/xattr", "-w", _ATTRIBUTE, mark, str(path))
        else:
            os.setxattr(path, _ATTRIBUTE, mark.encode())


def is_download(path: Path) -> bool:
    """False also for a link, and for a download that something has written over since."""
    if path.is_symlink():
        return False
    mark = attempt(lambda: _read_mark(path))
    return mark == _stamp(path) or (mark == _PARTIAL and path.suffix == ".partial")


def _read_mark(path: Path) -> str:
    if sys.platform == "darwin":
        return command_output("/usr/bin/xattr", "-p", _ATTRIBUTE, str(path)).strip()
    return os.getxattr(path, _ATTRIBUTE).decode()


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


def named_in(config: Config) -> Iterator[tuple[str, str]]:
    """Each setting, with each of its words that may be the path of a model, an encoder or a draft file."""
    for preset in (None, *config.presets):
        server = config.with_preset(preset).server
        section = f"presets.{preset}" if preset else "server"
        yield f"{section}.model", str(server.model)
        yield from ((f"{section}.args", word) for word in server.args)
        yield from ((f"{section}.env", value) for value in server.env.values())


def model_files(config: Config | None) -> list[Path]:
    """The downloads, partial ones too, and the models that the config names elsewhere."""
    files = [*models_folder().glob("*.gguf"), *models_folder().glob("*.partial")]
    for setting, word in named_in(config) if config else ():
        if setting.endswith(".model") or (word.endswith(".gguf") and os.path.isabs(word)):
            with suppress(OSError):
                files += shards_of(Path(os.path.realpath(word)))
    return files
