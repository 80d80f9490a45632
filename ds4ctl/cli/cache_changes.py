"""The `cache` commands that change a directory."""

import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click
from msgspec import Struct

from ds4ctl.api.cache import CacheEntry
from ds4ctl.cache.eviction.pruning import Criteria, can_prune_by_name, files_to_prune
from ds4ctl.cache.kept import Kept
from ds4ctl.cli import completers
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import note, print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.errors import BadInput, Refused
from ds4ctl.home import Home
from ds4ctl.queries.cache import delete_files, find_file, list_cache
from ds4ctl.server.cache_dirs import CacheOwnership
from ds4ctl.server.old_caches import is_empty, other_caches, removable_files, remove_cache
from ds4ctl.units import counted, format_size, parse_duration, parse_size

T = TypeVar("T")


class _Deletion(Struct, frozen=True):
    name: str
    size: int
    reason: str


def _parsed(parse: Callable[[str], T], flag: str, text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}.") from error


@click.command()
@click.argument("names", nargs=-1, shell_complete=completers.checkpoints)
@click.option("--older-than", metavar="AGE", help="Checkpoints unused for this long, such as 7d or 12h.")
@click.option(
    "--max-size", metavar="SIZE", help="The least valuable checkpoints, until the rest fit in SIZE."
)
@click.option("--dead", is_flag=True, help="The ends of branches that their conversations have left.")
@click.option("--ignored", is_flag=True, help="Truncated, old-format and leftover temporary files.")
@click.option("--old-dirs", is_flag=True, help="Whole caches of weights or formats that no kept build uses.")
@click.option("-n", "--dry-run", is_flag=True, help="Only list what would go.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@dir_option
@json_option
@home_option
def prune(
    names: tuple[str, ...],
    older_than: str | None,
    max_size: str | None,
    dead: bool,
    ignored: bool,
    old_dirs: bool,
    dry_run: bool,
    yes: bool,
    directory: Path | None,
    as_json: bool,
) -> None:
    """Delete the named checkpoints, or those that meet any of the criteria.

    Safe while the server runs. Kept checkpoints stay, as does anything that no ds4 program wrote.

    \b
    Example:
      ds4ctl cache prune --dead --ignored --dry-run
      ds4ctl cache prune --older-than 7d --max-size 16GiB
    """
    age, size = (
        _parsed(parse_duration, "--older-than", older_than),
        _parsed(parse_size, "--max-size", max_size),
    )
    by_file = bool(names or dead or ignored) or age is not None or size is not None
    home = current_home()
    if old_dirs:
        if by_file or directory:
            raise BadInput("--old-dirs works on this node's own directories, and takes no other criteria.")
        _prune_old_dirs(home, dry_run, yes, as_json)
        return
    if not by_file:
        hint = "Give names, --older-than, --max-size, --dead, --ignored or --old-dirs."
        raise BadInput("Nothing to prune by.", hint)
    found = list_cache(home, directory, lineage=True, by_worth=True)
    if not directory:
        _refuse_other_homes(home, Path(found.dir))
    named = [find_file(found.files, name) for name in names]
    for file in named:
        if file.kept:
            release = shlex.join([file.name, *(["--dir", found.dir] if directory else [])])
            raise Refused(
                f"{file.name} is kept.", f"Release it first, with `ds4ctl cache keep --release {release}`."
            )
        if not can_prune_by_name(file):
            raise Refused(
                f"{file.name} ({file.problem}) is no checkpoint, or is still being written.",
                "ds4ctl leaves it alone.",
            )
    since = None if age is None else time.time() - age
    criteria = Criteria(frozenset(file.name for file in named), ignored, dead, since, size)
    rows = [_Deletion(file.name, file.size, why) for file, why in files_to_prune(found.files, criteria)]
    if _show_and_confirm(rows, "file", dry_run, yes, as_json):
        if not yes:
            # While the question waited, a file may have been kept, hit or stored anew.
            files = list_cache(home, directory, lineage=True, by_worth=True).files
            still = {(file.name, why) for file, why in files_to_prune(files, criteria)}
            rows = [row for row in rows if (row.name, row.reason) in still]
        deleted = delete_files(home, Path(found.dir), {row.name: row.reason for row in rows})
        rows = [row for row in rows if row.name in deleted]
    _print_outcome(rows, "file", dry_run, as_json)


def _refuse_other_homes(home: Home, directory: Path) -> None:
    if other := CacheOwnership(home).other_home(directory):
        raise Refused(f"The cache in {directory} belongs to the home {other}.", "Prune it from that home.")


def _prune_old_dirs(home: Home, dry_run: bool, yes: bool, as_json: bool) -> None:
    rows = []
    for folder in (
        Path(cache.dir) for cache in other_caches(home, load_config(home.config)) if not cache.used
    ):
        if (files := removable_files(folder)) or is_empty(folder):
            rows.append(_Deletion(str(folder), sum(file.size for file in files), "old-dir"))
        if kept := Kept(folder).files():
            release = f"`ds4ctl cache keep --release {shlex.join([*kept, '--dir', str(folder)])}`"
            note(f"{folder} stays, for {counted(len(kept), 'kept checkpoint')}. To let it go, run {release}.")
    if _show_and_confirm(rows, "old cache", dry_run, yes, as_json):
        for row in rows:
            remove_cache(Path(row.name))
    _print_outcome(rows, "old cache", dry_run, as_json)


def _show_and_confirm(rows: list[_Deletion], thing: str, dry_run: bool, yes: bool, as_json: bool) -> bool:
    if rows and not as_json:
        table = [(row.name, format_size(row.size), row.reason) for row in rows]
        print_table(("NAME", "SIZE", "REASON"), table, right=("SIZE",))
    if not rows or dry_run:
        return False
    confirm(f"Delete {counted(len(rows), thing)} ({format_size(sum(row.size for row in rows))})?", yes)
    return True


def _print_outcome(rows: list[_Deletion], thing: str, dry_run: bool, as_json: bool) -> None:
    freed = sum(row.size for row in rows)
    if as_json:
        print_json({"dry_run": dry_run, "bytes": freed, "files": rows})
    else:
        say(f"{'Would delete' if dry_run else 'Deleted'} {counted(len(rows), thing)}, {format_size(freed)}.")


def confirm(question: str, yes: bool) -> None:
    """A script that pipes no answer gets an error that names --yes."""
    if yes:
        return
    click.echo(f"{question} [y/N] ", nl=False, err=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        note("")
        raise BadInput("Nothing was deleted, since there was no answer.", "Add --yes, or --dry-run to look.")
    if answer.strip().lower() not in ("y", "yes"):
        raise Refused("Nothing was deleted.")


@click.command()
@click.argument("names", nargs=-1, shell_complete=completers.checkpoints)
@click.option("--release", is_flag=True, help="Stop keeping them.")
@dir_option
@json_option
@home_option
def keep(names: tuple[str, ...], release: bool, directory: Path | None, as_json: bool) -> None:
    """Protect checkpoints, and list those that are protected.

    The governor never deletes them, and puts them back if the server evicts them. They may take up to half
    of the budget.

    \b
    Example:
      ds4ctl cache keep 12e3f6
      ds4ctl cache keep --release 12e3f6
    """
    found = list_cache(current_home(), directory)
    kept = Kept(Path(found.dir))
    sizes = {name: file.size for name, file in kept.files().items()}
    if release:
        kept_files = [CacheEntry(name, size, valid=True, counted=True) for name, size in sizes.items()]
        for file in [find_file(kept_files, name) for name in names]:
            kept.release(file.name)
    elif names:
        files = [find_file(found.files, name) for name in names]
        if unfit := next((file for file in files if not file.counted), None):
            raise BadInput(f"The server ignores {unfit.name} ({unfit.problem}), so it is not worth keeping.")
        total, budget = sum((sizes | {f.name: f.size for f in files}).values()), found.budget_bytes
        if budget and total > budget // 2:
            raise Refused(
                f"That would keep {format_size(total)}, more than half of the {format_size(budget)} budget.",
                "Release another with `ds4ctl cache keep --release NAME`, or raise cache.budget.",
            )
        for file in files:
            kept.keep(file.name)
        if found.policy != "lineage":
            note('Only a daemon with cache.policy = "lineage" puts a kept checkpoint back after an eviction.')
    sizes = {name: file.size for name, file in kept.files().items()}
    if as_json:
        print_json([{"name": name, "size": size} for name, size in sizes.items()])
    else:
        for name, size in sizes.items():
            say(f"{name}  {format_size(size)}")
        say(f"Keeping {counted(len(sizes), 'checkpoint')}.")
