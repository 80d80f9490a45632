"""A node's first config: a commented file that fits the machine."""

import os
import shutil
import socket
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ds4ctl.config.edit import editing
from ds4ctl.config.schema import SECTIONS, effective
from ds4ctl.config.settings import Config, ServerSettings
from ds4ctl.config.toml_file import format_key, format_value
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.units import GIB, MIB

# On coding agents' traffic, this comes within a few percent of an unlimited cache.
_LARGEST_BUDGET = 128 * GIB


def free_space(folder: Path) -> int:
    """Bytes free on the disk that holds the folder, or will."""
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if os.path.exists(path))).free


def held_bytes(cache: Path) -> int:
    total = 0
    with suppress(OSError):
        for path in cache.glob("*.kv"):
            with suppress(OSError):
                total += path.stat().st_size
    return total


def free_port_after(port: int) -> int:
    for candidate in range(port + 1, port + 100):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((ServerSettings.host, candidate))
            return candidate
    return port + 1


def fitted_budget(free: int, held: int = 0) -> int:
    """128 GiB, or a quarter of the free space if that is less: the server can overshoot its budget.

    It is never below what an adopted cache holds, or the first start would purge the difference.
    """
    share = min(_LARGEST_BUDGET, free // 4)
    unit = GIB if share >= GIB else MIB
    return max(share // unit * unit, -(-held // unit) * unit, MIB)


def template_text(chosen: Mapping[str, Any], detected_backend: str | None) -> str:
    """`chosen` maps dotted keys to TOML values, and has server.model at least."""
    defaults = effective(Config(server=ServerSettings(Path())))
    values = {
        format_key(key): value_type.to_toml(value) for key, value_type, value in defaults if value is not None
    }
    values |= chosen
    lines = ["# Settings for ds4ctl. After an edit, run `ds4ctl config check` and `ds4ctl config reload`."]
    for section_name, section in SECTIONS.items():
        shown = {name: setting for name, setting in section.settings.items() if setting.in_template}
        if shown:
            lines += ["", f"[{section_name}]"]
        for name, setting in shown.items():
            key, comment = f"{section_name}.{name}", setting.help
            if key == "build.backend":
                comment += f" Found here: {detected_backend or 'no GPU backend'}."
            lines.append(f"# {comment}")
            if key in values:
                lines.append(f"{name} = {format_value(values[key])}")
            else:
                lines.append(f"# {name} = {format_value(setting.example)}")
    return "\n".join(lines) + "\n"


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(
            f"{path} already exists.",
            "Change it with `ds4ctl config set KEY VALUE`, or add --force to start afresh with a backup.",
        )


def write_first_config(path: Path, data: bytes, *, replace: bool) -> Path | None:
    """Returns the backup of the config that it replaced, if there was one."""
    with editing(path):
        if not replace:
            refuse_existing(path)
        backup = None
        if path.is_file():
            names = (path.with_name(f"{path.name}.bak{number if number > 1 else ''}") for number in count(1))
            backup = next(name for name in names if not os.path.lexists(name))
            write_atomically(backup, path.read_bytes())
        write_atomically(path, data)
        return backup
