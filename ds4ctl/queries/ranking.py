"""Rankings and reports for a command: from the daemon, or from the nodes themselves when none runs."""

import asyncio
import base64
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ds4ctl.config.settings import Config
from ds4ctl.control import client
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.fleet.peers import LOCAL, ds4_peers
from ds4ctl.home import Home
from ds4ctl.routing import report_stream
from ds4ctl.routing.affinity import NodeState
from ds4ctl.routing.node_report import HEARTBEAT_SECONDS, NodeReport, apply_delta, encode_delta
from ds4ctl.routing.request import RoutedRequest
from ds4ctl.routing.router import Router
from ds4ctl.units import KIB

_PIECE = 512 * KIB


def rank_nodes(home: Home, config: Config, body: bytes) -> list[dict[str, Any]]:
    if (question := RoutedRequest(body)).problem:
        raise question.problem
    return _ask_daemon(home, body) or _rank_here(home, config, question)


def _ask_daemon(home: Home, body: bytes) -> list[dict[str, Any]] | None:
    ticket, ranks = os.urandom(8).hex(), None
    with suppress(NotRunning):
        for at in range(0, len(body), _PIECE):
            piece = base64.b64encode(body[at : at + _PIECE]).decode()
            ranks = client.call(home, "route", ticket=ticket, piece=piece, is_last=at + _PIECE >= len(body))
    return ranks


def _rank_here(home: Home, config: Config, question: RoutedRequest) -> list[dict[str, Any]]:
    router, heard = Router(), ask_nodes(home, config)
    for name in (LOCAL, *config.nodes):
        router.trails[name] = trail = NodeState()
        trail.hear(
            heard.get(name) or NodeReport(unknown="only the daemon follows a vLLM node; run `ds4ctl up`")
        )
    return [rank.to_json() for rank in router.rank(question, time.monotonic())]


def ask_nodes(home: Home, config: Config) -> dict[str, NodeReport]:
    """This node and every other that runs ds4ctl, all at once."""
    peers = ds4_peers(config.nodes)

    async def ask() -> list[NodeReport]:
        return await asyncio.gather(asyncio.to_thread(own_warmth, home), *map(report_stream.ask, peers))

    return dict(zip([LOCAL, *(peer.name for peer in peers)], asyncio.run(ask()), strict=True))


def own_warmth(home: Home) -> NodeReport:
    try:
        return apply_delta(None, json.dumps(client.call(home, "warmth", once=True)).encode()) or NodeReport()
    except NotRunning:
        return _unattended(home)
    except Failed as error:
        return NodeReport(unknown=error.message)


def stream_warmth(home: Home, send: Callable[[object], None]) -> None:
    """Each heartbeat is a write, so this ends soon after its reader has gone."""
    while True:
        with suppress(NotRunning):
            client.call(home, "warmth", send)
        send(encode_delta(None, _unattended(home)))
        time.sleep(HEARTBEAT_SECONDS / 2)


def _unattended(home: Home) -> NodeReport:
    # Imported late, since it loads most of the daemon.
    from ds4ctl.daemon.routing.reporter import report_from_disk

    return report_from_disk(home)
