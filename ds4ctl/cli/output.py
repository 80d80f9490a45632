"""Printing. Results go to stdout and progress to stderr, both stripped of terminal escapes."""

import json
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import click
import msgspec

from ds4ctl.text import one_line, plain


def say(text: str = "") -> None:
    click.echo(plain(text))


def note(text: str) -> None:
    # A reader that leaves must not call an update off, or replace an error's exit code.
    with suppress(OSError):
        click.echo(plain(text), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_fields(fields: Sequence[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in fields) + 2
    for label, value in fields:
        say(label.ljust(width) + value.replace("\n", "\n" + " " * width))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], right: Container[str] = ()) -> None:
    """Columns whose heading is in `right` are aligned as numbers."""
    table = [list(headings), *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = zip(headings, row, widths, strict=True)
        say("  ".join(c.rjust(w) if heading in right else c.ljust(w) for heading, c, w in cells).rstrip())
