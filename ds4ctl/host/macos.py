"""What a Mac needs most: advice on its privacy settings, marks for backups, and staying awake."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically

# The first line is fixed by https://bford.info/cachedir/.
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# ds4ctl can make everything in this folder again.\n"
_TMUTIL_SECONDS = 60


def privacy_hint(error: OSError) -> str | None:
    """File permissions give EACCES, so EPERM from opening a file is the privacy settings' doing."""
    if sys.platform == "darwin" and error.errno == errno.EPERM:
        return disk_access_hint()
    return None


def disk_access_hint() -> str:
    return (
        f"In System Settings, under Privacy & Security, give Full Disk Access to "
        f"{os.path.realpath(sys.executable)}, and run `ds4ctl restart --daemon`. Or keep the model and the "
        "cache out of Desktop, Documents, Downloads and external disks."
    )


def local_network_hint(error_text: str) -> str:
    """A clause to end an error with, or nothing. It takes text, since ssh and httpx2 give no errno."""
    if sys.platform == "darwin" and os.strerror(errno.EHOSTUNREACH) in error_text:
        return " (macOS's Local Network privacy blocks a user's service: install it with --system)"
    return ""


def tag_as_cache(folder: Path) -> None:
    """restic, Borg and GNU tar pass over such a folder when given --exclude-caches."""
    if not (tag := folder / "CACHEDIR.TAG").exists():
        write_atomically(tag, _TAG)


def find_tmutil() -> str | None:
    return shutil.which("tmutil", path=f"{os.environ.get('PATH', '')}:/usr/bin")


def exclude_from_time_machine(folder: Path) -> None:
    """Time Machine ignores the tag. This mark needs no root, and stays with the folder when it moves."""
    if not (program := find_tmutil()):
        return
    command = [program, "addexclusion", os.path.realpath(folder)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TMUTIL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failed(f"tmutil did not run ({error})") from None
    if done.returncode:
        words = " ".join(done.stderr.decode(errors="replace").split())[:200]
        raise Failed(f"tmutil failed ({words or f'exit code {done.returncode}'})")


class Awake(StrEnum):
    """The value is caffeinate's flag."""

    ALWAYS = "-i"
    ON_MAINS = "-s"


def find_caffeinate() -> str | None:
    return shutil.which("caffeinate", path=f"{os.environ.get('PATH', '')}:/usr/bin")


@contextmanager
def staying_awake(when: Awake) -> Iterator[None]:
    """caffeinate watches this process, so that not even a kill leaves the Mac awake for good."""
    with ExitStack() as stack:
        if program := find_caffeinate():
            command, quiet = [program, when, "-w", str(os.getpid())], subprocess.DEVNULL
            # Its own session spares it a Ctrl-C, after which the server still has to save.
            child = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
            stack.callback(stack.enter_context(child).kill)
        yield
