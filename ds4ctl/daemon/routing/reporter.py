"""This node's live report to routers."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from ds4ctl.cache.indexer import Indexer
from ds4ctl.daemon.monitoring.health import open_requests, unhealthy_reason
from ds4ctl.daemon.node import Node
from ds4ctl.ds4.log.reader import last_lines
from ds4ctl.routing.local_report import loadable_checkpoints, read_launch_facts, with_settings
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, awaited_calls

_POLL_SECONDS = 0.25
_LOG_LINES_PER_SLOT = 40


async def reports(node: Node) -> AsyncIterator[NodeReport]:
    """Yields a report on each change, and at each heartbeat."""
    facts = from_files = NodeReport()
    last_index = last_launch = last_sent = None
    sent_at = 0.0
    while True:
        is_due = time.monotonic() - sent_at >= HEARTBEAT_SECONDS
        if is_due or node.index is not last_index:
            last_index, launch = node.index, node.saved.launch
            if launch and launch is not last_launch:
                last_launch, facts = launch, await asyncio.to_thread(read_launch_facts, launch)
            slots = launch.flags.slots if launch else 1
            from_files = await node.with_indexer(partial(_read_files, facts, slots))
        process = node.supervisor.process
        report = with_settings(from_files, node.home, node.config, node.supervisor.launch)
        report = replace(
            report,
            unfit=unhealthy_reason(node) or report.unfit,
            pid=process.pid if process else None,
            open=open_requests(node),
            calls=report.calls if process else (),
        )
        if is_due or report != last_sent:
            last_sent, sent_at = report, time.monotonic()
            yield report
        if node.index is last_index:
            await node.changes.wait(_POLL_SECONDS)


def _read_files(facts: NodeReport, slots: int, indexer: Indexer) -> NodeReport:
    """One job of the indexer, so that a request's start is reported with the save that it caused."""
    lines = last_lines(indexer.log, _LOG_LINES_PER_SLOT * slots) if indexer.log else []
    return replace(
        facts,
        slots=slots,
        started=indexer.event_builder.totals.requests,
        calls=awaited_calls(lines, slots),
        checkpoints=loadable_checkpoints(indexer.index.files.values(), indexer.target, facts.model_id),
    )
