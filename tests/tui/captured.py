"""A node whose ledger, cache and log are those of a capture, at the moment when the capture ended."""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from ds4ctl.cache.eviction.governor import Governor
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.home import Home
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Report
from tests.support.captures import capture_log, restore_cache

_SHOWN_DIRECTORY = "/home/me/ds4-kv"


class CapturedFeed:
    """`status`, `listing` and `events` may be edited before the dashboard starts."""

    title = "studio"

    def __init__(self, name, node):
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        self.home, self.log = Home(folder / "home"), folder / "server.log"
        self.directory = restore_cache(name, folder / "kv")
        self.log.write_bytes(capture_log(name))
        time.tzset()
        self.now = _backdate(self.directory) + 20
        with mock.patch("time.time", lambda: self.now + 86400):
            self.indexer = Indexer(None, lambda: [self.log], CacheTarget(self.directory))
            while not self.indexer.read_log():
                pass
        self.now = max(self.now, int(self.indexer.recent(1)[0].time) + 20)
        with mock.patch("time.time", lambda: self.now):
            self.indexer.measure()
            self.indexer.save()
            snapshot = self.indexer.snapshot()
            self.listing = replace(Governor(self.indexer).cache_listing(), dir=_SHOWN_DIRECTORY)
        self.status = replace(
            node,
            server=replace(node.server, since=self.now - 11_520),
            cache=replace(snapshot.cache, dir=_SHOWN_DIRECTORY),
            totals=snapshot.totals,
            requests=snapshot.requests,
        )
        self.events = self.indexer.recent(KEPT_EVENTS)

    async def follow(self):
        yield Report(self.status, self.events, is_first=True)
        await asyncio.Future()

    async def read(self, query):
        return query(self.indexer.history)

    async def cache(self):
        return self.listing

    async def readings(self):
        return []

    def logs(self):
        return [self.log]

    def __del__(self):
        self.indexer.close()
        self._folder.cleanup()


def _backdate(directory):
    """Give each file the time of its last use. Returns the latest."""
    index = DirectoryIndex(directory)
    index.rescan()
    times = {name: file.header.last_used for name, file in index.files.items() if file.header}
    latest = max(times.values())
    for name in index.files:
        os.utime(directory / name, (times.get(name, latest),) * 2, follow_symlinks=False)
    return latest
