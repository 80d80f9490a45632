"""A feed that a test drives, and a node's status to put in it."""

import asyncio
from pathlib import Path

from msgspec.structs import replace

from ds4ctl.api import events as ev
from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.findings import Finding
from ds4ctl.api.host import Disk, Gpu, HostReading, Usage
from ds4ctl.api.status import (
    DaemonInfo,
    DaemonStatus,
    ModelInfo,
    PinInfo,
    ProxyInfo,
    RunningRequest,
    ServerInfo,
    Totals,
    WaitingRequest,
)
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.units import GIB, MIB
from tests.tui.captured import CapturedFeed

NOW = 1_780_000_000
COMMIT = "84cc882352757baf628a1776badf7cc54d584e28"
URL = "http://127.0.0.1:8000"

_STATUS = DaemonStatus(
    daemon=DaemonInfo(pid=4100, version="0.1.0", started_at=NOW - 90_000),
    server=ServerInfo(
        "serving",
        "it answers",
        since=NOW - 11_520,
        pid=4242,
        url=URL,
        commit=COMMIT,
        backend="metal",
        restarts=1,
    ),
    proxy=ProxyInfo(pid=4101, held=0),
    pin=PinInfo(COMMIT, "pinned"),
    cache=CacheSummary(
        dir="/kv",
        entries=41,
        bytes=27 * GIB,
        ignored_files=2,
        ignored_bytes=300 * MIB,
        budget_bytes=32 * GIB,
        excursions=7,
    ),
    totals=Totals(
        requests=1500,
        prompt_tokens=48_000_000,
        cached_tokens=43_700_000,
        stores=212,
        disk_hits=164,
        live_hits=1290,
        evictions=171,
    ),
    host=HostReading(),
)
PREFILL = RunningRequest(
    started_at=NOW - 16,
    updated_at=NOW - 3,
    prompt_tokens=42_000,
    cached_tokens=30_720,
    source="disk",
    prefilled_tokens=4096,
    prefill_speed=312.4,
    request_id="3f9a61c07b2e",
    client="codex/0.177",
    wait_seconds=0.5,
)
QUEUED = WaitingRequest("b41c07e2d95a", "claude-cli/2.1", NOW - 12, "queued behind codex/0.177")
MODEL = ModelInfo("/m.gguf", "DeepSeek-V4-Flash-IQ2XXS-w2Q2K-AProjQ8-SExpQ8-OutQ8-chat-v2.gguf")
HOST = HostReading(
    time=NOW,
    memory_total_bytes=128 * GIB,
    memory_available_bytes=21 * GIB,
    swap_total_bytes=4 * GIB,
    swap_used_bytes=0,
    server=Usage(resident_bytes=92 * GIB),
    disk=Disk(total_bytes=1858 * GIB, free_bytes=612 * GIB),
    gpus=[Gpu("apple", busy_percent=87, memory_used_bytes=92 * GIB, temperature_celsius=71)],
)
FINDING = Finding(
    id="evicted-before-use",
    summary="12 checkpoints were evicted just before they were needed.",
    evidence=(),
    seconds_lost=310,
    remedy='Set cache.policy = "lineage".',
)


def status(**changes):
    """A dict changes some fields of that part, and any other value replaces the part."""
    parts = {
        part: replace(getattr(_STATUS, part), **change) if isinstance(change, dict) else change
        for part, change in changes.items()
    }
    return replace(_STATUS, **parts)


def event(number, kind, **fields):
    return kind(id=number, time=NOW - 600 + number, **fields)


def notice(number, message=None):
    return event(number, ev.NoticeEvent, message=message or f"notice {number}.")


def request(number, **changes):
    cold = event(
        number,
        ev.RequestEvent,
        started_at=NOW - 700,
        prompt_tokens=31_000,
        cached_tokens=0,
        source="cold",
        prefill_seconds=1.0,
        outcome="stop",
    )
    return replace(cold, **changes)


_FILE = {"file": "9f2c41d07be35a68.kv", "tokens": 30_720, "size": 426 * MIB}
_OVER = {"start": NOW - 9, "end": NOW - 7, "peak_bytes": 32 * GIB + 380 * MIB, "budget_bytes": 32 * GIB}
EVENTS = [
    event(1, ev.ServerEvent, state="serving", reason="it answers"),
    request(2, prefill_seconds=98.0),
    event(3, ev.MissEvent, live_tokens=31_200, common_tokens=2_500),
    event(4, ev.StoreEvent, **_FILE, reason="evict"),
    event(5, ev.EvictionEvent, **_FILE | {"file": "03ab77c1d2e4f590.kv"}, hits=0),
    event(6, ev.ExcursionEvent, **_OVER, cause="overshoot"),
    event(7, ev.HitEvent, **_FILE, seconds=0.21),
    request(8, cached_tokens=30_720, source="disk", prefill_seconds=1.4),
]


class CannedFeed:
    title = "studio: /home/me/.local/state/ds4ctl"
    home = Home(Path("/nonexistent/ds4ctl"))

    def __init__(self, *updates):
        self._queue = asyncio.Queue()
        for item in updates:
            self.push(item)

    def push(self, update):
        self._queue.put_nowait(update)

    async def follow(self):
        while True:
            yield await self._queue.get()

    async def read(self, query):
        raise Failed("There is no history yet.", "It begins with the first `ds4ctl up`.")

    async def cache(self):
        raise Failed("This node has no cache yet.", "Run `ds4ctl up`.")

    async def readings(self):
        return []

    def logs(self):
        return []


def captured_feed(name):
    """A feed on a capture such as "may-mixed", and its frozen time: `Session(feed, clock=lambda: now)`."""
    feed = CapturedFeed(name, status())
    return feed, feed.now
