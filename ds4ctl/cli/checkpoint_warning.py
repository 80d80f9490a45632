"""Says what a config costs in checkpoints, and which clients it leaves with an old context."""

import sys
import time
from contextlib import suppress

import click

from ds4ctl.cli.output import note
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import Config
from ds4ctl.errors import BadInput, Refused
from ds4ctl.home import Home
from ds4ctl.proxy import journal
from ds4ctl.server.cache_losses import find_loss
from ds4ctl.server.launch import configured_flags, plan_launch
from ds4ctl.server.state_file import SavedState

_OPEN_SECONDS = 12 * 3600
_MOST_NAMES = 10


def warn_of_lost_checkpoints(home: Home, config: Config | None = None, ask: bool = False) -> str | None:
    """With `ask`, a person at a terminal may decline a change that leads to deletions. A script goes on.

    Returns what it has said.
    """
    last = SavedState.load(home.record).launch
    with suppress(BadInput):  # The command reports an invalid config itself.
        config = config or load_config(home.config)
    # The model's and the cache's disks may hang, so they are read only if a setting has changed.
    if not (last and config) or last.has_cache_settings_of(config):
        return None
    if loss := find_loss(last, plan_launch(home, config, last.build)):
        note(f"Warning: {loss.message}")
        is_terminal = sys.stdin.isatty() and sys.stderr.isatty()
        if ask and loss.leads_to_deletion and is_terminal and not click.confirm("Go on?", err=True):
            raise Refused("Nothing was changed.")
    return loss.message if loss else None


def warn_of_old_context(home: Home, before: Config, after: Config) -> None:
    """A coding agent is told the context once, at its launch."""
    old, new = (configured_flags(config, home.state).ctx for config in (before, after))
    if old == new:
        return
    lines = b""
    for file in (journal.older_file(home.journal), home.journal):
        with suppress(OSError), file.open("rb") as opened:
            lines += opened.read(2 * journal.FILE_BYTES)
    recent = (e for e in journal.parse(lines) if e.arrived > time.time() - _OPEN_SECONDS and e.sent)
    names = sorted({(entry.client or "unnamed").partition("/")[0] for entry in recent if not entry.is_own})
    if names:
        note(
            f"Warning: the context is now {new:,} tokens, but clients that are open still assume {old:,}. "
            f"Launch them again. Seen lately: {', '.join(names[:_MOST_NAMES])}."
        )
