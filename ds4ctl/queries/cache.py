"""A cache directory as the `cache` commands see it: from the daemon's index, or else read on the spot."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ds4ctl.api.cache import CacheEntry, CacheListing
from ds4ctl.cache.eviction.cache_listing import build_listing
from ds4ctl.cache.eviction.policy_input import REMEMBERED_EVENTS, PolicyInput
from ds4ctl.cache.eviction.pruning import delete_unchanged
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.load import load_config
from ds4ctl.control.client import call
from ds4ctl.control.messages import (
    DeleteFiles,
    ListCache,
)
from ds4ctl.errors import BadInput, Failed, NotRunning
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger


def list_cache(
    home: Home, directory: Path | None, lineage: bool = False, by_worth: bool = False
) -> CacheListing:
    """For someone else's directory, the checkpoints' texts are read only if `lineage` asks for them."""
    if directory is None:
        with suppress(NotRunning):
            listing = call(home, ListCache(by_worth), lambda _line: None)
            if listing.dir:
                return listing
    target = CacheTarget(Path(os.path.abspath(directory))) if directory else _last_target(home)
    index = DirectoryIndex(target.directory)
    index.rescan()
    if index.error and (directory or not isinstance(index.error, FileNotFoundError)):
        raise BadInput(
            f"Cannot list {target.directory}: {index.error.strerror}.",
            "Name the directory that the server has as --kv-disk-dir.",
        )
    past = []
    if directory is None:
        with suppress(Failed), open_ledger(home.database) as ledger:
            past = ledger.events(REMEMBERED_EVENTS)
    policy_input = PolicyInput(index, target, past)
    if lineage or directory is None:
        policy_input.catch_up()
    return build_listing(policy_input, by_worth)


def _last_target(home: Home) -> CacheTarget:
    from ds4ctl.server.launch import target_before_launch
    from ds4ctl.server.state_file import SavedState

    if not home.config.exists():
        raise BadInput(f"There is no config at {home.config}.", "Name any cache directory with --dir DIR.")
    cache = load_config(home.config).cache
    if (launch := SavedState.load(home.record).launch) and launch.flags.cache_dir:
        return launch.cache_target(cache)
    if not cache.dir:
        raise Failed("This node has no cache yet.", "Run `ds4ctl up`, or name a directory with --dir DIR.")
    return target_before_launch(cache)


def delete_files(home: Home, directory: Path, reasons: Mapping[str, str]) -> set[str]:
    """Returns the deleted names. The daemon deletes from its own directory, so that the ledger records it."""
    with suppress(NotRunning):
        names = call(home, DeleteFiles(str(directory), dict(reasons)), lambda _line: None)
        if names is not None:
            return set(names)
    index = DirectoryIndex(directory)
    index.refresh(reasons)
    try:
        return {name for name, file in index.files.items() if delete_unchanged(directory, file)}
    except OSError as error:
        raise Failed(f"Cannot delete {error.filename}: {error.strerror}.") from error


def find_file(files: Sequence[CacheEntry], name: str) -> CacheEntry:
    """The one file that a name, or the start of a name, means. A whole checkpoint wins over other files."""
    start = os.path.basename(name)
    matches = [file for file in files if file.name == start]
    matches = matches or [file for file in files if start and file.name.lower().startswith(start.lower())]
    matches = [file for file in matches if file.valid] or matches
    if not matches:
        raise BadInput(f"No cache file's name starts with {start!r}.", "`ds4ctl cache ls` lists them.")
    if len(matches) > 1:
        raise BadInput(f"{len(matches)} cache files' names start with {start!r}.", "Give more of the name.")
    return matches[0]
