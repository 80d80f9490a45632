"""`ds4ctl init`."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from ds4ctl.build.backend import detect_backend
from ds4ctl.cli.options import current_home, home_option
from ds4ctl.cli.output import note, print_fields, say
from ds4ctl.config.edit import typed_setting
from ds4ctl.config.kinds import absolute_path, exact_size
from ds4ctl.config.load import parse_config
from ds4ctl.config.schema import BACKENDS
from ds4ctl.config.settings import Config, ServerSettings, SourceSettings
from ds4ctl.config.starter import fitted_budget, free_space, starter_text, write_starter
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
_HOW_TO_GET_A_MODEL = f"""\
If you have no model yet, ds4's own script downloads one (ds4f-q2 is 81 GB, for 96 GB of memory or more):
  git clone {SourceSettings.repo} && cd ds4
  ./download_model.sh ds4f-q2     # with no argument, it lists the other models
  ds4ctl init --model ds4flash.gguf"""


@click.command()
@click.option("--model", metavar="FILE", help="The GGUF file to serve.  [required]")
@click.option("--repo", metavar="URL", help=f"Git URL or local path of ds4 (default: {SourceSettings.repo}).")
@click.option("--ref", metavar="REF", help=f"What `update` follows (default: {SourceSettings.ref}).")
@click.option("--checkout", metavar="DIR", help="Where the clone lives (default: in the home).")
@click.option("--backend", metavar="NAME", help=f"One of {', '.join(BACKENDS)} (default: auto).")
@click.option("--port", metavar="N", help=f"The server's port (default: {ServerSettings.port}).")
@click.option("--ctx", metavar="N", help=f"Context size in tokens (default: {ServerSettings.ctx}).")
@click.option("--budget", metavar="SIZE", help="Disk for the KV cache, such as 32GiB (default: fitted).")
@click.option("--cache-dir", metavar="DIR", help="Where the KV cache lives (default: in the home).")
@click.option("--force", is_flag=True, help="Replace an existing config, keeping a backup.")
@home_option
def init(force: bool, **options: str | None) -> None:
    """Write a commented config for this machine.

    \b
    Example:
      ds4ctl init --model ~/models/ds4flash.gguf
      ds4ctl init --model ds4flash.gguf --port 8080 --budget 64GiB
    """
    if not options["model"]:
        raise BadInput("Name the model to serve: `ds4ctl init --model FILE`.", _HOW_TO_GET_A_MODEL)
    home = current_home()
    chosen = {_SETTINGS[name]: _chosen(name, text) for name, text in options.items() if text}
    model_problem = _check_model(absolute_path(chosen["server.model"], Path()))
    free = free_space(absolute_path(chosen["cache.dir"], Path()) if "cache.dir" in chosen else home.caches)
    chosen.setdefault("cache.budget", exact_size(fitted_budget(free)))
    detected = detect_backend()
    data = starter_text(chosen, detected).encode()
    config = parse_config(data, home.config)

    home.create()
    backup = write_starter(home.config, data, replace=force)
    say(f"Wrote {home.config}" + (f" (the old one is now {backup.name})" if backup else ""))
    _summarise(config, detected, free)
    if model_problem:
        note(f"Warning: {model_problem} If it is still downloading, let that finish first.")
    _say_what_next(home, needs_backend=config.build.backend == "auto" and not detected)


def _chosen(option: str, text: str) -> Any:
    try:
        return typed_setting(_SETTINGS[option], text)
    except BadInput as error:
        flag = f"--{option.replace('_', '-')}"
        raise BadInput(error.message.replace(_SETTINGS[option], flag, 1), error.hint) from None


def _check_model(model: Path) -> str | None:
    """A file may still be downloading, so what it holds is only worth a warning."""
    problem = check_model(model)
    if problem and not os.path.isfile(model):
        hint = "Name the .gguf file itself." if os.path.exists(model) else _HOW_TO_GET_A_MODEL
        raise BadInput(problem, hint)
    return problem


def _summarise(config: Config, detected: str | None, free: int) -> None:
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
    if config.cache.budget > free:
        note("Warning: the cache budget is more than the free space on its disk.")
    if os.path.isabs(config.source.repo) and not os.path.exists(config.source.repo):
        note(f"Warning: the repository {config.source.repo} does not exist.")


def _say_what_next(home: Home, *, needs_backend: bool) -> None:
    flag = "" if home.config == Home.find().config else f" --home {shlex.quote(str(home.state))}"
    say()
    if needs_backend:
        say("No Metal, CUDA or ROCm was found. Install one, or choose the CPU, which is very slow:")
        say(f"  ds4ctl{flag} config set build.backend cpu")
    say(f"Next: `ds4ctl{flag} up` builds and starts the server, and `ds4ctl{flag} tui` watches it.")
