"""`profile`: a running daemon's CPU use, and what it holds."""

import click

from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json
from ds4ctl.control.client import call
from ds4ctl.control.messages import Profile
from ds4ctl.units import format_size


@click.command()
@click.option(
    "--seconds", default=10, show_default=True, type=click.IntRange(0, 3600), help="How long to measure."
)
@json_option
@home_option
def profile(seconds: int, as_json: bool) -> None:
    """Measure the daemon's CPU use, and show what it holds.

    \b
    Example:
      ds4ctl profile --seconds 30
    """
    found = call(current_home(), Profile(seconds))
    if as_json:
        print_json(found)
        return
    print_fields(
        [
            ("CPU", f"{found.cpu_seconds:.2f} s in {found.seconds:.1f} s"),
            ("Memory", f"{format_size(found.resident_bytes)}, {found.python_blocks:,} Python blocks"),
            ("Descriptors", "n/a" if found.descriptors is None else str(found.descriptors)),
            ("Threads", str(len(found.threads))),
            ("Tasks", str(found.tasks)),
            ("Packages", ", ".join(found.packages)),
        ]
    )
