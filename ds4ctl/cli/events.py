"""`events`. It reads the ledger's database, so it works with no daemon."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from itertools import islice

import click

from ds4ctl.api.events import KINDS, Event, ProxiedEvent, RequestEvent, is_step_of_a_turn
from ds4ctl.api.usage import split_time
from ds4ctl.cli.options import current_home, follow_option, home_option, json_option, since_option
from ds4ctl.cli.output import say
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

_POLL_SECONDS = 0.1


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(0), help="Last N events (default: 50; with --json, 10000)."
)
@since_option
@click.option(
    "-k", "--kind", "kinds", multiple=True, type=click.Choice(KINDS), metavar="KIND", help="Only this kind."
)
@follow_option
@json_option
@home_option
def events(
    limit: int | None, since: float | None, kinds: tuple[str, ...], follow: bool, as_json: bool
) -> None:
    """Show the ledger: requests, evictions, excursions, restarts and alerts.

    A turn is one line. --kind and --json also give its misses, hits and stores.
    --since lifts the default limit.

    \b
    Example:
      ds4ctl events --since 1h
      ds4ctl events -f -k eviction -k excursion
    """
    database, shows_steps = current_home().database, bool(kinds or as_json)

    def shown(found: Iterable[Event]) -> Iterator[Event]:
        return (event for event in found if shows_steps or not is_step_of_a_turn(event))

    if limit is None and since is None:
        limit = 10_000 if as_json and not follow else 50
    with open_ledger(database) as ledger:
        seen = ledger.last_id()
        found = shown(ledger.between(0, seen, kinds, since, newest_first=limit is not None))
        if limit is not None:
            found = reversed(list(islice(found, min(limit, seen))))
        if as_json and not follow:
            _print_list(found)
        else:
            _print_lines(found, as_json)
    while follow:
        time.sleep(_POLL_SECONDS)
        with open_ledger(database) as ledger:
            # Ids start over in a database that replaced a damaged one, and then nothing lies between these.
            before, seen = seen, ledger.last_id()
            news = list(shown(ledger.between(before, seen, kinds)))
        _print_lines(news, as_json)


def _print_lines(found: Iterable[Event], as_json: bool) -> None:
    for event in found:
        say(json.dumps(event.to_json()) if as_json else event_line(event))


def _print_list(found: Iterable[Event]) -> None:
    """One event at a time, since a whole ledger would take gigabytes of memory."""
    opening = "["
    for event in found:
        say(opening + json.dumps(event.to_json()))
        opening = ","
    say("[]" if opening == "[" else "]")


def event_line(event: Event) -> str:
    when = time.strftime("%m-%d %H:%M:%S", time.localtime(event.time))
    text = event.describe()
    if isinstance(event, RequestEvent):
        text += f"; {event.output_tokens or 0:,} out"
        # The server may work on after its client has left, and a server that died has logged no time.
        whole = min(split_time(event).whole, event.total_seconds or math.inf)
        if event.seconds is not None or event.client_left:
            text += f", {format_duration(whole)} in all"
    elif isinstance(event, ProxiedEvent):
        text += f"; {format_duration(event.time - event.started_at)} in all"
    return f"{when}  {event.kind:<15} {one_line(text)}"
