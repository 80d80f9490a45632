"""`cache diff`: where two checkpoints' prompts part."""

import os
import time
from functools import cache
from pathlib import Path
from typing import Any

import click

from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json
from ds4ctl.home import Home
from ds4ctl.queries.cache import find_file, list_cache
from ds4ctl.units import format_duration


@click.command()
@click.argument("a")
@click.argument("b")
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
    from ds4ctl.queries.recent_misses import diff_files

    listing = cache(lambda folder: list_cache(current_home(), folder))

    def locate(name: str) -> Path:
        is_path = os.sep in name
        if os.path.exists(name) and (is_path or (not directory and os.path.isfile(name))):
            return Path(name)
        found = listing(Path(name).parent if is_path else directory)
        return Path(found.dir, find_file(found.files, name).name)

    result = diff_files(locate(a), locate(b))
    if as_json:
        print_json(result)
    else:
        print_divergence(result)


def explain_recent_misses(home: Home) -> list[dict[str, Any]]:
    """The latest costly misses, for `print_divergence`. They hold prompt text."""
    # Imported late, so that other commands do not wait for its patterns to compile.
    from ds4ctl.queries import recent_misses

    return recent_misses.explain_recent_misses(home)


def print_divergence(found: dict[str, Any]) -> None:
    """Takes a diff, a recent miss, or `Divergence.to_json()`."""
    fields = [("Miss", _miss_line(found["miss"]))] if "miss" in found else []
    if "unavailable" in found:
        print_fields([*fields, ("No diff", found["unavailable"])])
        return
    fields += [(side.upper(), found[side]) for side in "ab" if side in found]
    if found["offset"] is None:
        print_fields(
            [*fields, ("Shared", f"{found['common_bytes']:,} bytes"), ("Result", found["explanation"])]
        )
        return
    print_fields(
        [
            *fields,
            ("Differ at", f"byte {found['offset']:,} ({found['part']})"),
            ("Both have", _visible(found["before"])),
            ("Then A", _visible(found["a_after"])),
            ("Then B", _visible(found["b_after"])),
            ("Likely cause", f"{found['cause']}: {found['explanation']}"),
            ("Remedy", found["remedy"]),
        ]
    )


def _miss_line(miss: dict[str, Any]) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(miss["time"]))
    prefilled = miss["prompt_tokens"] - (miss["cached_tokens"] or 0)
    took = (
        ""
        if miss["prefill_seconds"] is None
        else f", prefilled in {format_duration(miss['prefill_seconds'])}"
    )
    return f"{when}: {prefilled:,} of {miss['prompt_tokens']:,} tokens not cached{took}"


def _visible(text: str) -> str:
    """Quoted and on one line, since white space may be the whole difference."""
    return '"' + text.replace("\n", "\\n").replace("\t", "\\t") + '"'
