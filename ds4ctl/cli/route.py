"""`route`, and the hidden command by which one node hears from another."""

import asyncio
import base64
import json
import os
import time
from contextlib import suppress
from typing import Any

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_json, print_table
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.daemon import client
from ds4ctl.errors import BadInput, Failed, NotRunning
from ds4ctl.fleet import warmth_stream
from ds4ctl.fleet.peers import LOCAL, ds4_peers
from ds4ctl.fleet.router import Router
from ds4ctl.fleet.router_memory import Trail
from ds4ctl.fleet.router_request import Question
from ds4ctl.fleet.warmth import HEARTBEAT_SECONDS, Warmth, changes, updated
from ds4ctl.home import Home
from ds4ctl.prompt import source
from ds4ctl.prompt.rawjson import MAX_BYTES
from ds4ctl.units import KIB, MIB

_PIECE = 512 * KIB


@click.command()
@click.argument("request")
@json_option
@home_option
def route(request: str, as_json: bool) -> None:
    """Rank the nodes by how much of a request each could reuse.

    REQUEST is a file with the body, or - for stdin. This is a dry run: no node serves it.

    \b
    Example:
      ds4ctl route request.json
    """
    home = current_home()
    config = load_config(home.config)
    with source.opened(request) as text:
        if len(text) > MAX_BYTES:
            raise BadInput(f"{request} is over {MAX_BYTES // MIB} MiB, which is the server's limit.")
        body = source.as_sent(text[:])
    if (question := Question(body)).problem:
        raise question.problem
    ranks = _ask_daemon(home, body) or _rank_here(home, config, question)
    if as_json:
        print_json(ranks)
        return
    rows = [
        (
            rank["name"],
            f"{'~' * rank['estimate']}{rank['reusable_tokens']:,}",
            f"{rank['score']:,.0f}",
            "n/a" if rank["load"] is None else str(rank["load"]),
            rank["explanation"],
        )
        for rank in ranks
    ]
    print_table(("NODE", "REUSABLE", "SCORE", "LOAD", "WHY"), rows, right=("REUSABLE", "SCORE", "LOAD"))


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
        return await asyncio.gather(asyncio.to_thread(_own_warmth, home), *map(warmth_stream.ask, peers))

    return dict(zip([LOCAL, *(peer.name for peer in peers)], asyncio.run(ask()), strict=True))


def _own_warmth(home: Home) -> Warmth:
    try:
        return updated(None, json.dumps(client.call(home, "warmth", once=True)).encode()) or Warmth()
    except NotRunning:
        return _unattended(home)
    except Failed as error:
        return Warmth(unknown=error.message)


def _unattended(home: Home) -> Warmth:
    from ds4ctl.daemon.warmth import unattended

    return unattended(home)


@click.command(hidden=True)
@click.option("--follow", is_flag=True, help="Go on printing changes.")
@home_option
def warmth(follow: bool) -> None:
    """Print this node's health, load and checkpoint digests, for a router. The format is internal.

    \b
    Example:
      ds4ctl warmth --follow
    """
    home = current_home()

    def send(message: object) -> None:
        click.echo(json.dumps(message))

    if not follow:
        return send(changes(None, _own_warmth(home)))
    # Each heartbeat is a write, so this ends soon after its reader has gone.
    while True:
        with suppress(NotRunning):
            client.call(home, "warmth", send)
        send(changes(None, _unattended(home)))
        time.sleep(HEARTBEAT_SECONDS / 2)
