"""`ds4ctl init`, and the models that it offers when none is named."""

import os
import shlex
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from ds4ctl.build.backend import detect_backend
from ds4ctl.cli import completers
from ds4ctl.cli.model import known_name, pull_model
from ds4ctl.cli.options import current_home, home_flag, home_option
from ds4ctl.cli.output import note, print_fields, say
from ds4ctl.clients.table import clients_without_room
from ds4ctl.config.edit import typed_setting
from ds4ctl.config.installs import PI_DS4_PORT, Install, models_folder, nearby_checkouts, pi_ds4_folder
from ds4ctl.config.load import parse_config
from ds4ctl.config.settings import BACKENDS, Config, ServerSettings, SourceSettings
from ds4ctl.config.template import (
    fitted_budget,
    free_port_after,
    free_space,
    held_bytes,
    refuse_existing,
    template_text,
    write_first_config,
)
from ds4ctl.config.value_types import absolute_path, exact_size
from ds4ctl.ds4.gguf import check_model
from ds4ctl.ds4.model_file import inspect_model
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.models.catalog import MODELS, KnownModel
from ds4ctl.models.fit import Fit, Machine, family_named, fit_known, fit_model, recommend
from ds4ctl.models.listing import find_models
from ds4ctl.text import one_line
from ds4ctl.units import format_size

_SETTINGS = {
    "model": "server.model",
    "repo": "source.repo",
    "ref": "source.ref",
    "checkout": "source.checkout",
    "backend": "build.backend",
    "port": "server.port",
    "ctx": "server.ctx",
    "budget": "cache.budget",
    "cache_dir": "cache.dir",
}
_PRUNED = "ds4ctl's governor will prune it, deleting checkpoints to keep it within the budget"


