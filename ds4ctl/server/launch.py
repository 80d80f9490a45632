"""Exactly how the server is started, given a config and a build."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from ds4ctl.build.store import Build
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import CacheSettings, Config
from ds4ctl.ds4.flags import DEFAULT_LOCK_FILE, ServerFlags, sets_budget
from ds4ctl.ds4.gguf import weights_digest
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.units import MIB


@dataclass(frozen=True)
class LaunchSpec:
    build: Build
    settings: Mapping[str, tuple[str, ...]]
    """The arguments, by the setting that each comes from."""
    env: Mapping[str, str]
    weights: str | None
    """None if the model cannot be read."""

    @property
    def args(self) -> list[str]:
        return [arg for args in self.settings.values() for arg in args]

    @cached_property
    def flags(self) -> ServerFlags:
        return ServerFlags.read(self.args, self.build.dir)

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.env}

    @property
    def lock_file(self) -> Path:
        return self.build.dir / (self.environment.get("DS4_LOCK_FILE") or DEFAULT_LOCK_FILE)

    @property
    def cache_owner(self) -> str | None:
        return _cache_owner(self.weights, self.build)

    def cache_target(self, cache: CacheSettings, running: bool = False) -> CacheTarget:
        """The governor's settings need no restart, and neither does a budget below the server's own."""
        flags, governed = self.flags, cache.policy == "lineage"
        own_budget = sets_budget(self.settings["server.args"])
        budget = min(cache.budget, flags.budget) if governed and not own_budget else flags.budget
        return CacheTarget(
            directory=flags.cache_dir,
            budget=budget,
            traits=self.build.traits,
            build=self.build.id,
            ctx=flags.ctx,
            min_tokens=flags.min_tokens,
            governed=governed,
            running=running,
            overdraft=flags.budget - budget,
            guard_seconds=cache.guard_seconds,
        )

    def differences(self, other: "LaunchSpec") -> list[str]:
        """The settings that a restart would apply, to get from this launch to the other. It blocks."""
        names = [name for name, args in other.settings.items() if not self._has(name, args)]
        if other.weights is None and self.flags.model == other.flags.model:
            # The loaded model has gone from the disk, which is no reason to give it up.
            names = [name for name in names if name != "cache.dir" or other.settings[name]]
        elif self.weights != other.weights:
            names = ["server.model", *(name for name in names if name != "cache.dir")]
        if self.env != other.env:
            names.append("server.env")
        if self.build.id != other.build.id:
            names.append("build")
        return list(dict.fromkeys(names))

    def _has(self, name: str, args: tuple[str, ...]) -> bool:
        own = self.settings.get(name)
        if own and args and own != args and name in ("server.model", "cache.dir"):
            # A link gives a file another name, and changes nothing for the server.
            return os.path.realpath(own[-1]) == os.path.realpath(args[-1])
        return own == args


def plan_launch(home: Home, config: Config, build: Build) -> LaunchSpec:
    weights = _weights(configured_flags(config, build.dir).model)
    owner = _cache_owner(weights, build)
    cache_dir = config.cache.dir or (home.caches / owner if owner else None)
    return LaunchSpec(build, _arguments_by_setting(config, cache_dir), config.server.env, weights)


def configured_flags(config: Config, cwd: Path) -> ServerFlags:
    """The flags that a start in `cwd` would have. This reads no file.

    `cache_dir` is None unless the config names a directory, because the default depends on the model.
    """
    arguments = _arguments_by_setting(config, config.cache.dir)
    return ServerFlags.read([arg for args in arguments.values() for arg in args], cwd)


def _arguments_by_setting(config: Config, cache_dir: Path | None) -> dict[str, tuple[str, ...]]:
    server, cache = config.server, config.cache
    ceiling = cache.budget + (cache.overdraft if cache.policy == "lineage" else 0)
    return {
        "build.backend": ("--cpu",) if config.build.backend == "cpu" else (),
        "server.model": ("-m", str(server.model)),
        "server.host": ("--host", server.host),
        "server.port": ("--port", str(server.port)),
        "server.ctx": ("--ctx", str(server.ctx)),
        "cache.dir": ("--kv-disk-dir", str(cache_dir)) if cache_dir else (),
        "cache.budget": ("--kv-disk-space-mb", str(ceiling // MIB)),
        "server.args": server.args,
    }


def target_before_launch(cache: CacheSettings) -> CacheTarget:
    """All that the settings say of a cache on which no server has run yet."""
    governed = cache.policy == "lineage"
    return CacheTarget(cache.dir, cache.budget, governed=governed, guard_seconds=cache.guard_seconds)


def _cache_owner(weights: str | None, build: Build) -> str | None:
    """The server cannot tell weights apart, and one payload format poisons another's cache."""
    return weights and f"{weights[:16]}-abi{build.traits.payload_abi or 0}"


def _weights(model: Path) -> str | None:
    try:
        status = model.stat()
        return _digest(model, status.st_ino, status.st_size, status.st_ctime_ns) if model.is_file() else None
    except (OSError, BadInput):
        return None


@lru_cache(maxsize=4)
def _digest(model: Path, *_state_of_file: int) -> str:
    return weights_digest(model)
