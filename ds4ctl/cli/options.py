"""Options that many commands share."""

from pathlib import Path

import click

from ds4ctl.home import Home

_HOME = "ds4ctl.home"


def _remember_home(context: click.Context, _parameter: click.Parameter, folder: str | None) -> None:
    if folder:
        context.meta[_HOME] = folder


# Accepted before or after the command's name; the command reads it with current_home().
home_option = click.option(
    "--home",
    metavar="DIR",
    expose_value=False,
    is_eager=True,
    callback=_remember_home,
    help="Folder for the config and all state (default: DS4CTL_HOME, else XDG folders).",
)
# dispatch() takes a command for another node away before it is parsed, so only `local` gets this far.
node_option = click.option(
    "--node", metavar="NAME", expose_value=False, help="Run this on another node of the fleet."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
follow_option = click.option(
    "-f", "--follow", is_flag=True, help="Keep printing; JSON is then one value a line."
)
yes_option = click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Let other weights or another format take over the cache.dir that you named.",
)
dir_option = click.option(
    "--dir",
    "directory",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Any cache directory, instead of this node's.",
)


def current_home() -> Home:
    return Home.find(click.get_current_context().meta.get(_HOME))
