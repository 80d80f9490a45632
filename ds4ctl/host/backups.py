"""Marking a folder so that backups leave it out."""

import os
import shutil
import subprocess
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically

# The first line is fixed by https://bford.info/cachedir/.
_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n# ds4ctl can make everything in this folder again.\n"
_TMUTIL_SECONDS = 60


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
