"""This node's report to routers: live from the daemon, or read from the home when none runs."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.cache.mirror import Mirror
from ds4ctl.cache.recorder import Recorder
from ds4ctl.cache.scope import Scope
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.daemon.monitoring.fitness import Fitness
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.server.launch import Launch
from ds4ctl.daemon.server.record import NodeRecord
from ds4ctl.ds4.flags import ServerFlags, number_of
from ds4ctl.ds4.gguf import read_metadata
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.lines import last_lines
from ds4ctl.errors import Failed
from ds4ctl.fleet.routing.warmth import HEARTBEAT_SECONDS, Warmth, awaited_calls
from ds4ctl.home import Home
from ds4ctl.prompt.matching import LAYERS_KEY, Checkpoint, model_id_of
from ds4ctl.prompt.template import Template, from_source

_LOOK_SECONDS = 0.25
_LOG_LINES_A_SLOT = 40


async def reports(node: Node, fitness: Fitness) -> AsyncIterator[Warmth]:
    """On each change, and at each heartbeat."""
    ledger, told, told_at = _Ledger(), None, 0.0
    while True:
        is_due = time.monotonic() - told_at >= HEARTBEAT_SECONDS
        recorded, launch = node.recorded, node.record.launch
        if is_due or recorded is not ledger.seen:
            ledger.seen = recorded
            template, ledger.model_id = await _facts_off_the_loop(ledger, launch)
            ledger.warmth = replace(ledger.warmth, template=template, slots=_slots(launch))
            await node.with_recorder(ledger.read)
        process = node.supervisor.process
        warmth = _configured(ledger.warmth, node.home, node.config, node.supervisor.launch)
        warmth = replace(
            warmth,
            unfit=fitness.objection() or warmth.unfit,
            pid=process.pid if process else None,
            open=fitness.open_requests(),
            calls=warmth.calls if process else (),
        )
        if is_due or warmth != told:
            told, told_at = warmth, time.monotonic()
            yield warmth
        if node.recorded is ledger.seen:
            await node.changes.wait(_LOOK_SECONDS)


def unattended(home: Home) -> Warmth:
    """Without a daemon. The server may have outlived it."""
    config, record = load_config(home.config), NodeRecord.load(home.record)
    launch = record.launch
    scope = launch.scope(config.cache) if launch else Scope(config.cache.dir, ctx=config.server.ctx)
    mirror = Mirror(scope.directory)
    mirror.rescan()
    template, model_id = _facts(launch.build.dir, launch.flags.model) if launch else (Template(), None)
    warmth = Warmth(
        unknown="its daemon is not running",
        checkpoints=_usable(mirror.files.values(), scope, model_id),
        template=template,
    )
    return _configured(warmth, home, config, launch if record.run else None)


class _Ledger:
    """Read in one job of the recorder, so that a request's start is told with the save that it caused."""

    def __init__(self) -> None:
        self.warmth = Warmth()
        self.seen: object = None
        self.launch: Launch | None = None
        self.model_id: int | None = None
        self._listed: object = None
        self._logged: object = None

    def read(self, recorder: Recorder) -> None:
        mirror, warmth = recorder.mirror, self.warmth
        checkpoints, calls = warmth.checkpoints, warmth.calls
        if self._listed != (listed := (mirror, mirror.version, recorder.scope, self.model_id)):
            self._listed = listed
            if (usable := _usable(mirror.files.values(), recorder.scope, self.model_id)) != checkpoints:
                checkpoints = usable
        if self._logged != (logged := (recorder.log, _size(recorder.log))):
            self._logged = logged
            lines = last_lines(recorder.log, _LOG_LINES_A_SLOT * warmth.slots) if recorder.log else []
            calls = awaited_calls(lines, warmth.slots)
        started = recorder.chronicle.totals.requests
        self.warmth = replace(warmth, checkpoints=checkpoints, calls=calls, started=started)


async def _facts_off_the_loop(ledger: _Ledger, launch: Launch | None) -> tuple[Template, int | None]:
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


def _slots(launch: Launch | None) -> int:
    return max(number_of(launch.args, 1, "--batched-session"), 1) if launch else 1


def _configured(warmth: Warmth, home: Home, config: Config, running: Launch | None) -> Warmth:
    server = config.server
    args = ["--host", server.host, "--port", str(server.port), "--ctx", str(server.ctx), *server.args]
    flags = running.flags if running else ServerFlags.read(args, home.state)
    unfit = "it is a worker, and takes no requests" if flags.is_worker else None
    return replace(warmth, url=flags.url, ctx=flags.ctx, listen=config.metrics.listen, unfit=unfit)


def _usable(files: Iterable[CacheFile], scope: Scope, model_id: int | None) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint(file.name, header.text_bytes, header.tokens)
        for file in files
        if (header := file.header)
        and scope.traits.counts(file)
        and scope.can_load(header)
        and model_id in (None, header.model_id)
    )
