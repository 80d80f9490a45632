"""Says how many checkpoints a config would make unusable, before it takes effect."""

import sys
from contextlib import suppress

import click

from ds4ctl.cli.output import note
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.errors import BadInput, Refused
from ds4ctl.home import Home
from ds4ctl.server.cache_losses import find_loss
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.state_file import SavedState


def warn_of_lost_checkpoints(home: Home, config: Config | None = None, ask: bool = False) -> None:
    """With `ask`, a person at a terminal may decline a change that leads to deletions. A script goes on."""
    last = SavedState.load(home.record).launch
    with suppress(BadInput):  # The command reports an invalid config itself.
        config = config or load_config(home.config)
    # The model's and the cache's disks may hang, so they are read only if a setting has changed.
    if not (last and config) or last.has_cache_settings_of(config):
        return
    if loss := find_loss(last, plan_launch(home, config, last.build)):
        note(f"Warning: {loss.message}")
        is_terminal = sys.stdin.isatty() and sys.stderr.isatty()
        if ask and loss.leads_to_deletion and is_terminal and not click.confirm("Go on?", err=True):
            raise Refused("Nothing was changed.")
