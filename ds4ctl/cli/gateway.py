"""`gateway`."""

import socket
from contextlib import suppress
from pathlib import Path

import click

from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import note
from ds4ctl.cli.route import ask_nodes
from ds4ctl.config import kinds
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import NodeSettings
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.fleet.gateway import Address, describe_server, hook, nearby, render_config
from ds4ctl.fleet.peers import LOCAL
from ds4ctl.fleet.warmth import Warmth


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
    heard, servers = ask_nodes(home, config), []
    for name, settings in {LOCAL: NodeSettings(), **config.nodes}.items():
        warmth = heard.get(name, Warmth())
        if warmth.ctx and not warmth.url:
            note(f"{name} is left out: it is a worker, and takes no requests.")
            continue
        # The daemon may not have been told of the setting yet.
        health = config.metrics.listen if name == LOCAL else warmth.listen
        servers.append(server := describe_server(name, settings, warmth.url, health))
        if server.address == nearby(address) or server.health == nearby(address):
            raise BadInput(f"Node {name} has port {address[1]}.", "Choose another with --listen HOST:PORT.")
        if not server.health and not settings.vllm_events:
            fix = (
                f"It is {warmth.unknown}. Print this config again once it is back."
                if warmth.unknown and not warmth.ctx
                else "Set its metrics.listen to an address that this machine reaches."
            )
            note(f"While the scorer is down, HAProxy cannot tell whether {name} is hung. {fix}")
    if not config.nodes:
        note("The config has no [nodes.NAME], so every request goes to this node.")
    hook_file = home.state / "gateway.lua"
    text = render_config(address, _numeric(nearby(config.metrics.listen)), hook_file, servers)
    home.create()
    write_atomically(hook_file, hook())
    click.echo(text, nl=False)


def _address(text: str) -> Address:
    try:
        address: Address = kinds.ADDRESS.check(text, Path())
    except ValueError as error:
        raise BadInput(f"--listen: {error}.") from None
    return address


def _numeric(address: Address) -> Address:
    """HAProxy's Lua cannot look a name up."""
    with suppress(OSError, ValueError):
        return str(socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][4][0]), address[1]
    raise BadInput(f"Cannot look up {address[0]}.", "Give metrics.listen as an IP address and a port.")
