"""Checkpoints and traces hold prompts in clear, and settings can hold passwords, so all files are private."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = 0o077
_earlier_umasks: list[int] = []


def write_privately() -> None:
    """From now on, for this process and all that it starts: the daemon, the proxy, git and the server."""
    _earlier_umasks.append(os.umask(_OTHERS))


def write_as_before() -> None:
    """For a program that takes this process's place, and works on the user's own files."""
    if _earlier_umasks:
        os.umask(_earlier_umasks.pop())


def make_private(path: Path) -> None:
    """Links and devices are left alone. So is another user's file, or one on a disk that has no modes."""
    with suppress(OSError):
        mode = path.lstat().st_mode
        if mode & _OTHERS and (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            path.chmod(stat.S_IMODE(mode) & ~_OTHERS)
