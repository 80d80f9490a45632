"""This node's live report to routers."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ds4ctl.cache.indexer import Indexer
from ds4ctl.daemon.monitoring.health import HealthCheck
from ds4ctl.daemon.node import Node
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.routing.local_report import LaunchFacts, loadable_checkpoints, read_launch_facts, with_settings
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, awaited_calls

_POLL_SECONDS = 0.25
_LOG_LINES_PER_SLOT = 40


async def reports(node: Node, health: HealthCheck) -> AsyncIterator[NodeReport]:
    """Yields a report on each change, and at each heartbeat."""
    cache, facts = _ReportCache(), LaunchFacts()
    last_index = last_launch = last_sent = None
    sent_at = 0.0
    while True:
        is_due = time.monotonic() - sent_at >= HEARTBEAT_SECONDS
        if is_due or node.index is not last_index:
            last_index, launch = node.index, node.saved.launch
            if launch and launch is not last_launch:
                last_launch, facts = launch, await asyncio.to_thread(read_launch_facts, launch)
            await node.with_indexer(partial(cache.refresh, facts, launch.flags.slots if launch else 1))
        process = node.supervisor.process
        report = with_settings(cache.report, node.home, node.config, node.supervisor.launch)
        report = replace(
            report,
            unfit=health.unhealthy_reason() or report.unfit,
            pid=process.pid if process else None,
            open=health.open_requests(),
            calls=report.calls if process else (),
        )
        if is_due or report != last_sent:
            last_sent, sent_at = report, time.monotonic()
            yield report
        if node.index is last_index:
            await node.changes.wait(_POLL_SECONDS)


class _ReportCache:
    """The parts of the report that come from the cache and the log. Each is read again only if it changed."""

    def __init__(self) -> None:
        self.report = NodeReport()
        self._index_version: object = None
        self._log_version: object = None

    def refresh(self, facts: LaunchFacts, slots: int, indexer: Indexer) -> None:
        """One job of the indexer, so that a request's start is reported with the save that it caused."""
        index, target = indexer.index, indexer.target
        checkpoints, calls = self.report.checkpoints, self.report.calls
        if self._index_version != (index_version := (index, index.version, target, facts.model_id)):
            self._index_version = index_version
            loadable = loadable_checkpoints(index.files.values(), target, facts.model_id)
            # An equal tuple is not replaced, because the router compares them by identity.
            if loadable != checkpoints:
                checkpoints = loadable
        if self._log_version != (log_version := (indexer.log, _size(indexer.log))):
            self._log_version = log_version
            lines = last_lines(indexer.log, _LOG_LINES_PER_SLOT * slots) if indexer.log else []
            calls = awaited_calls(lines, slots)
        self.report = NodeReport(
            slots=slots,
            started=indexer.event_builder.totals.requests,
            calls=calls,
            checkpoints=checkpoints,
            template=facts.template,
            is_rendered=facts.is_rendered,
        )


def _size(log: Path | None) -> int | None:
    with suppress(OSError):
        return log.stat().st_size if log else None
    return None
