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
from ds4ctl.daemon import client
from ds4ctl.errors import Failed, NotRunning
from ds4ctl.fleet.peers import LOCAL, ds4_peers
from ds4ctl.fleet.routing import warmth_stream
from ds4ctl.fleet.routing.memory import Trail
from ds4ctl.fleet.routing.question import Question
from ds4ctl.fleet.routing.router import Router
from ds4ctl.fleet.routing.warmth import HEARTBEAT_SECONDS, Warmth, changes, updated
from ds4ctl.home import Home
from ds4ctl.units import KIB

_PIECE = 512 * KIB


def rank_nodes(home: Home, config: Config, body: bytes) -> list[dict[str, Any]]:
    if (question := Question(body)).problem:
        raise question.problem
    return _ask_daemon(home, body) or _rank_here(home, config, question)


def _ask_daemon(home: Home, body: bytes) -> list[dict[str, Any]] | None:
    ticket, ranks = os.urandom(8).hex(), None
    with suppress(NotRunning):
        for at in range(0, len(body), _PIECE):
            piece = base64.b64encode(body[at : at + _PIECE]).decode()
            ranks = client.call(home, "route", ticket=ticket, piece=piece, is_last=at + _PIECE >= len(body))
    return ranks


def _rank_here(home: Home, config: Config, question: Question) -> list[dict[str, Any]]:
    router, heard = Router(), ask_nodes(home, config)
    for name in (LOCAL, *config.nodes):
        router.trails[name] = trail = Trail()
        trail.hear(heard.get(name) or Warmth(unknown="only the daemon follows a vLLM node; run `ds4ctl up`"))
    return [rank.to_json() for rank in router.rank(question, time.monotonic())]


def ask_nodes(home: Home, config: Config) -> dict[str, Warmth]:
    """This node and every other that runs ds4ctl, all at once."""
    peers = ds4_peers(config.nodes)

    async def ask() -> list[Warmth]:
        return await asyncio.gather(asyncio.to_thread(own_warmth, home), *map(warmth_stream.ask, peers))

    return dict(zip([LOCAL, *(peer.name for peer in peers)], asyncio.run(ask()), strict=True))


def own_warmth(home: Home) -> Warmth:
    try:
        return updated(None, json.dumps(client.call(home, "warmth", once=True)).encode()) or Warmth()
    except NotRunning:
        return _unattended(home)
    except Failed as error:
        return Warmth(unknown=error.message)


def stream_warmth(home: Home, send: Callable[[object], None]) -> None:
    """Each heartbeat is a write, so this ends soon after its reader has gone."""
    while True:
        with suppress(NotRunning):
            client.call(home, "warmth", send)
        send(changes(None, _unattended(home)))
        time.sleep(HEARTBEAT_SECONDS / 2)


def _unattended(home: Home) -> Warmth:
    # Imported late, since it loads most of the daemon.
    from ds4ctl.daemon.routing.warmth import unattended

    return unattended(home)
