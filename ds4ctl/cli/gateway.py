"""`gateway`."""

from pathlib import Path

import click

from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import note
from ds4ctl.config import value_types
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.queries.ranking import ask_nodes
from ds4ctl.routing.gateway import Address, choose_servers, hook, render_config, scorer_address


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
