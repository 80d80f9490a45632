"""Asking the nodes of the fleet how they are. A client does this, so it works while the daemon is down."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from ds4ctl.config.settings import NodeSettings
from ds4ctl.control.client import connect
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.fleet.node_status import Json, NodeStatus, checked_status
from ds4ctl.fleet.peers import LOCAL, Peer
from ds4ctl.fleet.remote import NodeFailed, run_json
from ds4ctl.home import Home

# Just over ssh's time to connect, so that its reason is the one given.
ANSWER_SECONDS = 6
_LONGEST_LINE = 2**24


def pending_status(name: str, settings: NodeSettings) -> NodeStatus:
    return NodeStatus(name, "vllm" if settings.vllm_events else "ds4")


async def ask_fleet(home: Home, nodes: Mapping[str, NodeSettings]) -> list[NodeStatus]:
    everyone = {LOCAL: NodeSettings(), **nodes}
    return await asyncio.gather(*(ask_node(home, name, settings) for name, settings in everyone.items()))


async def ask_node(home: Home, name: str, settings: NodeSettings) -> NodeStatus:
    kind = pending_status(name, settings).kind
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            if settings.vllm_events:
                return await _ask_about_vllm(home, name)
            if settings.ssh:
                status = await run_json(Peer(name, settings), ["status", "--json"])
            else:
                status = await _ask_daemon(Home(Path(settings.home)) if settings.home else home, "status")
        return NodeStatus(name, kind, checked_status(status))
    except TimeoutError:
        hint = "Its machine is off or cut off, or its daemon hangs." if settings.ssh else "The daemon hangs."
        return NodeStatus(
            name, kind, error=NodeFailed("no-answer", f"No answer in {ANSWER_SECONDS} s.", hint)
        )
    except NodeFailed as error:
        if error.cause == "no-daemon" and kind == "vllm":
            error.message = "This node's daemon follows it, and is not running."
        elif error.cause == "no-daemon" and name != LOCAL:
            error.hint = error.hint.replace("`ds4ctl up`", f"`ds4ctl --node {name} up`")
        return NodeStatus(name, kind, error=error)


async def _ask_about_vllm(home: Home, name: str) -> NodeStatus:
    view = (await _ask_daemon(home, "vllm")).get(name)
    if view is None:
        raise NodeFailed("failed", "The daemon does not follow it.", "Try `ds4ctl config reload`.")
    cause = "failed" if view["reachable"] else "unreachable"
    return NodeStatus(name, "vllm", view, NodeFailed(cause, view["error"]) if view["error"] else None)


async def _ask_daemon(home: Home, operation: str) -> Json:
    try:
        connection = await asyncio.to_thread(connect, home, operation)
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=_LONGEST_LINE)
        with closing(writer):
            while "progress" in (reply := json.loads(await reader.readline())):
                pass
    except Failed as error:
        cause = "no-daemon" if isinstance(error, NotRunning) else "failed"
        raise NodeFailed(cause, error.message, error.hint) from error
    except (OSError, ValueError) as error:
        hint = f"Its log is {home.daemon_log}."
        raise NodeFailed("failed", "The daemon gives no usable answer.", hint) from error
    if "error" in reply:
        raise NodeFailed("failed", reply["error"]["message"], reply["error"]["hint"])
    result: Json = reply["result"]
    return result
