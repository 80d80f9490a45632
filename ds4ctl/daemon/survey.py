"""A cache directory as the `cache` commands see it: from the daemon's index, or else read on the spot."""

import os
from pathlib import Path
from typing import Any

from ds4ctl.cache.listing import describe_file, summarize
from ds4ctl.cache.mirror import Mirror
from ds4ctl.cache.recorder import Scope
from ds4ctl.config.load import load_config
from ds4ctl.daemon.client import call
from ds4ctl.daemon.record import NodeRecord
from ds4ctl.errors import BadInput, Failed, NotRunning
from ds4ctl.home import Home


def survey(home: Home, directory: Path | None) -> dict[str, Any]:
    """`dir`, `budget_bytes`, the totals of `listing.summarize`, and `files`."""
    if directory is None:
        try:
            found: dict[str, Any] = call(home, "cache")
            if found["dir"]:
                return found
        except NotRunning:
            pass
    scope = Scope(Path(os.path.abspath(directory))) if directory else _last_scope(home)
    mirror = Mirror(scope.directory)
    mirror.rescan()
    if mirror.error and (directory or not isinstance(mirror.error, FileNotFoundError)):
        raise BadInput(
            f"Cannot list {scope.directory}: {mirror.error.strerror}.",
            "Name the directory that the server has as --kv-disk-dir.",
        )
    return {
        "dir": str(scope.directory),
        "budget_bytes": scope.budget,
        **summarize(mirror.files.values(), scope.traits),
        "files": [describe_file(file, scope.traits) for file in mirror.files.values()],
    }


def _last_scope(home: Home) -> Scope:
    if (launch := NodeRecord.load(home.record).launch) and launch.scope.directory:
        return launch.scope
    if not home.config.exists():
        raise BadInput(f"There is no config at {home.config}.", "Name any cache directory with --dir DIR.")
    cache = load_config(home.config).cache
    if not cache.dir:
        raise Failed("This node has no cache yet.", "Run `ds4ctl up`, or name a directory with --dir DIR.")
    return Scope(cache.dir, cache.budget)


def pick(files: list[dict[str, Any]], name: str) -> dict[str, Any]:
    """The one file that a name, or the start of one, means."""
    start = os.path.basename(name)
    matches = [file for file in files if file["name"] == start]
    matches = matches or [file for file in files if start and file["name"].lower().startswith(start.lower())]
    matches = [file for file in matches if file["valid"]] or matches
    if not matches:
        raise BadInput(f"No cache file's name starts with {start!r}.", "`ds4ctl cache ls` lists them.")
    if len(matches) > 1:
        raise BadInput(f"{len(matches)} cache files' names start with {start!r}.", "Give more of the name.")
    return matches[0]
