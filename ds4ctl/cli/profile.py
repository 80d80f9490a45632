"""`profile`: what a running daemon is doing, and what it holds."""

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json, print_table, say
from ds4ctl.control.client import call
from ds4ctl.units import format_size


@click.command()
@click.option(
    "--seconds", default=10, show_default=True, type=click.IntRange(0, 3600), help="How long to sample."
)
@json_option
@home_option
def profile(seconds: int, as_json: bool) -> None:
    """Sample the daemon's threads, and show its busiest functions and what it holds.

    \b
    Example:
      ds4ctl profile --seconds 30
    """
    found = call(current_home(), "profile", lambda _line: None, seconds=seconds)
    if as_json:
        print_json(found)
        return
    busy = [f"{t['name']} {t['busy_share']:.1%}" for t in found["threads"] if t["busy_share"]]
    print_fields(
        [
            ("CPU", f"{found['cpu_seconds']:.2f} s in {found['seconds']:.1f} s; {found['samples']} samples"),
            ("Memory", f"{format_size(found['resident_bytes'])}, {found['python_blocks']:,} Python blocks"),
            ("Descriptors", str(found["descriptors"])),
            ("Threads", f"{len(found['threads'])}; busy: {', '.join(busy) or 'none'}"),
            ("Tasks", str(found["tasks"])),
            ("Packages", ", ".join(found["packages"])),
        ]
    )
    if found["functions"]:
        say()
        rows = ([f"{f['own_share']:.1%}", f"{f['total_share']:.1%}", f["name"]] for f in found["functions"])
        print_table(("OWN", "TOTAL", "FUNCTION"), rows, right=("OWN", "TOTAL"))
