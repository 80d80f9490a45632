"""`report`: what any ds4-server log adds up to, and why its turns were slow."""

import gc
import io
import os
import re
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import islice
from typing import cast

import click

from ds4ctl.api.events import EngineErrorEvent, Event
from ds4ctl.cache.ledger.event_builder import EventBuilder
from ds4ctl.cli.findings import markdown_option, print_findings, refuse_together
from ds4ctl.cli.options import home_option, json_option
from ds4ctl.cli.output import note, print_fields, print_json, say
from ds4ctl.cli.totals import totals_fields
from ds4ctl.doctor.analyzer import Analyzer
from ds4ctl.doctor.bug_report import as_markdown, scrub
from ds4ctl.doctor.failures import overheard
from ds4ctl.doctor.finding import Finding, Setup
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import read_lines
from ds4ctl.ds4.log.records import Engine, NonServerLine, Record
from ds4ctl.errors import BadInput
from ds4ctl.units import MIB

# Each stage runs long enough to stay in the processor's cache, and a batch still takes under 2 MiB.
_BATCH = 2048
_DEVICE = re.compile(r"(?:\w+ backend initialized on|Metal device) (.{1,100})")


@dataclass(frozen=True)
class _Report:
    totals: dict[str, int]
    findings: list[Finding]
    setup: Setup
    device: str | None
    server_lines: int
    other_lines: int


@click.command()
@click.argument("log")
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
    gc.set_threshold(8 * _BATCH)  # A batch is then gone before the collector looks at it.
    try:
        with cast(io.BufferedReader, sys.stdin.buffer) if log == "-" else open(log, "rb") as source:
            result = _read(source)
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
        print_json({"totals": result.totals, "findings": [*map(asdict, result.findings)], "lines": lines})
    elif markdown:
        say(as_markdown(_facts(result), result.findings, verdict))
    else:
        counts = f"{result.server_lines:,} from the server, {result.other_lines:,} others"
        print_fields([*totals_fields(result.totals), ("Lines", counts)])
        print_findings(result.findings, verdict)


def _read(source: io.BufferedReader) -> _Report:
    written = os.fstat(source.fileno()).st_mtime if source.seekable() else time.time()
    parser, event_builder, analyzer = LogParser(written), EventBuilder(may_have_gaps=True), Analyzer()
    records, device = parser.parse(read_lines(source)), None
    kinds: Counter[type] = Counter()
    while batch := list(islice(records, _BATCH)):
        engine_lines, other_lines = kinds[Engine], kinds[NonServerLine]
        kinds.update(map(type, batch))
        analyzer.fold(
            _events_among_others(event_builder, batch)
            if kinds[NonServerLine] > other_lines
            else event_builder.fold(batch)
        )
        if kinds[Engine] > engine_lines:
            named = (_DEVICE.match(record.text) for record in batch if isinstance(record, Engine))
            device = next((match[1] for match in named if match), device)
    analyzer.fold(event_builder.end_run())
    analyzer.finish()
    findings, others = analyzer.findings(stamp=parser.stamp_format, undated=written), kinds[NonServerLine]
    return _Report(
        asdict(event_builder.totals), findings, analyzer.setup, device, kinds.total() - others, others
    )


def _events_among_others(event_builder: EventBuilder, batch: list[Record]) -> list[Event]:
    """The GPU's runtime, the kernel and systemd may have the last word on the server."""
    events, start = [], 0
    for at, record in enumerate(batch):
        if type(record) is NonServerLine and (message := overheard(record.text)):
            events += event_builder.fold(batch[start:at])
            events.append(EngineErrorEvent(time=record.time, message=message))
            start = at
    return events + event_builder.fold(batch[start:])


def _facts(result: _Report) -> list[tuple[str, str | None]]:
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
        *totals_fields(result.totals),
    ]
