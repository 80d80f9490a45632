"""`logs` and `events`. Both read files, so they work with no daemon."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import click

from ds4ctl.cache.ledger.describe import describe_event
from ds4ctl.cache.ledger.events import KINDS, Event
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_json, say
from ds4ctl.ds4.log.reader import Tail, last_lines
from ds4ctl.errors import Failed
from ds4ctl.server.logs import run_logs
from ds4ctl.text import one_line

_POLL_SECONDS = 0.1

follow_option = click.option(
    "-f", "--follow", is_flag=True, help="Keep printing; JSON is then one value a line."
)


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
    paths = [home.daemon_log] * home.daemon_log.exists() if of_daemon else run_logs(home.logs)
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


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(0), help="Last N events.  [default: 50; with --json, 10000]"
)
@click.option(
    "-k", "--kind", "kinds", multiple=True, type=click.Choice(KINDS), metavar="KIND", help="Only this kind."
)
@follow_option
@json_option
@home_option
def events(limit: int | None, kinds: tuple[str, ...], follow: bool, as_json: bool) -> None:
    """Show the ledger: requests, stores, hits, evictions, excursions, restarts.

    \b
    Example:
      ds4ctl events -f -k eviction -k excursion
    """
    database = current_home().database
    if limit is None:
        limit = 10_000 if as_json and not follow else 50
    with open_ledger(database) as history:
        seen = history.last_id()
        found = history.events(limit, kinds)
    if as_json and not follow:
        print_json([event.to_json() for event in found])
        return
    while True:
        for event in found:
            say(json.dumps(event.to_json()) if as_json else event_line(event))
            seen = max(seen, event.id or 0)
        if not follow:
            return
        time.sleep(_POLL_SECONDS)
        with open_ledger(database) as history:
            # Ids start over in a database that replaced a damaged one.
            seen = min(seen, history.last_id())
            found = history.events(kinds=kinds, after=seen)


def event_line(event: Event) -> str:
    when = time.strftime("%m-%d %H:%M:%S", time.localtime(event.time))
    return f"{when}  {event.kind:<15} {one_line(describe_event(event.to_json()))}"
