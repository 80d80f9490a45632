"""Findings on the terminal, for `report` and `doctor`."""

import shutil
import textwrap
from collections.abc import Sequence

import click

from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.cli.output import for_this_home, say
from ds4ctl.errors import BadInput
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

markdown_option = click.option(
    "--markdown", is_flag=True, help="Print a bug report with no prompt text, user names or secrets."
)
_WIDEST = 110


def refuse_together(**chosen: bool) -> None:
    if all(chosen.values()):
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in chosen)
        raise BadInput(f"{flags} do not go together.", "Choose one.")


def print_findings(findings: Sequence[Finding], verdict: str) -> None:
    """`verdict` is printed if there are no findings."""
    if not findings:
        say(f"\n{verdict}")
    for finding in findings:
        cost = finding.seconds_lost
        lost = "cost unknown" if cost is None else f"about {format_duration(cost)} lost"
        say(f"\n{finding.id}: {lost}" + (", which needs no attention" if finding.is_minor else ""))
        _paragraph(finding.summary)
        for line in finding.evidence:
            say(f"  | {one_line(line)}")
        _paragraph(f"Remedy: {for_this_home(finding.remedy)}")


def print_closed(closed: Sequence[ClosedFinding]) -> None:
    for finding in closed:
        say(f"\n{finding.id}: closed")
        _paragraph(finding.reason)


def _paragraph(text: str) -> None:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    lines = textwrap.wrap(text, max(width - 2, 20), break_on_hyphens=False, break_long_words=False)
    say("\n".join(f"  {line}" for line in lines))
