"""What `ds4ctl init` offers when no model is named: those that are already here, or else a download."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from ds4ctl.cli.model import pull_model
from ds4ctl.cli.output import note, say
from ds4ctl.config.installs import Install, models_folder
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.models.catalog import KnownModel
from ds4ctl.models.fit import Machine, family_named, fit_known, recommend
from ds4ctl.text import one_line
from ds4ctl.units import format_size

_NAME_THE_MODEL = "Name the model to serve: `ds4ctl init --model FILE`."
_PRUNED = "ds4ctl's governor will prune it, deleting checkpoints to keep it within the budget"


def pruning_notice(cache: Path) -> str:
    return f"The cache {one_line(str(cache))} stays where it is, but {_PRUNED}."


def ask_which(installs: Sequence[Install], *, offer_cache: bool) -> tuple[Path | None, Path | None]:
    """The model and the cache that the user picks."""
    say("Found these models. Nothing will be moved or copied.")
    for number, install in enumerate(installs, start=1):
        say(f"  {number}. {_describe(install)}")
    number = click.prompt("Serve which one (0 for none)", type=click.IntRange(0, len(installs)), default=1)
    if not number:
        return None, None
    install = installs[number - 1]
    if not (install.cache and offer_cache):
        return install.model, None
    say(f"{install.kind} has a cache in {one_line(str(install.cache))}. If you use it, {_PRUNED}.")
    return install.model, install.cache if click.confirm("Use that cache too?", default=False) else None


def is_on_terminal() -> bool:
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))


def fetch_with_consent(home: Home, model: KnownModel, machine: Machine, command: Sequence[str]) -> Path:
    """`command` is this `init`, for the error that says how to do the same in two steps."""
    if (path := models_folder() / model.file_name).is_file():
        return path
    if is_on_terminal():
        say(_describe_known(model))
        for warning in fit_known(model, machine).warnings:
            note(f"Warning: {warning}")
        if click.confirm(f"Download it to {models_folder()}?", default=False):
            return pull_model(home, model.name)
    raise BadInput(f"{model.name} has not been downloaded.", _how_to_fetch(model, command))


def how_to_get_a_model(machine: Machine, command: Sequence[str]) -> str:
    if best := recommend(machine):
        return f"The best model that fits this machine is {best.name}. {_how_to_fetch(best, command)}"
    verdict = "This machine's memory could not be read"
    if machine.memory:
        verdict = f"No known model fits this machine's {format_size(machine.memory.total)} of memory"
    return (
        f"{verdict}. `ds4ctl model ls` lists the models, and `ds4ctl model pull NAME` downloads one. "
        "With a GPU, ds4f-q2 can also be read from an SSD as it runs, which is slower."
    )


def _how_to_fetch(model: KnownModel, command: Sequence[str]) -> str:
    init = shlex.join([*command, "--model", model.name])
    return f"{_describe_known(model)} To get it:\n  ds4ctl model pull {model.name}\n  {init}"


def _describe_known(model: KnownModel) -> str:
    size = f"a download of {format_size(model.size)}" if model.size else "a very large download"
    memory = f", and needs {format_size(model.resident)} of memory" if model.resident else ""
    return f"{model.name} ({family_named(model.family).title}) is {size}{memory}."


def no_model(
    installs: Sequence[Install], machine: Machine, command: Sequence[str], *, offer_cache: bool
) -> BadInput:
    """A script gets no guess, since the model that it serves must not depend on what else is installed."""
    lines = []
    for install in installs:
        adopt = [*command, "--model", str(install.model)]
        lines += [f"Found {_describe(install)}. To serve it from there:", f"  {shlex.join(adopt)}"]
        if install.cache and offer_cache:
            lines.append(f"To use its cache too ({_PRUNED}):")
            lines.append(f"  {shlex.join([*adopt, '--cache-dir', str(install.cache)])}")
    return BadInput(_NAME_THE_MODEL, "\n".join(lines) or how_to_get_a_model(machine, command))


def _describe(install: Install) -> str:
    state = "not a whole GGUF" if check_model(install.model) else format_size(install.model.stat().st_size)
    return one_line(f"{install.model.name} ({state}), from {install.kind} in {install.folder}")
