"""The `cancel` command."""

import click

from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import say
from ds4ctl.control.client import call
from ds4ctl.control.messages import CancelRequest


@click.command()
@click.argument("request_id", metavar="ID")
@home_option
def cancel(request_id: str) -> None:
    """End a request that waits or runs. Its client gets an error, and is told not to retry.

    `status` shows each request's ID.

    \b
    Example:
      ds4ctl cancel 3f9a61c07b2e
    """
    client = call(current_home(), CancelRequest(request_id.strip().lower()))
    say(f"Cancelled the request from {client or 'a client with no name'}.")
