"""Which preset a launch belongs to."""

from dataclasses import replace
from pathlib import Path

from ds4ctl.config.load import list_presets
from ds4ctl.config.settings import Config, PresetSettings
from ds4ctl.config.toml_file import format_key
from ds4ctl.errors import BadInput
from ds4ctl.server.launch import LaunchSpec


def require_preset(config: Config, name: str) -> Config:
    """The config with that preset in use."""
    if name not in config.presets:
        raise BadInput(f"There is no preset {name!r:.80}.", list_presets(config.presets))
    return config.with_preset(name)


def with_choice(config: Config, preset: str | None, model: str | None) -> tuple[Config, dict[str, object]]:
    """The config after `ds4ctl use`, and the settings to write. A `model` makes a new preset."""
    values: dict[str, object] = {}
    if preset and model:
        config = replace(config, presets={**config.presets, preset: PresetSettings(Path(model))})
        values[format_key(("presets", preset, "model"))] = model
    chosen = require_preset(config, preset) if preset else config.with_preset(None)
    return chosen, values | {"server.preset": preset}


def preset_of(launch: LaunchSpec, config: Config) -> str | None:
    """The config may name another preset while a restart is pending, so the launch's own settings decide."""
    in_use = config.server.preset
    for name in (in_use, None, *config.presets):
        server = config.with_preset(name).server
        wanted = (str(server.model), str(server.ctx), server.args, server.env)
        model, ctx = launch.settings["server.model"][-1], launch.settings["server.ctx"][-1]
        if wanted == (model, ctx, launch.settings["server.args"], launch.env):
            return name
    # The preset in use has been edited since the launch.
    return in_use
