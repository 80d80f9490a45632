"""JSON that something else may have written: read within limits, and held against our annotations."""

import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from ds4ctl.files import LARGEST_JSON_FILE as LARGEST_FILE
from ds4ctl.files import read_json

__all__ = ["LARGEST_FILE", "fits", "read_json"]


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
