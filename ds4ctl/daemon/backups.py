"""Keeps the cache and the builds out of backups. Checkpoints hold prompts in clear."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

from ds4ctl.daemon.node import Node
from ds4ctl.ds4 import kv
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.host.macos import exclude_from_time_machine, find_tmutil, tag_as_cache

# A folder that was deleted and made again has lost its mark.
_RECHECK_SECONDS = 60
# The names of a build, its log and a cache directory.
_MADE_IN_HOME = re.compile(r"([0-9a-f]{12}|dev)-[0-9a-z-]+(\.log)?|[0-9a-f]{16}-abi[0-9a-z-]+")


class BackupExclusion:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._marked: set[tuple[Path, int]] = set()

    def start(self) -> None:
        self._node.tasks.repeat("exclusion from backups", self._mark_and_wait)

    async def _mark_and_wait(self) -> None:
        node = self._node
        state, launch = node.server.state, node.supervisor.launch
        cache = launch.flags.cache_dir if launch else node.config.cache.dir
        node.warn("backups", await asyncio.to_thread(self.mark_all, node.home, cache))
        await node.changes.until(lambda: node.server.state != state, _RECHECK_SECONDS)

    def mark_all(self, home: Home, cache: Path | None) -> str | None:
        """Returns a warning if Time Machine may still copy one of the folders. It blocks."""
        own, warning = [home.caches, home.builds], None
        named = [cache] if cache and cache.parent != home.caches and find_tmutil() else []
        for folder in (*own, *named):
            try:
                # A folder that is not there yet gets its mark in a later round.
                with suppress(OSError):
                    self._mark(folder, folder in own)
            except Failed as error:
                if find_tmutil():
                    warning = f"Time Machine may copy {folder}: {error.message}. {error.hint}".strip()
        return warning

    def _mark(self, folder: Path, is_own: bool) -> None:
        identity = folder, folder.stat().st_ino
        if identity in self._marked:
            return
        # Leaving out a folder that also holds the user's files would leave those with no backup.
        names = [name for name in os.listdir(folder) if not (is_own and _MADE_IN_HOME.fullmatch(name))]
        if other := next(filter(_is_users, names), None):
            hint = "Give the cache a folder of its own, since checkpoints hold prompts in clear."
            hint = "Move that out of it." if is_own else hint
            raise Failed(f"it is not excluded, because it also holds {other!r}", hint)
        exclude_from_time_machine(folder)
        if is_own:
            tag_as_cache(folder)
        self._marked.add(identity)


def _is_users(name: str) -> bool:
    is_servers = kv.CHECKPOINT_NAME.fullmatch(name) or kv.TEMPORARY_NAME.fullmatch(name)
    return not (is_servers or name in (".DS_Store", "CACHEDIR.TAG") or name.lstrip(".").startswith("ds4ctl"))
