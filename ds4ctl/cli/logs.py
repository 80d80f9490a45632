"""`logs`. It reads files, so it works with no daemon."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ds4ctl.cli.options import current_home, follow_option, home_option, json_option
from ds4ctl.cli.output import print_json, say
from ds4ctl.ds4.log.reader import Tail, last_lines
from ds4ctl.errors import Failed
from ds4ctl.server.logs import run_logs

_POLL_SECONDS = 0.1


@click.command()
@click.option(
    "-n", "--lines", "count", default=100, show_default=True, type=click.IntRange(0), help="Last N lines."
)
@click.option("--daemon", "of_daemon", is_flag=True, help="The daemon's own log instead.")
@follow_option
@json_option
@home_option
def logs(count: int, of_daemon: bool, follow: bool, as_json: bool) -> None:
    """Show the server's log, across restarts.

    \b
    Example:
      ds4ctl logs -f
    """
    home = current_home()
    paths = list(filter(Path.exists, [home.daemon_log])) if of_daemon else run_logs(home.logs)
    if not paths:
        raise Failed(f"There is no log in {home.logs} yet.", "It begins with the first `ds4ctl up`.")
    tail = Tail(paths[-1])
    lines = tail.skip_to_end(count) if follow else last_lines(paths[-1], count)
    for path in reversed(paths[:-1]):
        lines = last_lines(path, count - len(lines)) + lines
    if as_json and not follow:
        print_json(lines)
        return
    for source in (lines, _new_lines(tail, None if of_daemon else home.logs) if follow else ()):
        for line in source:
            say(json.dumps(line) if as_json else line)


def _new_lines(tail: Tail, folder: Path | None) -> Iterator[str]:
    while True:
        newer = [path for path in run_logs(folder) if path > tail.path] if folder else []
        yield from tail.read(final=bool(newer))
        if tail.at_end and newer:
            tail.close()
            tail = Tail(newer[0])
        elif tail.at_end:
            time.sleep(_POLL_SECONDS)
