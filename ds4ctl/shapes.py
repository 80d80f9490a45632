"""JSON that something else may have written: read within limits, and held against our annotations."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ds4ctl.units import MIB

LARGEST_FILE = 4 * MIB


def read_json(path: Path) -> Any:
    """Raises ValueError for a file that is not JSON, too large or too deep."""
    # A FIFO would block an ordinary open for ever.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        if size > LARGEST_FILE:
            raise ValueError(f"it is over {LARGEST_FILE // MIB} MiB")
        try:
            return json.loads(file.read(size))
        except RecursionError:
            raise ValueError("it is nested too deep") from None


def fits(value: Any, kind: Any) -> bool:
    """Whether the value has this type, and is one that SQLite and the system's calls can take."""
    origin, inner = get_origin(kind), get_args(kind)
    if kind is Any:
        return True
    if origin is UnionType:
        return any(fits(value, choice) for choice in inner)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(
            fits(key, inner[0]) and fits(item, inner[1]) for key, item in value.items()
        )
    if origin in (list, tuple):
        return isinstance(value, list | tuple) and all(fits(item, inner[0]) for item in value)
    if is_dataclass(kind):
        return type(value) is kind and all(fits(getattr(value, f.name), f.type) for f in fields(kind))
    if kind in (int, float):
        return type(value) in (int, kind) and abs(value) < 2**63 and math.isfinite(value)
    if kind in (str, Path):
        return isinstance(value, kind) and _is_system_text(str(value))
    return isinstance(value, origin or kind)


def _is_system_text(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False
