"""`report`: why the turns of any ds4-server log were slow. `doctor` prints its findings the same way."""

import io
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import cast

import click

from ds4ctl.api.findings import ClosedFinding, Finding
from ds4ctl.cli import completers
from ds4ctl.cli.options import home_option, json_option, refuse_together
from ds4ctl.cli.output import for_this_home, note, print_fields, print_json, say
from ds4ctl.cli.status import totals_fields
from ds4ctl.cli.usage import time_fields
from ds4ctl.doctor.bug_report import as_markdown, scrub
from ds4ctl.doctor.pipeline import LogReport, analyze_log
from ds4ctl.ds4.log.reader import read_lines
from ds4ctl.errors import BadInput
from ds4ctl.text import one_line
from ds4ctl.units import MIB, format_duration

markdown_option = click.option(
    "--markdown", is_flag=True, help="Print a bug report with no prompt text, user names or secrets."
)
_WIDEST = 110


@click.command()
@click.argument("log", shell_complete=completers.files)
@markdown_option
@json_option
@home_option
def report(log: str, markdown: bool, as_json: bool) -> None:
    """Say why turns were slow, from any ds4-server log. LOG may be gzipped, or - for stdin.

    \b
    Example:
      journalctl -u ds4 | ds4ctl report -
      ds4ctl report server.log.gz --markdown > bug.md
    """
    refuse_together(markdown=markdown, json=as_json)
    try:
        with cast(io.BufferedReader, sys.stdin.buffer) if log == "-" else open(log, "rb") as source:
            written_at = os.fstat(source.fileno()).st_mtime if source.seekable() else time.time()
            result = analyze_log(read_lines(source), written_at)
    except OSError as error:
        raise BadInput(
            f"Cannot read {log}: {error.strerror}.", "Name a ds4-server log, or - for stdin."
        ) from error
    except ValueError as error:
        raise BadInput(
            f"Cannot read {log}: {error}.", "Unpack what is left with `zcat`, and pipe it in."
        ) from error
    verdict = "No findings."
    if not result.server_lines and not result.findings:
        note(f"No ds4-server lines in {log}. The server logs to stderr, so capture it with 2>FILE.")
        verdict = "There is nothing to judge: the log has no ds4-server lines."
    if as_json:
        lines = {"server": result.server_lines, "other": result.other_lines}
        print_json(
            {"totals": result.totals, "usage": result.usage, "findings": result.findings, "lines": lines}
        )
    elif markdown:
        say(as_markdown(_facts(result), result.findings, verdict))
    else:
        counts = f"{result.server_lines:,} from the server, {result.other_lines:,} others"
        print_fields([*_time_fields(result), *totals_fields(result.totals), ("Lines", counts)])
        print_findings(result.findings, verdict)


def _time_fields(result: LogReport) -> list[tuple[str, str]]:
    """The split of the time, and why its lost part is not the sum of the findings' costs."""
    fields, lost = time_fields(result.usage.time), result.usage.lost_seconds
    found = sum(finding.seconds_lost or 0 for finding in result.findings)
    if not fields or abs(lost - found) < max(1, lost / 20):
        return fields
    if lost > found:
        what = "replies that were cut or whose client left, and losses too small for a finding"
        return [*fields, ("  in no finding", f"{format_duration(lost - found)}: {what}")]
    why = "with time that is extrapolated or lies outside requests"
    return [*fields, ("Findings", f"{format_duration(found)} lost, {why}")]


def _facts(result: LogReport) -> list[tuple[str, str | None]]:
    setup = result.setup
    flags = {
        "--ctx": setup.ctx,
        "--kv-disk-space-mb": setup.budget and setup.budget // MIB,
        "--kv-cache-cold-max-tokens": setup.cold_max,
        "--kv-cache-continued-interval-tokens": setup.continued,
        "--batched-session": setup.slots if setup.slots > 1 else None,
    }
    return [
        ("Commit", "n/a: the log does not name it, so add the output of git rev-parse HEAD"),
        ("Backend", setup.backend and scrub(setup.backend)),
        ("Flags", " ".join(f"{flag} {value}" for flag, value in flags.items() if value is not None)),
        ("Hardware", result.device and scrub(result.device)),
        *((label.strip().capitalize(), text) for label, text in _time_fields(result)),
        *totals_fields(result.totals),
    ]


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
