"""Asking the nodes of the fleet how they are. A client does this, so it works while the daemon is down."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ds4ctl.api.status import (
    DaemonStatus,
)
from ds4ctl.config.settings import NodeSettings
from ds4ctl.control import async_client
from ds4ctl.control.messages import (
    GetStatus,
    GetVllm,
    Operation,
)
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.fleet.node_status import NodeStatus
from ds4ctl.fleet.peers import LOCAL, Peer
from ds4ctl.fleet.remote import NodeFailed, run_json
from ds4ctl.home import Home

T = TypeVar("T")

# This is just over ssh's timeout, so that an unreachable node is reported with ssh's reason.
ANSWER_SECONDS = 6


def pending_status(name: str, settings: NodeSettings) -> NodeStatus:
    return NodeStatus(name, "vllm" if settings.vllm_events else "ds4")


async def ask_fleet(home: Home, nodes: Mapping[str, NodeSettings]) -> list[NodeStatus]:
    return await asyncio.gather(*(ask_node(home, name, settings) for name, settings in nodes.items()))


async def ask_node(home: Home, name: str, settings: NodeSettings) -> NodeStatus:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            if settings.vllm_events:
                return await _ask_about_vllm(home, name)
            if settings.ssh:
                status = await run_json(Peer(name, settings), ["status", "--json"], DaemonStatus)
            else:
                status = await _ask_daemon(Home(Path(settings.home)) if settings.home else home, GetStatus())
        return NodeStatus(name, status=status)
    except TimeoutError:
        hint = "Its machine is off or cut off, or its daemon hangs." if settings.ssh else "The daemon hangs."
        failure = NodeFailed("no-answer", f"No answer in {ANSWER_SECONDS} s.", hint)
    except NodeFailed as error:
        failure = error
    if failure.cause == "no-daemon" and settings.vllm_events:
        failure = NodeFailed("no-daemon", "This node's daemon follows it, and is not running.", failure.hint)
    elif failure.cause == "no-daemon" and name != LOCAL:
        # The peer's own hint names commands that would act on this node if they were typed here.
        failure = NodeFailed("no-daemon", failure.message, f"Start it with `ds4ctl --node {name} up`.")
    return replace(pending_status(name, settings), error=failure)


async def _ask_about_vllm(home: Home, name: str) -> NodeStatus:
    status = (await _ask_daemon(home, GetVllm())).get(name)
    if status is None:
        raise NodeFailed("failed", "The daemon does not follow it.", "Try `ds4ctl config reload`.")
    cause = "failed" if status.reachable else "unreachable"
    return NodeStatus(name, "vllm", status, NodeFailed(cause, status.error) if status.error else None)


async def _ask_daemon(home: Home, operation: Operation[T]) -> T:
    try:
        return await async_client.call(home, operation)
    except Failed as error:
        cause = "no-daemon" if isinstance(error, NotRunning) else "failed"
        raise NodeFailed(cause, error.message, error.hint) from error
