"""`route` and `gateway`, and the hidden command by which one node reports to another."""

import json
from pathlib import Path

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table
from ds4ctl.config import value_types
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.prompt import source
from ds4ctl.queries.ranking import ask_nodes, own_report, rank_nodes, stream_reports
from ds4ctl.routing.gateway import choose_servers, hook, render_config, scorer_address
from ds4ctl.routing.node_report import encode_report
from ds4ctl.server.addresses import Address


@click.command()
@click.argument("request", type=click.Path(readable=False))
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
        body = source.as_sent(source.whole(text))
    ranks = rank_nodes(home, config, body)
    if as_json:
        print_json(ranks)
        return
    rows = [
        (
            rank.name,
            f"~{rank.reusable_tokens:,}" if rank.estimate else f"{rank.reusable_tokens:,}",
            f"{rank.score:,.0f}",
            "n/a" if rank.load is None else str(rank.load),
            rank.explanation,
        )
        for rank in ranks
    ]
    print_table(("NODE", "REUSABLE", "SCORE", "LOAD", "WHY"), rows, right=("REUSABLE", "SCORE", "LOAD"))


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

    if follow:
        stream_reports(home, send)
    else:
        send(encode_report(own_report(home)))


@click.command()
@click.option(
    "--listen",
    default="127.0.0.1:8080",
    show_default=True,
    metavar="HOST:PORT",
    help="Where clients connect. The gateway has no authentication.",
)
@home_option
def gateway(listen: str) -> None:
    """Print an HAProxy config that sends each request to the warmest node.

    It also writes the Lua hook that the config loads, as gateway.lua in the home.

    \b
    Example:
      ds4ctl gateway > haproxy.cfg && haproxy -f haproxy.cfg
    """
    home, address = current_home(), _address(listen)
    config = load_config(home.config)
    if not config.metrics.listen:
        raise BadInput(
            "The gateway asks the daemon's scorer on metrics.listen, which is not set.",
            "Run `ds4ctl config set metrics.listen 127.0.0.1:9184`, and then this command again.",
        )
    servers = choose_servers(config, ask_nodes(home, config), address, note)
    hook_file = home.state / "gateway.lua"
    scorer = scorer_address(config.metrics.listen)
    text = render_config(address, scorer, hook_file, servers, config.proxy.hold_seconds)
    home.create()
    write_atomically(hook_file, hook())
    click.echo(text, nl=False)


def _address(text: str) -> Address:
    try:
        address: Address = value_types.ADDRESS.check(text, Path())
    except ValueError as error:
        raise BadInput(f"--listen: {error}.") from None
    return address
