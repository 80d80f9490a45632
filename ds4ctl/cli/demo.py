"""`demo`."""

import math
import sys

import click
from msgspec.structs import asdict

from ds4ctl.cli.dashboard import has_terminal
from ds4ctl.cli.options import home_option, json_option
from ds4ctl.cli.output import note, print_fields, print_json
from ds4ctl.cli.status import status_fields
from ds4ctl.demo.run import Demo

_HEADLESS_SECONDS = 10


@click.command()
@click.option("--headless", is_flag=True, help="Print the final status instead of opening the dashboard.")
@click.option(
    "--seconds",
    type=float,
    metavar="N",
    help=f"End after N seconds of traffic (default: {_HEADLESS_SECONDS} if headless, else on `q`).",
)
@json_option
@home_option
def demo(headless: bool, seconds: float | None, as_json: bool) -> None:
    """Watch ds4ctl run a simulated server. Needs no model, GPU, compiler or network.

    It works in a temporary home, whatever --home says, and leaves nothing behind. With --json or with no
    terminal it runs headless.

    \b
    Example:
      ds4ctl demo
      ds4ctl demo --headless --seconds 15 --json
    """
    if seconds is not None and not 0 <= seconds < math.inf:
        raise click.BadParameter("give a number of seconds, 0 or more.", param_hint="--seconds")
    headless = headless or as_json or not has_terminal()
    if headless and seconds is None:
        seconds = _HEADLESS_SECONDS
    note(f"Starting a simulated server{f', for {seconds:g} s without the dashboard' if headless else ''}.")
    with Demo(seconds, note if headless else lambda _line: None) as running:
        if headless:
            running.wait()
        else:
            _watch(running)
        status = None if running.signal or not headless else running.final_status()
    if running.signal:
        sys.exit(128 + running.signal)
    if status and as_json:
        print_json({"simulated": True, **asdict(status)})
    elif status:
        print_fields([("Simulated", "no model ran"), *status_fields(status)])


def _watch(running: Demo) -> None:
    from ds4ctl.tui.app import Dashboard
    from ds4ctl.tui.feeds.daemon import DaemonFeed
    from ds4ctl.tui.session import Session
    from ds4ctl.tui.terminal import run_dashboard

    feed = DaemonFeed(running.home, "two agents, one small cache")
    app = Dashboard(Session(feed, simulated=True, caption=lambda: running.caption))
    caught = run_dashboard(app, running.is_over, running.close)
    running.note_signal(caught)
    running.raise_failure()
