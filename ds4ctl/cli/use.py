"""`ds4ctl use`: list the presets, or switch to a preset or a model."""

import os
import re
from itertools import count
from pathlib import Path

import click
from msgspec import Struct

from ds4ctl.cli import completers
from ds4ctl.cli.checkpoint_warning import warn_of_lost_checkpoints, warn_of_old_context
from ds4ctl.cli.options import current_home, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.edit import set_settings
from ds4ctl.config.load import list_presets, load_config
from ds4ctl.config.settings import Config
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import GetStatus, UsePreset
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import BadInput, Failed
from ds4ctl.home import Home
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.presets import with_choice

DEFAULT = "default"


class _Preset(Struct, frozen=True):
    name: str
    model: str
    ctx: int
    args: tuple[str, ...]
    in_use: bool


@click.command()
@click.argument(
    "choice", metavar="[PRESET|MODEL|FILE|default]", required=False, shell_complete=completers.presets
)
@click.option("--now", is_flag=True, help="Switch without waiting for open requests.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask, and let the model take over cache.dir.")
@json_option
@home_option
def use(choice: str | None, now: bool, yes: bool, as_json: bool) -> None:
    """Switch to a preset, a model of `model ls` or a file. With none, list the presets.

    A model or a file becomes a new preset, and `default` is [server] with no preset. The config changes only
    once the server has given a token. If it gives none, what ran before comes back.

    \b
    Example:
      ds4ctl use qwen38-q2
      ds4ctl use default
    """
    home = current_home()
    before = load_config(home.config)
    if choice is None:
        # A request may have loaded another preset than the config names, or the config's may have failed.
        loaded = call(home, GetStatus()).server.preset if is_running(home) else before.server.preset
        _list(before, loaded, as_json)
        return
    preset, new_model = _resolve(home, before, choice)
    config, values = with_choice(before, preset, new_model)
    model, is_serving = config.server.model, False
    said = warn_of_lost_checkpoints(home, config, ask=not yes)

    def progress(line: str) -> None:
        if line != said:
            note(line)

    if is_running(home):
        is_serving = call(home, UsePreset(preset, now, yes, new_model), progress).server.state == "serving"
    elif problem := check_model(model):
        step = (
            "Name another file"
            if new_model
            else f"Correct {f'presets.{preset}' if preset else 'server'}.model"
        )
        raise Failed(problem, f"{step}. The config was not changed.")
    else:
        set_settings(home.config, values)
    warn_of_old_context(home, before, config)
    name = f"the preset {preset} ({model.name})" if preset else model.name
    if as_json:
        print_json(_describe(config, preset, preset))
    else:
        say(f"Serving {name}." if is_serving else f"The next start uses {name}.")


def _resolve(home: Home, config: Config, choice: str) -> tuple[str | None, str | None]:
    """The preset, and its model if the preset is new. A preset's name wins over anything else."""
    if choice in config.presets:
        return choice, None
    if choice == DEFAULT:
        return None, None
    name, path = _find_model(home, config, choice)
    for preset in (config.server.preset, None, *config.presets):
        if os.path.realpath(config.with_preset(preset).server.model) == os.path.realpath(path):
            return preset, None
    stem = re.sub(r"[^\w.-]+", "-", name.removesuffix(".gguf"), flags=re.ASCII).strip("-")[:60] or "model"
    free = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    return next(name for name in free if name not in (*config.presets, DEFAULT)), str(path)


def _find_model(home: Home, config: Config, choice: str) -> tuple[str, Path]:
    from ds4ctl.cli.model import models_here

    path = Path(os.path.abspath(os.path.expanduser(choice)))
    if os.path.isfile(path):
        return path.name, path
    named = [entry for entry in models_here(home, config)[0] if entry.name.lower() == choice.lower()]
    if len(paths := [entry.path for entry in named if entry.path]) == 1:
        return named[0].name, Path(paths[0])
    if paths:
        raise BadInput(f"Several models are called {choice}.", f"Name one by its path: {', '.join(paths)}.")
    if named:
        raise BadInput(f"{choice} is not on this machine.", f"Run `ds4ctl model pull {named[0].name}` first.")
    hint = f"{list_presets(config.presets)} `ds4ctl model ls` lists the models, and `default` is no preset."
    raise BadInput(f"There is no preset, model or file {choice!r:.200}.", hint)


def _describe(config: Config, name: str | None, loaded: str | None) -> _Preset:
    chosen = config.with_preset(name)
    # A --ctx among the arguments overrides the setting.
    server, ctx = chosen.server, configured_flags(chosen, Path()).ctx
    return _Preset(name or DEFAULT, str(server.model), ctx, server.args, in_use=name == loaded)


def _list(config: Config, loaded: str | None, as_json: bool) -> None:
    presets = [_describe(config, name, loaded) for name in config.presets]
    if as_json:
        print_json(presets)
    elif presets:
        listed = presets if DEFAULT in config.presets else [_describe(config, None, loaded), *presets]
        rows = [("*" if p.in_use else "", p.name, f"{p.ctx:,}", p.model, " ".join(p.args)) for p in listed]
        print_table(("", "PRESET", "CONTEXT", "MODEL", "FLAGS"), rows, right=["CONTEXT"])
    else:
        say(list_presets(config.presets))
