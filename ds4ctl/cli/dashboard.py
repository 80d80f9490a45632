"""`tui`."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import click

from ds4ctl.cli.options import current_home, dir_option, home_option
from ds4ctl.config.settings import NodeSettings
from ds4ctl.errors import BadInput, Failed


def has_terminal() -> bool:
    """The dashboard reads keys from stdin and draws on stderr. Whoever redirects stdout expects text."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


@click.command()
@dir_option
@click.option("--log", type=click.Path(path_type=Path), metavar="FILE", help="Any server's log.")
@click.option("--readonly", is_flag=True, help="Leave out every action that changes something.")
@home_option
def tui(directory: Path | None, log: Path | None, readonly: bool) -> None:
    """Open the live dashboard. `q` quits, and leaves the server running.

    With --dir or --log it watches a server that someone else runs, and changes nothing.

    \b
    Example:
      ds4ctl tui
      ds4ctl tui --dir ~/ds4-kv --log ~/ds4-server.log
    """
    from ds4ctl.config.load import load_config
    from ds4ctl.tui.app import Dashboard
    from ds4ctl.tui.feeds.daemon import DaemonFeed
    from ds4ctl.tui.feeds.feed import Feed
    from ds4ctl.tui.session import Session
    from ds4ctl.tui.terminal import run_dashboard

    feed: Feed
    nodes: Mapping[str, NodeSettings] = {}
    if directory or log:
        from ds4ctl.tui.feeds.standalone import StandaloneFeed

        feed = StandaloneFeed.checked(directory, log)
    else:
        home = current_home()
        feed = DaemonFeed(home, f"{os.uname().nodename}: {home.state}")
        # A daemon runs on under a broken config, and the dashboard is where to see that.
        with suppress(Failed):
            nodes = load_config(home.config).nodes
    if not has_terminal():
        raise BadInput(
            "The dashboard needs a terminal.",
            "Over ssh, add -t. In a script, use `ds4ctl status --json` or `ds4ctl events -f`.",
        )
    if caught := run_dashboard(Dashboard(Session(feed, readonly=readonly, nodes=nodes))):
        sys.exit(128 + caught)
