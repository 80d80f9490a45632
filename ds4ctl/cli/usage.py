"""`usage`. It reads the ledger and the files, so it works with no daemon."""

from typing import get_args

import click
from msgspec.structs import asdict

from ds4ctl.api.usage import DiskUse, TimeSplit, UsageRow
from ds4ctl.cli.options import current_home, home_option, json_option, since_option
from ds4ctl.cli.output import print_fields, print_json, print_table, say
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.ledger.usage import GroupBy
from ds4ctl.units import MIB, abbreviated, counted, format_duration, format_share, format_size

_HEADINGS = ("REQUESTS", "UNSERVED", "IN", "CACHED", "OUT", "WAIT", "LOAD", "PREFILL", "DECODE", "LOST")


@click.command()
@since_option
@click.option("--by", type=click.Choice(get_args(GroupBy)), default="day", help="The rows (default: day).")
@json_option
@home_option
def usage(since: float | None, by: GroupBy, as_json: bool) -> None:
    """Show the work done, where the time went, and the disk in use.

    \b
    Example:
      ds4ctl usage --since 7d --by client
    """
    from ds4ctl.queries.disk_use import disk_use  # `report` uses this module, and has no need of it.

    home, rows = current_home(), []
    if home.database.exists():
        with open_ledger(home.database) as ledger:
            rows = ledger.usage(by, since)
    total, disk = UsageRow.total(rows), disk_use(home)
    if as_json:
        print_json({"rows": rows, "total": total, "disk": disk})
        return
    if rows:
        table = [_cells(row.name or "unknown", row) for row in rows]
        print_table((by.upper(), *_HEADINGS), table + [_cells("total", total)] * (len(rows) > 1), _HEADINGS)
    else:
        say("No requests in that time." if since else "No requests yet.")
    say()
    unserved = f"{counted(total.unserved, 'request')} refused or given up before the server began"
    print_fields(
        [*time_fields(total.time), *([("Unserved", unserved)] if total.unserved else []), *_disk_fields(disk)]
    )


def _cells(name: str, row: UsageRow) -> list[str]:
    cached = format_share(row.cached_tokens, row.prompt_tokens)
    tokens = abbreviated(row.prompt_tokens), cached, abbreviated(row.output_tokens)
    return [name, f"{row.requests:,}", f"{row.unserved:,}", *tokens, *map(format_duration, row.time)]


def time_fields(time: TimeSplit) -> list[tuple[str, str]]:
    if not time.whole:
        return []
    parts = {name: seconds for name, seconds in time.parts.items() if seconds}
    fields = [(f"  {name}", _seconds_and_share(seconds, time.whole)) for name, seconds in parts.items()]
    whole = format_duration(time.whole) + ", not counting waits" * (time.waiting is None)
    fields.insert(0, ("Time", f"{whole}; requests that overlap each count"))
    if time.lost:
        fields.append(
            ("Lost", f"{_seconds_and_share(time.lost, time.whole)}, within prefilling and decoding")
        )
    return fields


def _seconds_and_share(seconds: float, whole: float) -> str:
    return f"{format_duration(seconds)} ({format_share(seconds, whole)})"


def _disk_fields(disk: DiskUse) -> list[tuple[str, str]]:
    parts = asdict(disk)
    total = parts.pop("total")
    largest_first = sorted(
        (part for part in parts if parts[part] >= MIB / 10), key=parts.__getitem__, reverse=True
    )
    return [
        ("Disk", format_size(total)),
        *((f"  {part}", format_size(parts[part])) for part in largest_first),
    ]
