"""Tells a home that was moved from a copy, which must not take the original's server or cache."""

import os
from pathlib import Path

import msgspec
import psutil

from ds4ctl.errors import Failed
from ds4ctl.files import read_json
from ds4ctl.home import Home
from ds4ctl.host.system import attempt


class HomeIdentity(msgspec.Struct, frozen=True):
    id: str | None
    """Random, and kept through a move. None for a home that 0.1.0 wrote."""
    path: str
    """Where the home was when this was written."""


class _Stored(msgspec.Struct):
    home: HomeIdentity | None = None


def identity_in(node_json: object) -> HomeIdentity | None:
    return msgspec.convert(node_json, _Stored).home


def new_home_id() -> str:
    return os.urandom(8).hex()


def is_same_folder(one: str | Path, other: str | Path) -> bool:
    """Whatever links or letter case their names have."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def is_still_at(identity: HomeIdentity) -> bool:
    """Whether that home is where it was. A home that cannot be looked into is taken to be."""
    try:
        there = identity_in(read_json(Home(Path(identity.path)).record))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except (OSError, ValueError):
        return True
    return identity.id is None or (there is not None and there.id == identity.id)


def moved_away(home: Home) -> Failed | None:
    """For a daemon, which keeps the path that it was started with, though its socket follows a move."""
    if os.path.exists(home.state):
        return None
    return Failed(
        f"The home has been moved or deleted, and this daemon still looks for it at {home.state}.",
        "Run `ds4ctl restart --daemon` with the home's new path.",
    )


def folder_of_open_log(pid: int, name: str) -> Path | None:
    """Where the server's log is now. An open file follows its folder in a move, and not in a copy."""
    paths = (Path(file.path) for file in attempt(lambda: psutil.Process(pid).open_files()) or ())
    return next((path.parent for path in paths if path.name == name), None)
