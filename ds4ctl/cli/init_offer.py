"""What `ds4ctl init` offers when no model is named: those of the ds4 installs that are already here."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from ds4ctl.cli.output import say
from ds4ctl.config.installs import Install
from ds4ctl.config.settings import SourceSettings
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import BadInput
from ds4ctl.text import one_line
from ds4ctl.units import format_size

HOW_TO_GET_A_MODEL = f"""\
If you have no model yet, ds4's own script downloads one (ds4f-q2 is 81 GB, for 96 GB of memory or more):
  git clone {SourceSettings.repo} && cd ds4
  ./download_model.sh ds4f-q2     # with no argument, it lists the other models
  ds4ctl init --model ds4flash.gguf"""
_NAME_THE_MODEL = "Name the model to serve: `ds4ctl init --model FILE`."
_PRUNED = "ds4ctl's governor will prune it, deleting checkpoints to keep it within the budget"


def pruning_notice(cache: Path) -> str:
    return f"The cache {one_line(str(cache))} stays where it is, but {_PRUNED}."


def ask_which(installs: Sequence[Install], *, offer_cache: bool) -> tuple[Path, Path | None]:
    """The model and the cache that the user picks."""
    say("Found these models. Nothing will be moved or copied.")
    for number, install in enumerate(installs, start=1):
        say(f"  {number}. {_describe(install)}")
    number = click.prompt("Serve which one (0 for none)", type=click.IntRange(0, len(installs)), default=1)
    if not number:
        raise BadInput(_NAME_THE_MODEL, HOW_TO_GET_A_MODEL)
    install = installs[number - 1]
    if not (install.cache and offer_cache):
        return install.model, None
    say(f"{install.kind} has a cache in {one_line(str(install.cache))}. If you use it, {_PRUNED}.")
    return install.model, install.cache if click.confirm("Use that cache too?", default=False) else None


def no_model(installs: Sequence[Install], command: Sequence[str], *, offer_cache: bool) -> BadInput:
    """A script gets no guess, since the model that it serves must not depend on what else is installed."""
    lines = []
    for install in installs:
        adopt = [*command, "--model", str(install.model)]
        lines += [f"Found {_describe(install)}. To serve it from there:", f"  {shlex.join(adopt)}"]
        if install.cache and offer_cache:
            lines.append(f"To use its cache too ({_PRUNED}):")
            lines.append(f"  {shlex.join([*adopt, '--cache-dir', str(install.cache)])}")
    return BadInput(_NAME_THE_MODEL, "\n".join(lines) or HOW_TO_GET_A_MODEL)


def _describe(install: Install) -> str:
    state = "not a whole GGUF" if check_model(install.model) else format_size(install.model.stat().st_size)
    return one_line(f"{install.model.name} ({state}), from {install.kind} in {install.folder}")
