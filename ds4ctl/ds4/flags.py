"""The server's command line."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.units import GIB, MIB

DEFAULT_LOCK_FILE = "/tmp/ds4.lock"
DEFAULT_MIN_TOKENS = 512
DEFAULT_COLD_MAX = 30_000
DEFAULT_CONTINUED = 10_000
DEFAULT_TRIM = 32
DEFAULT_ALIGN = 2048
BUDGET_FLAG = "--kv-disk-space-mb"
COLD_MAX_FLAG = "--kv-cache-cold-max-tokens"
CONTINUED_FLAG = "--kv-cache-continued-interval-tokens"


def flag_value(args: Sequence[str], *flags: str) -> str | None:
    """The value of a flag's last occurrence, which is the one that the server uses."""
    return next((args[at + 1] for at in range(len(args) - 2, -1, -1) if args[at] in flags), None)


def _number(args: Sequence[str], default: int, *flags: str) -> int:
    try:
        return int(flag_value(args, *flags) or default)
    except ValueError:
        return default  # The server will refuse it, in its own words.


def working_directory(args: Sequence[str], cwd: Path) -> Path:
    return cwd / (flag_value(args, "--chdir") or "")


def runs_on_cpu(args: Sequence[str]) -> bool:
    """Whether a build for a GPU is told not to use it."""
    return "--cpu" in args or flag_value(args, "--backend") == "cpu" or flag_value(args, "--gpu-vram") == "0"


def sets_budget(args: Sequence[str]) -> bool:
    return flag_value(args, BUDGET_FLAG) is not None


def without_flags(args: Sequence[str], flags: Collection[str]) -> tuple[str, ...]:
    """Each of these flags takes one value, which goes with it."""
    dropped = {place for at, arg in enumerate(args) if arg in flags for place in (at, at + 1)}
    return tuple(arg for at, arg in enumerate(args) if at not in dropped)


def with_flags(args: Sequence[str], values: Mapping[str, int]) -> tuple[str, ...]:
    """The arguments with these flags at the end, and nowhere else."""
    return (*without_flags(args, values), *(word for flag in values for word in (flag, str(values[flag]))))


@dataclass(frozen=True)
class ServerFlags:
    """The values that the server takes from a command line, with its own defaults for the rest."""

    model: Path
    host: str
    port: int
    ctx: int
    cache_dir: Path | None
    budget: int
    min_tokens: int
    cold_max: int
    """The longest first prompt that gets a cold checkpoint, in tokens."""
    continued: int
    """The tokens between two checkpoints of a growing conversation."""
    trim: int
    align: int
    prefill_chunk: int | None
    """None leaves it to the model."""
    slots: int
    """How many conversations the server keeps in memory."""
    layers: str | None
    """The span of layers that this process holds, as typed. None means the whole model."""
    streams_from_ssd: bool
    expert_cache_bytes: int | None
    """The memory for streamed experts. None if it is not given as a size."""
    is_worker: bool

    @classmethod
    def read(cls, args: Sequence[str], cwd: Path) -> "ServerFlags":
        cwd = working_directory(args, cwd)
        cache_dir = flag_value(args, "--kv-disk-dir")
        expert_cache = re.fullmatch(
            r"(\d{1,6})GB", flag_value(args, "--ssd-streaming-cache-experts") or "", re.I
        )
        return cls(
            model=cwd / (flag_value(args, "-m", "--model") or "ds4flash.gguf"),
            host=flag_value(args, "--host") or "127.0.0.1",
            port=_number(args, 8000, "--port") % 65536,
            ctx=_number(args, 32768, "-c", "--ctx"),
            cache_dir=cwd / cache_dir if cache_dir else None,
            budget=_number(args, 4096, BUDGET_FLAG) * MIB,
            min_tokens=_number(args, DEFAULT_MIN_TOKENS, "--kv-cache-min-tokens"),
            cold_max=_number(args, DEFAULT_COLD_MAX, COLD_MAX_FLAG),
            continued=_number(args, DEFAULT_CONTINUED, CONTINUED_FLAG),
            trim=_number(args, DEFAULT_TRIM, "--kv-cache-boundary-trim-tokens"),
            align=_number(args, DEFAULT_ALIGN, "--kv-cache-boundary-align-tokens"),
            prefill_chunk=max(_number(args, 0, "--prefill-chunk"), 0) or None,
            slots=max(_number(args, 1, "--batched-session"), 1),
            layers=flag_value(args, "--layers"),
            streams_from_ssd="--ssd-streaming" in args,
            expert_cache_bytes=int(expert_cache[1]) * GIB if expert_cache else None,
            is_worker=flag_value(args, "--role") == "worker",
        )

    @property
    def local_host(self) -> str:
        """Where a client on this machine connects."""
        return "127.0.0.1" if self.host in ("0.0.0.0", "localhost") else self.host

    @property
    def url(self) -> str | None:
        return None if self.is_worker else f"http://{self.local_host}:{self.port}"
