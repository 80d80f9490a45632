"""`report`: what any ds4-server log adds up to."""

import io
import os
import sys
import time
from collections import Counter
from dataclasses import asdict
from itertools import islice
from typing import Any, cast

import click

from ds4ctl.cache.chronicle import Chronicle
from ds4ctl.cli.options import home_option, json_option
from ds4ctl.cli.output import note, print_fields, print_json
from ds4ctl.cli.totals import totals_fields
from ds4ctl.ds4.lines import read_lines
from ds4ctl.ds4.log import LogParser
from ds4ctl.ds4.records import Foreign
from ds4ctl.errors import BadInput

_BATCH = 2000


@click.command()
@click.argument("log")
@json_option
@home_option
def report(log: str, as_json: bool) -> None:
    """Add up any ds4-server log. LOG may be gzipped, or - for stdin.

    \b
    Example:
      journalctl -u ds4 | ds4ctl report -
    """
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
    if not result["lines"]["server"]:
        note(f"No ds4-server lines in {log}. The server logs to stderr, so capture it with 2>FILE.")
    if as_json:
        print_json(result)
    else:
        lines = "{server:,} from the server, {other:,} others".format(**result["lines"])
        print_fields([*totals_fields(result["totals"]), ("Lines", lines)])


def _read(source: io.BufferedReader) -> dict[str, Any]:
    written = os.fstat(source.fileno()).st_mtime if source.seekable() else time.time()
    records, chronicle = LogParser(written).parse(read_lines(source)), Chronicle()
    kinds: Counter[type] = Counter()
    while batch := list(islice(records, _BATCH)):
        kinds.update(map(type, batch))
        chronicle.fold(batch)
    lines = {"server": kinds.total() - kinds[Foreign], "other": kinds[Foreign]}
    return {"totals": asdict(chronicle.totals), "lines": lines}
