"""A setup is a build with the settings that can keep it from working. A failed change goes back to one.

The address and [proxy] are no part of it, so going back never opens a node that the config has closed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from ds4ctl.build.store import Build
from ds4ctl.config.settings import Config

_ADDRESS_FLAGS = ("--host", "--port")


@dataclass(frozen=True)
class Setup:
    build: Build
    model: Path
    ctx: int
    args: tuple[str, ...] = ()
    env: Mapping[str, str] | None = None
    binary: str | None = None
    backend: str = "auto"
    cache_dir: Path | None = None
    preset: str | None = None

    @classmethod
    def of(cls, config: Config, build: Build) -> "Setup":
        server = config.server
        launched = (server.model, server.ctx, server.args, server.env or None, server.binary)
        return cls(build, *launched, config.build.backend, config.cache.dir, server.preset)

    def on(self, config: Config) -> Config:
        """The config with this setup's settings in place of its own."""
        args, address = self.args, _address(config.server.args)
        if _address(args) != address:
            args = (*_without_address(args), *address)
        preset = self.preset if self.preset in config.presets else None
        server = replace(config.server, model=self.model, ctx=self.ctx, args=args, env=self.env or {})
        return replace(
            config,
            server=replace(server, binary=self.binary, preset=preset),
            written_server=config.written_server or (config.server if preset else None),
            build=replace(config.build, backend=self.backend),
            cache=replace(config.cache, dir=self.cache_dir),
        )

    def differences(self, other: "Setup") -> list[str]:
        """The names of the settings that differ, and `build` for another build."""
        ours, theirs = self._by_name(), other._by_name()
        return [name for name in ours if ours[name] != theirs[name]]

    def is_like(self, other: "Setup | None") -> bool:
        return other is not None and not self.differences(other)

    def _by_name(self) -> dict[str, object]:
        return {
            # A dev tree or a package is replaced in place, so its earlier state cannot be gone back to.
            "build": self.build.id if self.build.is_kept else self.build.dir,
            "build.backend": self.backend == "cpu" and not self.build.is_kept,
            "server.model": self.model,
            "server.ctx": self.ctx,
            "server.args": _without_address(self.args),
            "server.env": self.env,
            "server.binary": self.binary,
            "cache.dir": self.cache_dir,
        }


@dataclass(frozen=True)
class Trials:
    """What is known of the setups that have been tried. It outlasts the daemon."""

    worked: Setup | None = None
    """The last setup that the config asked for and that served."""
    failed: Setup | None = None
    """A setup that the config asked for and that was taken back. Only `restart` and `start` try it again."""
    reason: str = ""
    is_open: bool = False
    """Whether the server that runs, or else the next one, has yet to be verified."""


def _address(args: Sequence[str]) -> list[str]:
    return [word for pair in pairwise(args) if pair[0] in _ADDRESS_FLAGS for word in pair]


def _without_address(args: Sequence[str]) -> list[str]:
    pairs = pairwise(("", *args))
    return [word for before, word in pairs if word not in _ADDRESS_FLAGS and before not in _ADDRESS_FLAGS]
