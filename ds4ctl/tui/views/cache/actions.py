"""What the Cache view's keys do to one file."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ds4ctl.api.cache import CacheEntry
from ds4ctl.cache.eviction.pruning import can_prune_by_name
from ds4ctl.tui.view import View
from ds4ctl.tui.views.cache.catalog import role_of
from ds4ctl.tui.views.cache.texts import difference, excerpt
from ds4ctl.tui.wording import SHORT_NAME, number
from ds4ctl.units import format_size


def keep(view: View, file: CacheEntry, reload: Callable[[], None]) -> None:
    arguments = ["cache", "keep", "--release", file.name] if file.kept else ["cache", "keep", file.name]
    view.dashboard.run_cli(arguments, on_end=lambda _: reload())


def delete(view: View, file: CacheEntry, reload: Callable[[], None]) -> None:
    if file.kept:
        view.warn("This checkpoint is kept. Release it first, with K.")
    elif not can_prune_by_name(file):
        view.warn("This is no checkpoint, or is still being written, so ds4ctl leaves it alone.")
    else:
        question = f"Delete {file.name[:SHORT_NAME]} ({role_of(file)}, {format_size(file.size)})?"
        if file.role == "agent":
            question += " It is a session that ds4-agent saved, and nothing brings it back."
        elif file.valid:
            question += f" Up to {number(file.tokens)} tokens may have to be prefilled again."
        view.dashboard.run_cli(["cache", "prune", "--yes", file.name], question, on_end=lambda _: reload())


def show_prompt(view: View, path: Path) -> None:
    view.show_text(f"Prompt of {path.name}", partial(asyncio.to_thread, excerpt, path))


def show_diff(view: View, path: Path, marked: str | None) -> None:
    if marked and marked != path.name:
        view.show_text(
            "Where they part", partial(asyncio.to_thread, difference, path.with_name(marked), path)
        )
    else:
        view.warn("Mark another checkpoint with m first. In Requests, d needs no mark.")
