"""A node whose ledger, cache and log are those of a capture, at the moment when the capture ended."""

import asyncio
import os
import tempfile
import time
from pathlib import Path
from unittest import mock

from ds4ctl.cache.eviction.governor import Governor
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.home import Home
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Report
from tests.support.captures import capture_log, restore_cache

_SHOWN_DIRECTORY = "/home/me/ds4-kv"


class CapturedFeed:
    """`status`, `survey` and `events` may be edited before the dashboard starts; `push` brings news."""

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
            view = self.indexer.view()
            view["cache"]["dir"] = _SHOWN_DIRECTORY
            self.survey = view["cache"] | {"files": Governor(self.indexer).listing()}
        self.status = node | view
        self.status["server"]["since"] = self.now - 11_520
        self.status["daemon"]["started_at"] = self.now - 90_000
        self.events = [event.to_json() for event in self.indexer.recent(KEPT_EVENTS)]
        self._news = asyncio.Queue()

    def push(self, news):
        self._news.put_nowait(news)

    async def follow(self):
        yield Report(self.status, self.events, is_first=True)
        while True:
            yield await self._news.get()

    async def read(self, query):
        return query(self.indexer.history)

    async def cache(self):
        return self.survey

    def logs(self):
        return [self.log]

    def __del__(self):
        self.indexer.close()
        self._folder.cleanup()


def _backdate(directory):
    """Give each file the time of its last use. Returns the latest."""
    from ds4ctl.cache.index import DirectoryIndex

    mirror = DirectoryIndex(directory)
    mirror.rescan()
    times = {name: file.header.last_used for name, file in mirror.files.items() if file.header}
    latest = max(times.values())
    for name in mirror.files:
        os.utime(directory / name, (times.get(name, latest),) * 2, follow_symlinks=False)
    return latest
