"""The commands as the manual shows them. `make docs` runs this to write the generated pages."""

import inspect
import re
import shlex
from collections import Counter
from pathlib import Path

import click

from ds4ctl.cli.commands import GROUPS, SUMMARIES, cli
from tests.support.client_tables import with_client_tables
from tests.support.diagrams import with_diagrams

ROOT = Path(__file__).parent.parent.parent
PAGE = ROOT / "docs/commands.md"
ARCHITECTURE = ROOT / "docs/architecture.md"
CLIENTS = ROOT / "docs/clients.md"
# Options whose flags and help are the same in this many commands are explained once.
_SHARED_FROM = 2
_RANGE = re.compile(r"(; )?(\d+<=)?x[<>]=\d+")
_EVERYWHERE = ("as_json", "node", "home")
_OPENING = """\
# Commands

<!-- Written by `make docs` from the commands' help. Edit that, not this page. -->

`ds4ctl COMMAND --help` adds details and examples, and `ds4ctl --version` prints the version.

## Shared options

- `--home DIR`: The [folder](settings.md#where-things-are) for the config and all state.
- `--node NAME`: Run the command on [another node](fleet.md#running-a-command-on-one-node).
  It is not for {no_node}.
- `--json`: Print JSON. Sizes are bytes, times are Unix seconds, and what is unknown is null.
  It is not for {no_json}.

These options go with the commands that name them below.

{shared}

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


def _options(context):
    """The flags and the help of each option, other than those that nearly every command has."""
    return [
        option.get_help_record(context)
        for option in context.command.params
        if isinstance(option, click.Option) and not option.hidden and option.name not in _EVERYWHERE
    ]


def _name(context):
    return context.command_path.removeprefix("ds4ctl ")


def _long_flag(flags):
    return flags.split(", ")[-1].split()[0]


def _item(flags, text):
    """The ranges of numbers are left to --help."""
    text = _RANGE.sub("", " ".join(text.split())).removesuffix(" []")
    text = re.sub(r"\. \[(.*)\]$", r" (\1).", text.replace("[; ", "["))
    return f"- `{flags.replace('INTEGER RANGE', 'N')}`: {text}"


def _entry(context, shared):
    command, options = context.command, _options(context)
    arguments = [p.make_metavar(context) for p in command.params if isinstance(p, click.Argument)]
    summary = description_and_example(command)[0].partition("\n\n")[0]
    named = [f"[{_long_flag(flags)}]" for flags, text in options if (flags, text) in shared]
    yield _item(" ".join([_name(context), *arguments, *named]), summary)
    yield from (f"  {_item(*option)}" for option in options if option not in shared)


def _runs_alone(context):
    return not isinstance(context.command, click.Group) or context.command.invoke_without_command


def _commands_without(option):
    """A group is named in place of its commands if none of them has the option."""

    def names(context):
        inside = [inner for inner in walk(context) if _runs_alone(inner)]
        lacking = [inner for inner in inside if all(p.name != option for p in inner.command.params)]
        return [context] if lacking == inside else lacking

    return ", ".join(f"`{_name(found)}`" for name in SUMMARIES for found in names(child(root(), name)))


def render():
    uses = Counter(option for context in walk(root()) for option in _options(context))
    # Of the options with one name, only the commonest is shared.
    commonest = {_long_flag(option[0]): option for option, _ in reversed(uses.most_common())}
    shared = sorted(option for option in commonest.values() if uses[option] >= _SHARED_FROM)
    opening = _OPENING.format(
        shared="\n".join(_item(*option) for option in shared),
        no_node=_commands_without("node"),
        no_json=_commands_without("as_json"),
    )
    blocks = [opening.strip()]
    for heading, group in GROUPS.items():
        contexts = filter(_runs_alone, (inner for name in group for inner in walk(child(root(), name))))
        blocks += [f"## {heading}", "\n".join(line for inner in contexts for line in _entry(inner, shared))]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    CLIENTS.write_text(with_client_tables(CLIENTS.read_text(encoding="utf-8")), encoding="utf-8")
    ARCHITECTURE.write_text(with_diagrams(ARCHITECTURE.read_text(encoding="utf-8")), encoding="utf-8")
