"""`cache`: what is in a cache directory."""

import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ds4ctl.cache.ledger.events import Event
from ds4ctl.cache.ledger.reader import open_ledger
from ds4ctl.cli.cache_changes import keep, prune
from ds4ctl.cli.cache_diff import diff
from ds4ctl.cli.cache_simulate import simulate
from ds4ctl.cli.history import event_line
from ds4ctl.cli.options import current_home, dir_option, home_option, json_option
from ds4ctl.cli.output import print_fields, print_json, print_table, say
from ds4ctl.config.load import load_config
from ds4ctl.ds4 import kv
from ds4ctl.ds4.payload import byte_split
from ds4ctl.ds4.payload import verify as find_damage
from ds4ctl.errors import Failed
from ds4ctl.queries.cache_listing import list_cache, pick
from ds4ctl.units import counted, format_duration, format_share, format_size

_SORT_KEYS = {"used": "last_used", "size": "size", "tokens": "tokens", "hits": "hits"}
_NEXT_VICTIMS = 3
_DAY = 86400
_WRITES_DAYS = 7


@click.group()
@home_option
def cache() -> None:
    """List, check, prune and simulate the disk KV cache.

    \b
    Example:
      ds4ctl cache ls
      ds4ctl cache stats --dir ~/.pi/ds4/kv    # any directory; no daemon or config needed
    """


for _command in (diff, keep, prune, simulate):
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
    files = sorted(found["files"], key=lambda file: (-(file[_SORT_KEYS[sort]] or 0), file["name"]))
    if as_json:
        print_json(files)
        return
    if files:
        headings = ("NAME", "SIZE", "TOKENS", "HITS", "REASON", "USED", "NOTE")
        print_table(headings, map(_row, files), right=("SIZE", "TOKENS", "HITS", "USED"))
    say(_footing(found))


def _row(file: dict[str, Any]) -> list[str]:
    return [
        file["name"][:12] if file["valid"] else file["name"],
        format_size(file["size"]),
        _number(file["tokens"]),
        _number(file["hits"]),
        file["reason"] or "n/a",
        _ago(file["last_used"]),
        _notes(file),
    ]


def _notes(file: dict[str, Any]) -> str:
    rank, guard = file["victim_rank"], file["guarded_until"]
    notes = (
        file["problem"] and f"ignored: {file['problem']}",
        file["role"],
        file["kept"] and "kept",
        guard and f"guarded {format_duration(guard - time.time())}",
        rank and rank <= _NEXT_VICTIMS and f"next {rank}",
    )
    return ", ".join(filter(None, notes))


def _number(value: int | None) -> str:
    return "n/a" if value is None else f"{value:,}"


def _ago(when: float | None) -> str:
    return f"{format_duration(max(time.time() - when, 0))} ago" if when else "n/a"


def _footing(found: dict[str, Any]) -> str:
    line = f"{counted(found['entries'], 'checkpoint')}, {format_size(found['bytes'])}"
    if found["ignored_files"]:
        line += f"; {counted(found['ignored_files'], 'ignored file')}, {format_size(found['ignored_bytes'])}"
    return f"{line}, in {found['dir']}"


@cache.command()
@click.argument("name")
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
    file = pick(found["files"], name)
    header = _inspect(Path(found["dir"]), file["name"]).header
    split = byte_split(header) if header and file["valid"] else None
    is_ours = not directory and kv.CHECKPOINT_NAME.fullmatch(file["name"])
    events = _events_of(file["name"]) if is_ours else []
    text = {"text": _text(Path(found["dir"]), file["name"])} if show_text else {}
    if as_json:
        print_json({**file, "split": split, "events": [event.to_json() for event in events], **text})
        return
    fields = [("File", f"{found['dir']}/{file['name']}"), ("Size", format_size(file["size"]))]
    fields += [
        (f"  {part.replace('_', ' ')}", _part(size, file["size"])) for part, size in (split or {}).items()
    ]
    if notes := _notes(file):
        fields.append(("Notes", notes))
    if file["parent"]:
        fields.append(("Extends", file["parent"]))
    if file["tokens"]:
        fields += [
            ("Tokens", f"{file['tokens']:,} ({file['text_bytes']:,} bytes of text)"),
            ("Stored", f"{_ago(file['created_at'])}, reason {file['reason']}"),
            ("Hits", f"{file['hits']:,}, last used {_ago(file['last_used'])}"),
            (
                "Writer",
                "model {model_id}, {quant_bits}-bit, ctx {ctx_size}, payload ABI {payload_abi}".format(
                    **file
                ),
            ),
        ]
    if events:
        fields.append(("History", "\n".join(map(event_line, events))))
    print_fields(fields)
    if text:
        say(f"\n{text['text']}")


