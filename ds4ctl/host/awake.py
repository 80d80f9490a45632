"""Keeping a Mac from idle sleep. Without `caffeinate`, which is part of macOS, this does nothing."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

log = logging.getLogger(__name__)


class Awake(StrEnum):
    """The value is caffeinate's flag."""

    ALWAYS = "-i"
    ON_MAINS = "-s"


def find_caffeinate() -> str | None:
    return shutil.which("caffeinate", path=f"{os.environ.get('PATH', '')}:/usr/bin")


@contextmanager
def staying_awake(when: Awake) -> Iterator[None]:
    """caffeinate watches this process, so that not even a kill leaves the Mac awake for good."""
    child = _start_caffeinate(when)
    try:
        yield
    finally:
        if child:
            child.kill()
            child.wait()


def _start_caffeinate(when: Awake) -> subprocess.Popen[bytes] | None:
    if not (program := find_caffeinate()):
        return None
    quiet = subprocess.DEVNULL
    try:
        command = [program, when, "-w", str(os.getpid())]
        # Its own session spares it a Ctrl-C, after which the server still has to save.
        return subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
    except OSError as error:
        log.warning("cannot run %s, so the machine may sleep: %s", program, error.strerror)
        return None
