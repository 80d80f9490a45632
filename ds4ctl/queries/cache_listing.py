"""A cache directory as the `cache` commands see it: from the daemon's index, or else read on the spot."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ds4ctl.cache.eviction.deletion import delete_unchanged
from ds4ctl.cache.eviction.policy_input import REMEMBERED_EVENTS, PolicyInput, describe_files
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.cache.listing import summarize
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.load import load_config
from ds4ctl.control.client import call
from ds4ctl.errors import BadInput, Failed, NotRunning
from ds4ctl.home import Home


def list_cache(
    home: Home, directory: Path | None, lineage: bool = False, by_worth: bool = False
) -> dict[str, Any]:
    """`dir`, `budget_bytes`, `policy`, the totals of `listing.summarize`, and `files`.

    For someone else's directory, texts are read only if `lineage` asks for it.
    """
    if directory is None:
        with suppress(NotRunning):
            found: dict[str, Any] = call(home, "cache", lambda _: None, by_worth=by_worth)
            if found["dir"]:
                return found
    scope = CacheTarget(Path(os.path.abspath(directory))) if directory else _last_scope(home)
    mirror = DirectoryIndex(scope.directory)
    mirror.rescan()
    if mirror.error and (directory or not isinstance(mirror.error, FileNotFoundError)):
        raise BadInput(
            f"Cannot list {scope.directory}: {mirror.error.strerror}.",
            "Name the directory that the server has as --kv-disk-dir.",
        )
    past = []
    if directory is None:
        with suppress(Failed), open_ledger(home.database) as history:
            past = history.events(REMEMBERED_EVENTS)
    policy_input = PolicyInput(mirror, scope, past)
    if lineage or directory is None:
        policy_input.catch_up()
    return {
        "dir": str(scope.directory),
        "budget_bytes": scope.budget,
        "policy": "lineage" if scope.governed else "server",
        **summarize(mirror.files.values(), scope.traits),
        "files": describe_files(policy_input, by_worth),
    }


def _last_scope(home: Home) -> CacheTarget:
    from ds4ctl.server.launch import target_before_launch
    from ds4ctl.server.state_file import SavedState

    if not home.config.exists():
        raise BadInput(f"There is no config at {home.config}.", "Name any cache directory with --dir DIR.")
    cache = load_config(home.config).cache
    if (launch := SavedState.load(home.record).launch) and launch.flags.cache_dir:
        return launch.scope(cache)
    if not cache.dir:
        raise Failed("This node has no cache yet.", "Run `ds4ctl up`, or name a directory with --dir DIR.")
    return target_before_launch(cache)


def delete_files(home: Home, directory: Path, reasons: Mapping[str, str]) -> set[str]:
    """Through the daemon if the directory is its own, so that the ledger has it. Returns what went."""
    with suppress(NotRunning):
        names = call(home, "delete", lambda _: None, directory=str(directory), reasons=reasons)
        if names is not None:
            return set(names)
    mirror = DirectoryIndex(directory)
    mirror.refresh(reasons)
    try:
        return {name for name, file in mirror.files.items() if delete_unchanged(directory, file)}
    except OSError as error:
        raise Failed(f"Cannot delete {error.filename}: {error.strerror}.") from error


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
