"""Events and cache files as rows of their tables, and back."""

import json
from collections.abc import Mapping
from typing import Any

from ds4ctl.api.event_base import COMMON_FIELDS
from ds4ctl.api.events import Event, decode_event
from ds4ctl.ds4.kv import CacheFile, Header

Row = dict[str, Any]

# SQLite's integers are signed, and an inode number may use all 64 bits.
_LARGEST_INTEGER = 2**63 - 1


def storable_name(name: str) -> str:
    """SQLite takes only Unicode, and a file's name can be any bytes."""
    return name.encode(errors="backslashreplace").decode()


def event_row(event: Event) -> Row:
    """The fields of the event's own kind go into `detail`, as JSON."""
    fields = event.to_json()
    row = {name: fields.pop(name) for name in COMMON_FIELDS}
    row["file"] = event.file and storable_name(event.file)
    # Unlike msgspec, the json module can write a path that is not Unicode.
    row["detail"] = json.dumps(fields, separators=(",", ":"))
    return row


def event_from_row(row: Mapping[str, Any]) -> Event:
    common = {name: row[name] for name in COMMON_FIELDS}
    try:
        fields = {**json.loads(row["detail"]), **common}
    except (ValueError, TypeError):
        fields = common
    return decode_event(fields)


def file_row(file: CacheFile) -> Row:
    return {
        "name": storable_name(file.name),
        "size": file.size,
        "modified_ns": file.modified_ns & _LARGEST_INTEGER,
        "inode": file.inode & _LARGEST_INTEGER,
        "problem": file.problem,
        **(file.header._asdict() if file.header else dict.fromkeys(Header._fields)),
    }


def file_from_row(row: Mapping[str, Any]) -> CacheFile:
    header = None if row["version"] is None else Header(**{name: row[name] for name in Header._fields})
    return CacheFile(row["name"], row["size"], row["modified_ns"], row["inode"], row["problem"], header)
