"""Deletes a cache file for the governor or for `cache prune`, unless the file has just changed."""

import os
from pathlib import Path

import psutil

from ds4ctl.ds4 import kv
from ds4ctl.host.system import attempt


def is_debris(name: str, problem: str | None) -> bool:
    """Whether a file that the server ignores is one that a server wrote and has abandoned."""
    if temporary := kv.TEMPORARY_NAME.fullmatch(name):
        return problem == "temporary" and attempt(lambda: psutil.pid_exists(int(temporary[1]))) is False
    return bool(kv.CHECKPOINT_NAME.fullmatch(name)) and problem in ("truncated", "bad-header", "other-format")


def delete_unchanged(directory: Path, file: kv.CacheFile) -> bool:
    """False if the file is gone, or has changed since it was chosen. A hit, for example, changes it."""
    try:
        if kv.inspect(str(directory), file.name, os.lstat(directory / file.name)) != file:
            return False
        if file.problem in ("link", "directory", "special"):
            return False
        os.unlink(directory / file.name)
    except FileNotFoundError:
        return False
    return True