@click.command()
@click.option(
    "--model",
    metavar="FILE",
    shell_complete=completers.files,
    help="The GGUF file to serve, or a name from `model ls` (default: offer one).",
)
@click.option(
    "--repo",
    metavar="URL",
    shell_complete=completers.folders,
    help=f"Git URL or local path of ds4 (default: {SourceSettings.repo}).",
)
@click.option("--ref", metavar="REF", help=f"What `update` follows (default: {SourceSettings.ref}).")
@click.option(
    "--checkout",
    metavar="DIR",
    shell_complete=completers.folders,
    help="Where the clone lives (default: in the home).",
)
@click.option(
    "--backend",
    metavar="NAME",
    shell_complete=completers.words(BACKENDS),
    help=f"One of {', '.join(BACKENDS)} (default: auto).",
)
@click.option("--port", metavar="N", help=f"The server's port (default: {ServerSettings.port}).")
@click.option(
    "--ctx", metavar="N", help=f"Context size in tokens (default: {ServerSettings.ctx}, or what fits)."
)
@click.option("--budget", metavar="SIZE", help="Disk for the KV cache, such as 32GiB (default: fitted).")
@click.option(
    "--cache-dir",
    metavar="DIR",
    shell_complete=completers.folders,
    help="Where the KV cache lives (default: in the home).",
)
@click.option("--force", is_flag=True, help="Replace an existing config, keeping a backup.")
@home_option
def init(force: bool, **options: str | None) -> None:
    """Write a commented config for this machine.

    Without --model, it offers the models that are here already, or else to download the best that fits.
    It moves nothing.

    \b
    Example:
      ds4ctl init
      ds4ctl init --model ~/models/ds4flash.gguf
      ds4ctl init --model ds4flash.gguf --port 8080 --budget 64GiB
    """
    home = current_home()
    chosen = {_SETTINGS[name]: _chosen(name, text) for name, text in options.items() if text}
    if not force:
        refuse_existing(home.config)
    detected, backend = detect_backend(), chosen.get("build.backend", "auto").strip().lower()
    machine = Machine.read(detected if backend == "auto" else backend)
    command = _same_command(home, options, force)
    if not (named := options["model"]):
        chosen |= _offer_models(home, options, machine, command)
    elif (known := MODELS.get(known_name(named) or "")) and not os.path.isfile(named):
        chosen["server.model"] = str(fetch_with_consent(home, known, machine, command))
    pi_ds4, picks_port = pi_ds4_folder(), not options["port"]
    if pi_ds4 and picks_port:
        chosen["server.port"] = free_port_after(PI_DS4_PORT)
    model = absolute_path(chosen["server.model"], Path())
    # A file may still be downloading, so what it holds is only worth a warning.
    if (model_problem := check_model(model)) and not os.path.isfile(model):
        close = "".join(f"Did you mean {name}? " for name in get_close_matches(model.name, MODELS, 1, 0.8))
        hint = close + how_to_get_a_model(machine, command)
        raise BadInput(model_problem, "Name the .gguf file itself." if os.path.exists(model) else hint)
    fit = _fit(model, machine, chosen.get("server.ctx"))
    chosen |= {"server.ctx": fit.ctx, "server.args": list(fit.args), "server.env": dict(fit.env)}
    cache = absolute_path(chosen["cache.dir"], Path()) if "cache.dir" in chosen else None
    free, held = free_space(cache or home.caches), held_bytes(cache) if cache else 0
    chosen.setdefault("cache.budget", exact_size(fitted_budget(free, held)))
    data = template_text(chosen, detected).encode()
    config = parse_config(data, home.config)

    home.create()
    backup = write_first_config(home.config, data, replace=force)
    say(f"Wrote {home.config}" + (f" (the old one is now {backup.name})" if backup else ""))
    _summarise(config, detected, free, held)
    watchdog = f"pi-ds4 is installed, and its watchdog stops any ds4-server on port {PI_DS4_PORT}"
    if pi_ds4 and picks_port:
        say(f"{watchdog}, so this one uses {config.server.port}.")
    elif pi_ds4 and config.server.port == PI_DS4_PORT:
        note(f"Warning: {watchdog}. Choose another with `ds4ctl{home_flag(home)} config set server.port N`.")
    if model_problem:
        note(f"Warning: {model_problem} If it is still downloading, let that finish first.")
    for warning in fit.warnings:
        note(f"Warning: {warning}")
    if cramped := clients_without_room(config.server.ctx):
        needs = ", ".join(f"{client.title} ({client.smallest_context:,})" for client in cramped)
        note(
            f"Warning: a context of {config.server.ctx:,} tokens is too small for {needs}. If memory allows, "
            f"raise it with `ds4ctl{home_flag(home)} config set server.ctx N`."
        )
    _say_what_next(home, needs_backend=config.build.backend == "auto" and not detected)


def _same_command(home: Home, options: dict[str, str | None], force: bool) -> list[str]:
    """This `init` without its model, for suggestions."""
    given = {name: text for name, text in options.items() if text and name != "model"}
    command = ["ds4ctl", *shlex.split(home_flag(home)), "init"]
    command += [word for name, text in given.items() for word in (_flag(name), text)]
    return [*command, "--force"] if force else command


def _offer_models(
    home: Home, options: dict[str, str | None], machine: Machine, command: list[str]
) -> dict[str, Any]:
    named = [absolute_path(_chosen("checkout", options["checkout"]), Path())] if options["checkout"] else []
    installs, offer_cache = find_models(*named, *nearby_checkouts()), not options["cache_dir"]
    if not is_on_terminal():
        raise no_model(installs, machine, command, offer_cache=offer_cache)
    model, cache = ask_which(installs, offer_cache=offer_cache) if installs else (None, None)
    if not model:
        if not (best := recommend(machine)):
            raise no_model([], machine, command, offer_cache=offer_cache)
        say(f"{_verdict_for(best, machine)} `ds4ctl model ls` lists the others.")
        model = fetch_with_consent(home, best, machine, command)
    picked = {"model": model, "cache_dir": cache}
    return {_SETTINGS[name]: _chosen(name, str(path)) for name, path in picked.items() if path}


