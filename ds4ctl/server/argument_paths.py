"""The files that `server.args` names. No shell expands them, and the server runs in its build's folder."""

import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from ds4ctl.ds4.flags import working_directory

# In late builds `--mtp` is a switch, so a flag may follow it in place of a file.
_INPUTS = ("--mtp", "--mtp-model", "--vision", "--dir-steering-file")
_PATHS = (*_INPUTS, "-m", "--model", "--trace", "--kv-disk-dir")


def resolve_paths(args: Sequence[str], build_dir: Path, folders: Sequence[Path]) -> tuple[str, ...]:
    """The arguments, with a full path for each file that the server would not find as it is written.

    A relative path that is not in the build means the first of `folders` that has it, or else the first.
    """
    found = [os.path.expanduser(arg) if arg.startswith("~/") else arg for arg in args]
    if "--chdir" in args:
        return tuple(found)
    for at, (flag, value) in enumerate(pairwise(args), 1):
        is_relative = flag in _PATHS and value and not value.startswith(("/", "~/", "-"))
        if is_relative and not os.path.exists(build_dir / value):
            folder = next((folder for folder in folders if os.path.exists(folder / value)), folders[0])
            found[at] = str(folder / value)
    return tuple(found)


def missing_input(args: Sequence[str], build_dir: Path) -> str | None:
    """Names a file that the server would fail to open. `args` have been resolved."""
    for flag, value in dict(pairwise(args)).items():
        path = working_directory(args, build_dir) / value
        if flag in _INPUTS and not value.startswith("-") and not os.path.exists(path):
            return f"the file {path}, which server.args gives to {flag}, does not exist"
    return None
