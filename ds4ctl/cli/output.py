"""Printing. Results go to stdout and progress to stderr, both stripped of terminal escapes and passwords."""

import json
import re
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress

import click
import msgspec

from ds4ctl.cli.options import current_home, home_flag
from ds4ctl.text import one_line, plain, without_passwords

_QUOTED = re.compile(r"`[^`]*`")
_PROGRAM = re.compile(r"(?:`|&& )(?:DS4_\w+=\S* )*ds4ctl(?= (?!--home ))")


def say(text: str = "") -> None:
    click.echo(plain(text))


def advise(text: str) -> None:
    """For a result that suggests a command. `say` changes nothing, since it also prints logs and prompts."""
    say(for_this_home(text))


def for_this_home(text: str) -> str:
    """Adds this command's --home to each suggested command, which would reach another node without it."""
    if "ds4ctl " not in text or not click.get_current_context(silent=True):
        return text
    flag = home_flag(current_home())
    return _QUOTED.sub(lambda quoted: _PROGRAM.sub(lambda start: start[0] + flag, quoted[0]), text)


def note(text: str) -> None:
    # A reader that leaves must not call an update off, or replace an error's exit code.
    with suppress(OSError):
        click.echo(plain(for_this_home(text)), err=True)


def print_json(value: object) -> None:
    click.echo(without_passwords(json.dumps(msgspec.to_builtins(value), indent=2)))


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
