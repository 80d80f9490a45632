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
from ds4ctl.config.schema import effective
from ds4ctl.config.settings import CacheSettings, Config, ServerSettings
from ds4ctl.config.toml_file import format_key, format_value
from ds4ctl.errors import BadInput
from ds4ctl.files import write_atomically
from ds4ctl.units import GIB, MIB

# Section to (setting, comment, example). One with an example is commented out until it has a value.
_LAYOUT: dict[str, list[tuple[str, str, str | None]]] = {
    "source": [
        ("repo", "A git URL or a local path.", None),
        ("ref", "What `ds4ctl update` follows. `up`, `pin` and `update` record the commit as `pin`.", None),
        ("checkout", "Where the clone lives. A symlink here is a dev tree, and is never moved.", "~/src/ds4"),
    ],
    "build": [
        ("backend", "auto, metal, cuda, cuda-spark, rocm or cpu. auto never picks cpu.", None),
        ("vars", 'Variables for make, such as { CUDA_ARCH = "sm_120" }.', None),
    ],
    "server": [
        ("model", "The GGUF file to serve.", None),
        ("host", 'The server has no authentication: "0.0.0.0" opens it to your network.', None),
        ("port", "", None),
        ("ctx", "Context size in tokens.", None),
        ("args", "More flags for ds4-server, one word an item. They come last, so they win.", None),
        ("env", 'Variables for ds4-server, such as { DS4_LOCK_FILE = "/tmp/second.lock" }.', None),
    ],
    "cache": [
        ("dir", "Holds prompts in clear. Default: a private folder for each set of weights.", "~/ds4-kv"),
        ("budget", "Disk space for the KV cache. G and GB mean GiB, as they do to the server.", None),
    ],
}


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
    """The default, or a quarter of the free space if that is less: the server can overshoot its budget.

    It is never below what an adopted cache holds, or the first start would purge the difference.
    """
    share = min(CacheSettings.budget, free // 4)
    unit = GIB if share >= GIB else MIB
    return max(share // unit * unit, -(-held // unit) * unit, MIB)


def starter_text(chosen: Mapping[str, Any], detected_backend: str | None) -> str:
    """`chosen` maps dotted keys to TOML values, and has server.model at least."""
    defaults = effective(Config(ServerSettings(Path())))
    values = {format_key(key): kind.written(value) for key, kind, value in defaults if value is not None}
    values |= chosen
    lines = ["# Settings for ds4ctl. After an edit, run `ds4ctl config check` and `ds4ctl config reload`."]
    for section, rows in _LAYOUT.items():
        lines += ["", f"[{section}]"]
        for name, comment, example in rows:
            key = f"{section}.{name}"
            if key == "build.backend":
                comment += f" Found here: {detected_backend or 'no GPU backend'}."
            if comment:
                lines.append(f"# {comment}")
            lines.append(f"{'' if key in values else '# '}{name} = {format_value(values.get(key, example))}")
    return "\n".join(lines) + "\n"


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(
            f"{path} already exists.",
            "Change it with `ds4ctl config set KEY VALUE`, or add --force to start afresh with a backup.",
        )


def write_starter(path: Path, data: bytes, *, replace: bool) -> Path | None:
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