def _fit(model: Path, machine: Machine, ctx: int | None) -> Fit:
    try:
        file = inspect_model(model)
    except BadInput:
        return fit_model(None, None, machine, ctx)
    if not file.is_model:
        warning = f"{model.name} is not a model that can be served ({file.kind}). Name the main GGUF."
        return Fit(None, ctx or ServerSettings.ctx, warnings=(warning,))
    return fit_model(file.family, file.resident, machine, ctx)


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _chosen(option: str, text: str) -> Any:
    try:
        return typed_setting(_SETTINGS[option], text)
    except BadInput as error:
        raise BadInput(error.message.replace(_SETTINGS[option], _flag(option), 1), error.hint) from None


def _summarise(config: Config, detected: str | None, free: int, held: int) -> None:
    backend = config.build.backend
    print_fields(
        [
            ("Model", str(config.server.model)),
            ("Source", f"{config.source.repo}, following {config.source.ref}"),
            ("Backend", f"auto (found {detected or 'none'})" if backend == "auto" else backend),
            ("Server", f"http://{config.server.host}:{config.server.port}, context {config.server.ctx}"),
            ("Flags", shlex.join(config.server.args) or "none"),
            ("Cache", f"{format_size(config.cache.budget)} budget, {format_size(free)} free on its disk"),
        ]
    )
    if config.cache.dir:
        say(f"The cache {one_line(str(config.cache.dir))} stays where it is, but {_PRUNED}.")
    if held > config.cache.budget:
        note(
            f"Warning: the cache holds {format_size(held)}; what exceeds the budget goes at the first start."
        )
    if config.cache.budget > free + held:
        note("Warning: the cache budget is more than the free space on its disk.")
    if os.path.isabs(config.source.repo) and not os.path.exists(config.source.repo):
        note(f"Warning: the repository {config.source.repo} does not exist.")


def _say_what_next(home: Home, *, needs_backend: bool) -> None:
    flag = home_flag(home)
    say()
    if needs_backend:
        say("No Metal, CUDA or ROCm was found. Install one, or choose the CPU, which is very slow:")
        say(f"  ds4ctl{flag} config set build.backend cpu")
    say(f"Next: `ds4ctl{flag} up` builds and starts the server, and `ds4ctl{flag} launch claude` uses it.")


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
        return f"{_verdict_for(best, machine)} {_how_to_fetch(best, command)}"
    verdict = "This machine's memory could not be read"
    if machine.memory:
        verdict = f"No known model fits in {machine.memory.description}"
    return (
        f"{verdict}. `ds4ctl model ls` lists the models, and `ds4ctl model pull NAME` downloads one. "
        "With a GPU, ds4f-q2 can also be read from an SSD as it runs, which is slower."
    )


def _verdict_for(best: KnownModel, machine: Machine) -> str:
    if fit_known(best, machine).fits:
        return f"The best model that fits this machine is {best.name}."
    return f"No known model fits the card, but {best.name} can run by streaming from an SSD, which is slower."


def _how_to_fetch(model: KnownModel, command: Sequence[str]) -> str:
    init = shlex.join([*command, "--model", model.name])
    return f"{_describe_known(model)} To get it:\n  ds4ctl model pull {model.name}\n  {init}"


def _describe_known(model: KnownModel) -> str:
    size = f"a download of {format_size(model.size)}" if model.size else "a very large download"
    memory = f", and needs {format_size(model.resident)} of memory for full speed" if model.resident else ""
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
    hint = "\n".join(lines) or how_to_get_a_model(machine, command)
    return BadInput("Name the model to serve: `ds4ctl init --model FILE`.", hint)


def _describe(install: Install) -> str:
    state = "not a whole GGUF" if check_model(install.model) else format_size(install.model.stat().st_size)
    return one_line(f"{install.model.name} ({state}), from {install.kind} in {install.folder}")