def _events_of(name: str) -> list[Event]:
    with suppress(Failed), open_ledger(current_home().database) as history:
        return history.events(20, file=name)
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
def stats(directory: Path | None, as_json: bool) -> None:
    """Show what the cache's bytes are spent on.

    \b
    Example:
      ds4ctl cache stats
    """
    found = list_cache(current_home(), directory)
    entries = [file for file in found["files"] if file["counted"]]
    by_reason: Counter[str] = Counter()
    for file in entries:
        by_reason[file["reason"]] += file["size"]
    result = {
        **{
            key: found[key]
            for key in ("dir", "entries", "bytes", "budget_bytes", "ignored_files", "ignored_bytes")
        },
        "tokens": sum(file["tokens"] for file in entries),
        "never_hit_bytes": sum(file["size"] for file in entries if not file["hits"]),
        "bytes_by_reason": dict(by_reason.most_common()),
        **_writes(ours=directory is None),
        "other_dirs": [] if directory else _other_dirs(),
    }
    if as_json:
        print_json(result)
        return
    total, unread = result["bytes"], result["never_read_share"]
    written = f"{format_size(result['written_bytes_per_day'])} a day, {unread or 0:.0%} of it never read"
    print_fields(
        [
            ("Directory", result["dir"]),
            ("Checkpoints", f"{result['entries']}, holding {result['tokens']:,} tokens"),
            ("Size", f"{format_size(total)}; budget {format_size(result['budget_bytes'])}"),
            *((f"  {reason}", _part(size, total)) for reason, size in by_reason.most_common()),
            ("Never hit", _part(result["never_hit_bytes"], total)),
            ("Written", "n/a" if unread is None else written),
            (
                "Ignored",
                f"{counted(result['ignored_files'], 'file')}, {format_size(result['ignored_bytes'])}",
            ),
            *(("Other cache", _other_dir(other)) for other in result["other_dirs"]),
        ]
    )


def _other_dirs() -> list[dict[str, Any]]:
    from ds4ctl.server.cache_dirs import other_caches

    home = current_home()
    with suppress(Failed):
        return other_caches(home, load_config(home.config))
    return []


def _other_dir(other: dict[str, Any]) -> str:
    use = "a kept build uses it" if other["used"] else "`ds4ctl cache prune --old-dirs` removes it"
    return f"{format_size(other['size'])} in {other['dir']}; {use}"


def _writes(ours: bool) -> dict[str, Any]:
    """From the last week of the ledger. Less than a day counts as a day, so that nothing is extrapolated."""
    first, written, unread, now = None, 0, 0, time.time()
    if ours:
        with suppress(Failed), open_ledger(current_home().database) as history:
            first, written, unread = history.writes_since(now - _WRITES_DAYS * _DAY)
    return {
        "written_bytes_per_day": round(written / max((now - first) / _DAY, 1)) if first else None,
        "never_read_share": round(unread / written, 4) if written else None,
    }


def _part(size: int, total: int) -> str:
    return f"{format_size(size)} ({format_share(size, total)})"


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
    folder, problems = Path(found["dir"]), []
    for file in sorted(found["files"], key=lambda file: file["name"]):
        with suppress(FileNotFoundError):
            if problem := file["problem"] or find_damage(folder, _inspect(folder, file["name"])):
                problems.append({"name": file["name"], "size": file["size"], "problem": problem})
    if as_json:
        print_json({"checked": len(found["files"]), "problems": problems})
        return
    if problems:
        rows = [(entry["name"], format_size(entry["size"]), entry["problem"]) for entry in problems]
        print_table(("NAME", "SIZE", "PROBLEM"), rows, right=("SIZE",))
    say(f"Checked {counted(len(found['files']), 'file')}: {len(problems) or 'none'} with problems.")
