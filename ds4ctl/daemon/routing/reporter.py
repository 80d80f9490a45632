"""This node's report to routers: live from the daemon, or read from the home when none runs."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.node import Node
from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.prompt.matching import LAYERS_KEY, Checkpoint, model_id_of
from ds4ctl.prompt.template import Template, from_source
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, awaited_calls
from ds4ctl.server.launch import LaunchSpec, configured_flags
from ds4ctl.server.state_file import SavedState

_LOOK_SECONDS = 0.25
_LOG_LINES_A_SLOT = 40


async def reports(node: Node, health: HealthCheck) -> AsyncIterator[NodeReport]:
    """On each change, and at each heartbeat."""
    ledger, told, told_at = _ReportCache(), None, 0.0
    while True:
        is_due = time.monotonic() - told_at >= HEARTBEAT_SECONDS
        recorded, launch = node.recorded, node.record.launch
        if is_due or recorded is not ledger.seen:
            ledger.seen = recorded
            template, ledger.model_id = await _facts_off_the_loop(ledger, launch)
            ledger.warmth = replace(ledger.warmth, template=template, slots=_slots(launch))
            await node.with_indexer(ledger.read)
        process = node.supervisor.process
        warmth = _configured(ledger.warmth, node.home, node.config, node.supervisor.launch)
        warmth = replace(
            warmth,
            unfit=health.unhealthy_reason() or warmth.unfit,
            pid=process.pid if process else None,
            open=health.open_requests(),
            calls=warmth.calls if process else (),
        )
        if is_due or warmth != told:
            told, told_at = warmth, time.monotonic()
            yield warmth
        if node.recorded is ledger.seen:
            await node.changes.wait(_LOOK_SECONDS)


def report_from_disk(home: Home) -> NodeReport:
    """Without a daemon. The server may have outlived it."""
    config, record = load_config(home.config), SavedState.load(home.record)
    launch = record.launch
    scope = launch.scope(config.cache) if launch else CacheTarget(config.cache.dir, ctx=config.server.ctx)
    mirror = DirectoryIndex(scope.directory)
    mirror.rescan()
    template, model_id = _facts(launch.build.dir, launch.flags.model) if launch else (Template(), None)
    warmth = NodeReport(
        unknown="its daemon is not running",
        checkpoints=_usable(mirror.files.values(), scope, model_id),
        template=template,
    )
    return _configured(warmth, home, config, launch if record.run else None)


class _ReportCache:
    """Read in one job of the recorder, so that a request's start is told with the save that it caused."""

    def __init__(self) -> None:
        self.warmth = NodeReport()
        self.seen: object = None
        self.launch: LaunchSpec | None = None
        self.model_id: int | None = None
        self._listed: object = None
        self._logged: object = None

    def read(self, indexer: Indexer) -> None:
        mirror, warmth = indexer.mirror, self.warmth
        checkpoints, calls = warmth.checkpoints, warmth.calls
        if self._listed != (listed := (mirror, mirror.version, indexer.scope, self.model_id)):
            self._listed = listed
            if (usable := _usable(mirror.files.values(), indexer.scope, self.model_id)) != checkpoints:
                checkpoints = usable
        if self._logged != (logged := (indexer.log, _size(indexer.log))):
            self._logged = logged
            lines = last_lines(indexer.log, _LOG_LINES_A_SLOT * warmth.slots) if indexer.log else []
            calls = awaited_calls(lines, warmth.slots)
        started = indexer.event_builder.totals.requests
        self.warmth = replace(warmth, checkpoints=checkpoints, calls=calls, started=started)


async def _facts_off_the_loop(ledger: _ReportCache, launch: LaunchSpec | None) -> tuple[Template, int | None]:
    if launch is None or launch is ledger.launch:
        return ledger.warmth.template, ledger.model_id
    ledger.launch = launch
    return await asyncio.to_thread(_facts, launch.build.dir, launch.flags.model)


def _facts(build: Path, model: Path) -> tuple[Template, int | None]:
    """The template comes from source alone. One taken from checkpoints could hold a user's words."""
    model_id = None
    with suppress(Failed, OSError):
        model_id = model_id_of(read_metadata(model, (LAYERS_KEY,)))
    return replace(from_source(build), aliases=()), model_id


def _size(log: Path | None) -> int | None:
    with suppress(OSError):
        return log.stat().st_size if log else None
    return None


def _slots(launch: LaunchSpec | None) -> int:
    return launch.flags.slots if launch else 1


def _configured(warmth: NodeReport, home: Home, config: Config, running: LaunchSpec | None) -> NodeReport:
    flags = running.flags if running else configured_flags(config, home.state)
    unfit = "it is a worker, and takes no requests" if flags.is_worker else None
    return replace(warmth, url=flags.url, ctx=flags.ctx, listen=config.metrics.listen, unfit=unfit)


def _usable(files: Iterable[CacheFile], scope: CacheTarget, model_id: int | None) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint(file.name, header.text_bytes, header.tokens)
        for file in files
        if (header := file.header)
        and scope.traits.counts(file)
        and scope.can_load(header)
        and model_id in (None, header.model_id)
    )
