"""Rankings and reports for a command: from the daemon, or from the nodes themselves when none runs."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from tempfile import NamedTemporaryFile

from ds4ctl.api.routing import RankedNode
from ds4ctl.config.settings import Config
from ds4ctl.control import client
from ds4ctl.control.messages import Route, Warmth
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.fleet.peers import LOCAL, ds4_peers
from ds4ctl.home import Home
from ds4ctl.routing import report_stream
from ds4ctl.routing.affinity import NodeState
from ds4ctl.routing.local_report import report_from_disk
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, encode_report, read_report
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Router

_UNFOLLOWED = NodeReport(unknown="only the daemon follows a vLLM node; run `ds4ctl up`")


def rank_nodes(home: Home, config: Config, body: bytes) -> list[RankedNode]:
    if (request := RoutedRequest(body)).problem:
        raise request.problem
    return _ask_daemon(home, body) or _rank_here(home, config, request)


def _ask_daemon(home: Home, body: bytes) -> list[RankedNode] | None:
    if not client.is_running(home):
        return None
    with suppress(NotRunning), NamedTemporaryFile(dir=home.state, prefix=".route-") as file:
        file.write(body)
        file.flush()
        return client.call(home, Route(file.name))
    return None


def _rank_here(home: Home, config: Config, request: RoutedRequest) -> list[RankedNode]:
    router, reports = Router(), ask_nodes(home, config)
    for name in (LOCAL, *config.nodes):
        router.nodes[name] = NodeState(reports.get(name, _UNFOLLOWED))
    return [rank.to_api() for rank in router.rank(request, time.monotonic())]


def ask_nodes(home: Home, config: Config) -> dict[str, NodeReport]:
    """This node and every other that runs ds4ctl, all at once."""
    peers = ds4_peers(config.nodes)

    async def ask() -> list[NodeReport]:
        return await asyncio.gather(asyncio.to_thread(own_report, home), *map(report_stream.ask, peers))

    return dict(zip([LOCAL, *(peer.name for peer in peers)], asyncio.run(ask()), strict=True))


def own_report(home: Home) -> NodeReport:
    try:
        return read_report(json.dumps(client.call(home, Warmth(once=True))).encode()) or NodeReport()
    except NotRunning:
        return report_from_disk(home)
    except Failed as error:
        return NodeReport(unknown=error.message)


def stream_reports(home: Home, send: Callable[[object], None]) -> None:
    """Each heartbeat is a write, so this ends soon after its reader has gone."""
    while True:
        with suppress(NotRunning):
            client.exchange(home, Warmth(), send)
        send(encode_report(report_from_disk(home)))
        time.sleep(HEARTBEAT_SECONDS / 2)
