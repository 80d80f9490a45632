"""`cache diff`: where two checkpoints' prompts part."""

import os
import time
from functools import cache
from pathlib import Path

import click

from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json
from ds4ctl.queries.cache import find_file, list_cache
from ds4ctl.queries.recent_misses import RecentMiss, diff_checkpoints
from ds4ctl.units import format_duration


@click.command()
@click.argument("a", shell_complete=completers.checkpoints_or_files)
@click.argument("b", shell_complete=completers.checkpoints_or_files)
@dir_option
@json_option
@home_option
def diff(a: str, b: str, directory: Path | None, as_json: bool) -> None:
    """Show where two checkpoints' prompts part, and the likely cause.

    A and B are names, the starts of names, or paths. Some prompt text is printed.

    \b
    Example:
      ds4ctl cache diff 12e3f6 9a41c0
    """
    listing = cache(lambda folder: list_cache(current_home(), folder))

    def locate(name: str) -> Path:
        is_path = os.sep in name
        if os.path.exists(name) and (is_path or (not directory and os.path.isfile(name))):
            return Path(name)
        found = listing(Path(name).parent if is_path else directory)
        return Path(found.dir, find_file(found.files, name).name)

    result = diff_checkpoints(locate(a), locate(b))
    if as_json:
        print_json(result.to_json())
    else:
        print_fields(result.fields())


def print_miss(miss: RecentMiss) -> None:
    details = [("No diff", miss.diff)] if isinstance(miss.diff, str) else miss.diff.fields()
    print_fields([("Miss", _miss_line(miss)), *details])


def _miss_line(miss: RecentMiss) -> str:
    request = miss.request
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(request.time))
    line = f"{when}: {request.uncached_tokens:,} of {request.prompt_tokens:,} tokens not cached"
    if request.prefill_seconds is None:
        return line
    return f"{line}, prefilled in {format_duration(request.prefill_seconds)}"
