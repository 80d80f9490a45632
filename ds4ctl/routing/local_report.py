"""The parts of this node's report that come from its files, and the whole report when no daemon runs."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.ds4.kv import CacheFile
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import from_source
from ds4ctl.routing.node_report import NodeReport
from ds4ctl.server.addresses import client_url
from ds4ctl.server.launch import LaunchSpec, configured_flags
from ds4ctl.server.state_file import SavedState


def read_launch_facts(launch: LaunchSpec) -> NodeReport:
    """The template comes from the build's source alone. One from checkpoints could hold a user's words."""
    template = replace(from_source(launch.build.dir), aliases=())
    return replace(_model_facts(launch.flags.model), template=template)


def _model_facts(path: Path | None) -> NodeReport:
    with suppress(Failed):
        if path and (model := inspect_model(path)).architecture:
            model_id = model.variant.model_id if model.variant else None
            return NodeReport(model_id=model_id, is_rendered=bool(model.family and model.family.is_rendered))
    return NodeReport()


def loadable_checkpoints(
    files: Iterable[CacheFile], target: CacheTarget, model_id: int | None
) -> tuple[Checkpoint, ...]:
    return tuple(
        Checkpoint(file.name, header.text_bytes, header.tokens)
        for file in files
        if (header := file.header)
        and target.traits.counts(file)
        and target.can_load(header)
        and model_id in (None, header.model_id)
    )


def with_settings(report: NodeReport, home: Home, config: Config, running: LaunchSpec | None) -> NodeReport:
    flags = running.flags if running else configured_flags(config, home.state)
    unfit = "it is a worker, and takes no requests" if flags.is_worker else None
    url = client_url(config, running, home.state)
    return replace(report, url=url, ctx=flags.ctx, listen=config.metrics.listen, unfit=unfit)


def report_from_disk(home: Home) -> NodeReport:
    """The server may have outlived its daemon, so its checkpoints still count."""
    config, saved = load_config(home.config), SavedState.load(home.record)
    launch = saved.launch
    target = (
        launch.cache_target(config.cache) if launch else CacheTarget(config.cache.dir, ctx=config.server.ctx)
    )
    index = DirectoryIndex(target.directory)
    index.rescan()
    facts = read_launch_facts(launch) if launch else _model_facts(config.server.model)
    checkpoints = loadable_checkpoints(index.files.values(), target, facts.model_id)
    report = replace(facts, unknown="its daemon is not running", checkpoints=checkpoints)
    return with_settings(report, home, config, launch if saved.run else None)
