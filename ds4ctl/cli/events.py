"""`events`. It reads the ledger's database, so it works with no daemon."""

import json
import time

import click

from ds4ctl.api.events import KINDS, Event
from ds4ctl.cli.options import current_home, follow_option, home_option, json_option
from ds4ctl.cli.output import print_json, say
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.text import one_line

_POLL_SECONDS = 0.1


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
    with open_ledger(database) as ledger:
        seen = ledger.last_id()
        found = ledger.events(limit, kinds)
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
        with open_ledger(database) as ledger:
            # Ids start over in a database that replaced a damaged one.
            seen = min(seen, ledger.last_id())
            found = ledger.events(kinds=kinds, after=seen)


def event_line(event: Event) -> str:
    when = time.strftime("%m-%d %H:%M:%S", time.localtime(event.time))
    return f"{when}  {event.kind:<15} {one_line(event.describe())}"
