"""`ds4ctl use`: list the presets, or switch to one."""

from pathlib import Path

import click
from msgspec import Struct

from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, home_option, json_option, yes_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.edit import set_setting
from ds4ctl.config.load import list_presets, load_config
from ds4ctl.config.settings import Config
from ds4ctl.control.client import call, is_running
from ds4ctl.control.messages import UsePreset
from ds4ctl.ds4.gguf import check_model
from ds4ctl.errors import Failed
from ds4ctl.server.launch import configured_flags
from ds4ctl.server.presets import require_preset


class _Preset(Struct, frozen=True):
    name: str
    model: str
    ctx: int
    args: tuple[str, ...]
    in_use: bool


@click.command()
@click.argument("preset", required=False, shell_complete=completers.presets)
@click.option("--now", is_flag=True, help="Switch without waiting for open requests.")
@yes_option
@json_option
@home_option
def use(preset: str | None, now: bool, yes: bool, as_json: bool) -> None:
    """Switch to PRESET. With no PRESET, list the presets.

    The config changes only once the server has given a token with the new preset. If it gives none, the old
    preset comes back.

    \b
    Example:
      ds4ctl config set presets.qwen.model ~/models/Qwen3.8-Flash-Next-Q2.gguf
      ds4ctl use qwen
    """
    home = current_home()
    config = load_config(home.config)
    if preset is None:
        _list(config, as_json)
        return
    config = require_preset(config, preset)
    model, is_serving = config.server.model, False
    if is_running(home):
        is_serving = call(home, UsePreset(preset, now, yes), note).server.state == "serving"
    elif problem := check_model(model):
        raise Failed(problem, f"Correct presets.{preset}.model. The config was not changed.")
    else:
        set_setting(home.config, "server.preset", preset)
    if as_json:
        print_json(_describe(config, preset))
    elif is_serving:
        say(f"Serving the preset {preset} ({model.name}).")
    else:
        say(f"The next start uses the preset {preset} ({model.name}).")


def _describe(config: Config, name: str) -> _Preset:
    chosen = config.with_preset(name)
    # A --ctx among the arguments overrides the setting.
    server, ctx = chosen.server, configured_flags(chosen, Path()).ctx
    return _Preset(name, str(server.model), ctx, server.args, in_use=name == config.server.preset)


def _list(config: Config, as_json: bool) -> None:
    presets = [_describe(config, name) for name in config.presets]
    if as_json:
        print_json(presets)
    elif presets:
        rows = [("*" if p.in_use else "", p.name, f"{p.ctx:,}", p.model, " ".join(p.args)) for p in presets]
        print_table(("", "PRESET", "CONTEXT", "MODEL", "FLAGS"), rows, right=["CONTEXT"])
    else:
        say(list_presets(config.presets))
