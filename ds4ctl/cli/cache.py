"""`cache`: what is in a cache directory."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import click
from msgspec.structs import asdict

from ds4ctl.api.cache import CacheEntry, CacheListing
from ds4ctl.api.events import Event
from ds4ctl.api.words import stored_when
from ds4ctl.cli import completers
from ds4ctl.cli.cache_changes import keep, prune
from ds4ctl.cli.cache_diff import diff
from ds4ctl.cli.cache_simulate import simulate
from ds4ctl.cli.cache_stats import size_and_share, stats
from ds4ctl.cli.events import event_line
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json, print_table, say
from ds4ctl.ds4 import kv
from ds4ctl.ds4.payload import byte_split
from ds4ctl.ds4.payload import verify as find_damage
from ds4ctl.errors import Failed
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.queries.cache import find_file, list_cache
from ds4ctl.units import counted, format_duration, format_size

_SORT_KEYS: dict[str, Callable[[CacheEntry], int | None]] = {
    "used": lambda file: file.last_used,
    "size": lambda file: file.size,
    "tokens": lambda file: file.tokens,
    "hits": lambda file: file.hits,
}
_NEXT_VICTIMS = 3


@click.group()
@home_option
def cache() -> None:
    """List, check, prune and simulate the disk KV cache.

    \b
    Example:
      ds4ctl cache ls
      ds4ctl cache stats --dir ~/.pi/ds4/kv    # any directory; no daemon or config needed
    """


for _command in (diff, keep, prune, simulate, stats):
    cache.add_command(_command)


@cache.command()
@click.option(
    "--sort", type=click.Choice(list(_SORT_KEYS)), default="used", show_default=True, help="Largest first."
)
@dir_option
@json_option
@home_option
def ls(sort: str, directory: Path | None, as_json: bool) -> None:
    """List every file, including those that the server ignores.

    "next 1" marks the file that the policy in force would delete first.

    \b
    Example:
      ds4ctl cache ls --sort size
    """
    found = list_cache(current_home(), directory)
    files = sorted(found.files, key=lambda file: (-(_SORT_KEYS[sort](file) or 0), file.name))
    if as_json:
        print_json(files)
        return
    if files:
        headings = ("NAME", "SIZE", "TOKENS", "HITS", "STORED", "USED", "NOTE")
        print_table(headings, map(_row, files), right=("SIZE", "TOKENS", "HITS", "USED"))
    say(_summary_line(found))


def _row(file: CacheEntry) -> list[str]:
    return [
        file.name[:12] if file.valid else file.name,
        format_size(file.size),
        _number(file.tokens),
        _number(file.hits),
        stored_when(file.reason),
        _ago(file.last_used),
        _notes(file),
    ]


def _notes(file: CacheEntry) -> str:
    rank, guard = file.victim_rank, file.guarded_until
    notes = (
        file.problem and f"ignored: {file.problem}",
        file.role,
        "kept" if file.kept else None,
        f"guarded {format_duration(guard - time.time())}" if guard else None,
        f"next {rank}" if rank and rank <= _NEXT_VICTIMS else None,
    )
    return ", ".join(filter(None, notes))


def _number(value: int | None) -> str:
    return "n/a" if value is None else f"{value:,}"


def _ago(when: float | None) -> str:
    return f"{format_duration(max(time.time() - when, 0))} ago" if when else "n/a"


def _summary_line(found: CacheListing) -> str:
    line = f"{counted(found.entries, 'checkpoint')}, {format_size(found.bytes)}"
    if found.ignored_files:
        line += f"; {counted(found.ignored_files, 'ignored file')}, {format_size(found.ignored_bytes)}"
    return f"{line}, in {found.dir}"


@cache.command()
@click.argument("name", shell_complete=completers.checkpoints)
@click.option("--show-text", is_flag=True, help="Also print the prompt that it holds.")
@dir_option
@json_option
@home_option
def show(name: str, show_text: bool, directory: Path | None, as_json: bool) -> None:
    """Show one file's header and history. The start of its name is enough.

    \b
    Example:
      ds4ctl cache show 12e3f6
    """
    if directory is None and os.sep in name:
        directory = Path(name).parent
    found = list_cache(current_home(), directory, lineage=True)
    file = find_file(found.files, name)
    header = _inspect(Path(found.dir), file.name).header
    split = byte_split(header) if header and file.valid else None
    is_ours = not directory and kv.CHECKPOINT_NAME.fullmatch(file.name)
    events = _events_of(file.name) if is_ours else []
    text = {"text": _text(Path(found.dir), file.name)} if show_text else {}
    if as_json:
        print_json({**asdict(file), "split": split, "events": [event.to_json() for event in events], **text})
        return
    fields = [("File", f"{found.dir}/{file.name}"), ("Size", format_size(file.size))]
    fields += [
        (f"  {part.replace('_', ' ')}", size_and_share(size, file.size))
        for part, size in (split or {}).items()
    ]
    if notes := _notes(file):
        fields.append(("Notes", notes))
    if file.parent:
        fields.append(("Extends", file.parent))
    if file.tokens:
        fields += [
            ("Tokens", f"{file.tokens:,} ({file.text_bytes:,} bytes of text)"),
            ("Stored", f"{_ago(file.created_at)}, {stored_when(file.reason)}"),
            ("Hits", f"{file.hits:,}, last used {_ago(file.last_used)}"),
            (
                "Writer",
                f"model {file.model_id}, {file.quant_bits}-bit, ctx {file.ctx_size}, "
                f"payload ABI {file.payload_abi}",
            ),
        ]
    if events:
        fields.append(("History", "\n".join(map(event_line, events))))
    print_fields(fields)
    if text:
        say(f"\n{text['text']}")


def _events_of(name: str) -> list[Event]:
    with suppress(Failed), open_ledger(current_home().database) as ledger:
        return ledger.events(20, file=name)
    return []


def _inspect(directory: Path, name: str) -> kv.CacheFile:
    return kv.inspect(str(directory), name, os.lstat(directory / name))


def _text(directory: Path, name: str) -> str:
    if not (header := _inspect(directory, name).header):
        raise Failed(f"{name} is not a checkpoint, so it has no text.")
    try:
        with kv.opened(directory / name) as descriptor:
            return b"".join(kv.text_blocks(descriptor, header)).decode(errors="replace")
    except ValueError as error:
        raise Failed(f"Cannot read the text of {name}: {error}.") from error


@cache.command()
@dir_option
@json_option
@home_option
def verify(directory: Path | None, as_json: bool) -> None:
    """Check that each file is whole and that its text matches its name.

    Tensors carry no checksum, so damage inside them cannot be seen. Nothing is changed.

    \b
    Example:
      ds4ctl cache verify
    """
    found = list_cache(current_home(), directory)
    folder, problems = Path(found.dir), []
    for file in sorted(found.files, key=lambda file: file.name):
        with suppress(FileNotFoundError):
            if problem := file.problem or find_damage(folder, _inspect(folder, file.name)):
                problems.append((file, problem))
    if as_json:
        listed = [{"name": file.name, "size": file.size, "problem": problem} for file, problem in problems]
        print_json({"checked": len(found.files), "problems": listed})
        return
    if problems:
        rows = [(file.name, format_size(file.size), problem) for file, problem in problems]
        print_table(("NAME", "SIZE", "PROBLEM"), rows, right=("SIZE",))
    say(f"Checked {counted(len(found.files), 'file')}: {len(problems) or 'none'} with problems.")
