"""`route`, and the hidden command by which one node reports to another."""

import json

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_json, print_table
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput
from ds4ctl.prompt import source
from ds4ctl.prompt.rawjson import MAX_BYTES
from ds4ctl.queries.ranking import own_report, rank_nodes, stream_reports
from ds4ctl.routing.node_report import encode_delta
from ds4ctl.units import MIB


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
        if len(text) > MAX_BYTES:
            raise BadInput(f"{request} is over {MAX_BYTES // MIB} MiB, which is the server's limit.")
        body = source.as_sent(text[:])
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
        send(encode_delta(None, own_report(home)))
