"""`ds4ctl init`."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ds4ctl.build.backend import detect_backend
from ds4ctl.cli import completers
from ds4ctl.cli.init_offer import HOW_TO_GET_A_MODEL, ask_which, no_model, pruning_notice
from ds4ctl.cli.options import current_home, home_flag, home_option
from ds4ctl.cli.output import note, print_fields, say
from ds4ctl.config.edit import typed_setting
from ds4ctl.config.installs import PI_DS4_PORT, find_installs, pi_ds4_folder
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
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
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


@click.command()
@click.option(
    "--model",
    metavar="FILE",
    shell_complete=completers.files,
    help="The GGUF file to serve (default: offer those found).",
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
@click.option("--ctx", metavar="N", help=f"Context size in tokens (default: {ServerSettings.ctx}).")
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

    Without --model, it offers the models of a ds4 checkout or a pi-ds4 install. It moves nothing.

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
    if not options["model"]:
        chosen |= _adopt(home, options, force)
    pi_ds4, picks_port = pi_ds4_folder(), not options["port"]
    if pi_ds4 and picks_port:
        chosen["server.port"] = free_port_after(PI_DS4_PORT)
    model_problem = _check_model(absolute_path(chosen["server.model"], Path()))
    cache = absolute_path(chosen["cache.dir"], Path()) if "cache.dir" in chosen else None
    free, held = free_space(cache or home.caches), held_bytes(cache) if cache else 0
    chosen.setdefault("cache.budget", exact_size(fitted_budget(free, held)))
    detected = detect_backend()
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
    _say_what_next(home, needs_backend=config.build.backend == "auto" and not detected)


def _adopt(home: Home, options: dict[str, str | None], force: bool) -> dict[str, Any]:
    named = [absolute_path(_chosen("checkout", options["checkout"]), Path())] if options["checkout"] else []
    with suppress(OSError):  # The current folder may have been deleted.
        named += [Path.cwd(), Path.cwd() / "ds4"]
    installs, offer_cache = find_installs(*named), not options["cache_dir"]
    if not (installs and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))):
        given = [word for name, text in options.items() if text for word in (_flag(name), text)]
        command = ["ds4ctl", *shlex.split(home_flag(home)), "init", *given]
        if force:
            command.append("--force")
        raise no_model(installs, command, offer_cache=offer_cache)
    model, cache = ask_which(installs, offer_cache=offer_cache)
    picked = {"model": model, "cache_dir": cache}
    return {_SETTINGS[name]: _chosen(name, str(path)) for name, path in picked.items() if path}


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _chosen(option: str, text: str) -> Any:
    try:
        return typed_setting(_SETTINGS[option], text)
    except BadInput as error:
        raise BadInput(error.message.replace(_SETTINGS[option], _flag(option), 1), error.hint) from None


def _check_model(model: Path) -> str | None:
    """A file may still be downloading, so what it holds is only worth a warning."""
    problem = check_model(model)
    if problem and not os.path.isfile(model):
        hint = "Name the .gguf file itself." if os.path.exists(model) else HOW_TO_GET_A_MODEL
        raise BadInput(problem, hint)
    return problem


def _summarise(config: Config, detected: str | None, free: int, held: int) -> None:
    backend = config.build.backend
    print_fields(
        [
            ("Model", str(config.server.model)),
            ("Source", f"{config.source.repo}, following {config.source.ref}"),
            ("Backend", f"auto (found {detected or 'none'})" if backend == "auto" else backend),
            ("Server", f"http://{config.server.host}:{config.server.port}, context {config.server.ctx}"),
            ("Cache", f"{format_size(config.cache.budget)} budget, {format_size(free)} free on its disk"),
        ]
    )
    if config.cache.dir:
        say(pruning_notice(config.cache.dir))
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
    say(f"Next: `ds4ctl{flag} up` builds and starts the server, and `ds4ctl{flag} tui` watches it.")
