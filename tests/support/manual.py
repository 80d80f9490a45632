"""The commands as the manual shows them. `make docs` runs this to write the generated pages."""

import inspect
import re
import shlex
from pathlib import Path

import click

from ds4ctl.cli.commands import GROUPS, SUMMARIES, cli
from tests.support.client_tables import with_client_tables
from tests.support.diagrams import with_diagrams

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs/commands.md"
ARCHITECTURE = ROOT / "docs/architecture.md"
CLIENTS = ROOT / "docs/clients.md"
_SHARED = ("as_json", "node", "home")
_OPENING = """\
# Commands

<!-- Written by `make docs` from the commands' help. Edit that, not this page. -->

`ds4ctl COMMAND --help` prints the same text, and `ds4ctl --version` the version.

| Shared option | Meaning |
|---|---|
| `--home DIR` | The folder for the config and all state; see [Settings](settings.md#where-things-are) |
| `--node NAME` | Run the command on [another node](fleet.md#running-a-command-on-one-node) |
| `--json` | Print JSON. Sizes are bytes, times are Unix seconds, and what is unknown is null. |

Results go to stdout, and progress and errors to stderr. Only the dashboard uses colour, and `NO_COLOR` turns
that off.

## Exit codes

| Code | Means |
|---|---|
| 0 | Done, whatever the findings or the server's state. Also when the reader of a pipe leaves. |
| 1 | Failed, as when `up` meets a server that will not start |
| 2 | Bad usage, config or input |
| 3 | The daemon is not running |
| 4 | Refused by a guard rail; nothing changed |
| 130 | Interrupted by Ctrl-C |
"""


def root():
    return click.Context(cli, info_name="ds4ctl", **cli.context_settings)


def child(context, name):
    command = context.command.get_command(context, name)
    return command and click.Context(command, context, name, **command.context_settings)


def walk(context):
    """The command and all that are listed under it."""
    yield context
    if isinstance(context.command, click.Group):
        for name in context.command.list_commands(context):
            if not (inner := child(context, name)).command.hidden:
                yield from walk(inner)


def description_and_example(command):
    description, _, example = inspect.cleandoc(command.help).partition("\b\nExample:\n")
    return description.strip(), [line.strip() for line in example.splitlines()]


def invocations(line):
    """The arguments of each ds4ctl in a line of shell."""
    for found in re.finditer(r"(?:^|[|&;(]|\$ ) *ds4ctl(?= |$)([^|&;()<>#]*)", line):
        yield shlex.split(found[1])


def parse(words):
    """Raises what click would, and runs nothing. Returns the command's path."""
    context = cli.make_context("ds4ctl", list(words))
    while isinstance(context.command, click.Group) and (rest := context._protected_args + context.args):
        name, command, rest = context.command.resolve_command(context, rest)
        context = command.make_context(name, rest, context)
    return context.command_path


def _section(context):
    command = context.command
    description, example = description_and_example(command)
    options = [p for p in command.get_params(context) if isinstance(p, click.Option) and not p.hidden]
    records = {
        option.name: option.get_help_record(context) for option in options if "--help" not in option.opts
    }
    own = [record for name, record in records.items() if name not in _SHARED]
    arguments = [p.make_metavar(context) for p in command.params if isinstance(p, click.Argument)]
    shared = [f"[{records[name][0]}]" for name in _SHARED if name in records]
    usage = " ".join([context.command_path, *arguments, *["[OPTIONS]"] * bool(own), *shared])
    yield f"### `{context.command_path.removeprefix('ds4ctl ')}`"
    if not isinstance(command, click.Group) or command.invoke_without_command:
        yield f"`{usage}`"
    yield description
    if own:
        rows = [(f"`{flags}`", " ".join(text.split())) for flags, text in own]
        lines = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows)
        yield "\n".join(["| Option | Meaning |", "|---|---|", *lines])
    yield "\n".join(["```sh", *example, "```"])


def render():
    index = (f"| [`{name}`](#{name}) | {summary} |" for name, summary in SUMMARIES.items())
    blocks = [_OPENING.strip(), "## All commands", "\n".join(["| Command | Does |", "|---|---|", *index])]
    for heading, group in GROUPS.items():
        blocks.append(f"## {heading}")
        blocks += [
            block for name in group for inner in walk(child(root(), name)) for block in _section(inner)
        ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    CLIENTS.write_text(with_client_tables(CLIENTS.read_text(encoding="utf-8")), encoding="utf-8")
    ARCHITECTURE.write_text(with_diagrams(ARCHITECTURE.read_text(encoding="utf-8")), encoding="utf-8")
