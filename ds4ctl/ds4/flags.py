"""The server's command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.units import MIB

DEFAULT_LOCK_FILE = "/tmp/ds4.lock"


def value_of(args: Sequence[str], *flags: str) -> str | None:
    """The value of a flag's last occurrence, which is the one that the server uses."""
    return next((args[at + 1] for at in range(len(args) - 2, -1, -1) if args[at] in flags), None)


def number_of(args: Sequence[str], default: int, *flags: str) -> int:
    try:
        return int(value_of(args, *flags) or default)
    except ValueError:
        return default  # The server will refuse it, in its own words.


@dataclass(frozen=True)
class ServerFlags:
    """What a command line comes to, once the user's own arguments have had the last word."""

    model: Path
    host: str
    port: int
    ctx: int
    cache_dir: Path | None
    budget: int
    min_tokens: int
    is_worker: bool

    @classmethod
    def read(cls, args: Sequence[str], cwd: Path) -> "ServerFlags":
        cwd /= value_of(args, "--chdir") or ""
        cache_dir = value_of(args, "--kv-disk-dir")
        return cls(
            model=cwd / (value_of(args, "-m", "--model") or "ds4flash.gguf"),
            host=value_of(args, "--host") or "127.0.0.1",
            port=number_of(args, 8000, "--port") % 65536,
            ctx=number_of(args, 32768, "-c", "--ctx"),
            cache_dir=cwd / cache_dir if cache_dir else None,
            budget=number_of(args, 4096, "--kv-disk-space-mb") * MIB,
            min_tokens=number_of(args, 512, "--kv-cache-min-tokens"),
            is_worker=value_of(args, "--role") == "worker",
        )

    @property
    def local_host(self) -> str:
        """Where a client on this machine connects."""
        return "127.0.0.1" if self.host in ("0.0.0.0", "localhost") else self.host

    @property
    def url(self) -> str | None:
        return None if self.is_worker else f"http://{self.local_host}:{self.port}"
