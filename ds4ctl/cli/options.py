"""Options that many commands share."""

import shlex
import time
from pathlib import Path

import click

from ds4ctl.cli import completers
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.units import parse_duration


def _remember(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value:
        context.meta[f"ds4ctl.{parameter.name}"] = value


def _time_ago(_context: click.Context, _parameter: click.Parameter, age: str | None) -> float | None:
    try:
        return None if age is None else time.time() - parse_duration(age)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


# Accepted before or after the command's name; the command reads it with current_home().
home_option = click.option(
    "--home",
    metavar="DIR",
    expose_value=False,
    is_eager=True,
    callback=_remember,
    shell_complete=completers.folders,
    help="Folder for the config and all state (default: DS4CTL_HOME, else XDG folders).",
)
# dispatch() takes a command for another node away before it is parsed, so only `local` gets this far.
node_option = click.option(
    "--node",
    metavar="NAME",
    expose_value=False,
    callback=_remember,
    shell_complete=completers.nodes,
    help="Run this on another node of the fleet.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
since_option = click.option(
    "--since", metavar="AGE", callback=_time_ago, help="Only the last 7d, 12h or such."
)
follow_option = click.option(
    "-f", "--follow", is_flag=True, help="Keep printing; JSON is then one value a line."
)
yes_option = click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Take over the cache.dir that you named; what it holds is set aside.",
)
dir_option = click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    shell_complete=completers.folders,
    help="Any cache directory, instead of this node's.",
)


def home_flag(home: Home) -> str:
    """What a suggested command needs after `ds4ctl` to reach this home."""
    return "" if home.config == Home.find().config else f" --home {shlex.quote(str(home.state))}"


def current_home() -> Home:
    return Home.find(click.get_current_context().meta.get("ds4ctl.home"))


def refuse_together(**options: bool) -> None:
    """At most one of these may be chosen."""
    if len(chosen := [f"--{name.replace('_', '-')}" for name in options if options[name]]) > 1:
        raise BadInput(f"{' and '.join(chosen)} do not go together.", "Choose one.")
