"""Exactly how the server is started, given a config and a build."""

import os
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path

from ds4ctl.build.store import Build, as_configured
from ds4ctl.cache.defaults import tuned_flags
from ds4ctl.cache.target import CacheTarget
from ds4ctl.config.settings import CacheSettings, Config
from ds4ctl.config.toml_file import format_key
from ds4ctl.ds4.flags import (
    COLD_MAX_FLAG,
    DEFAULT_LOCK_FILE,
    ServerFlags,
    flag_value,
    sets_budget,
    with_flags,
    without_flags,
    working_directory,
)
from ds4ctl.ds4.gguf import tensors_digest, weights_digest
from ds4ctl.ds4.model_file import has_all_shards, shards_of
from ds4ctl.ds4.model_state import state_settings
from ds4ctl.errors import BadInput
from ds4ctl.home import Home
from ds4ctl.server.cache_record import Contents, default_directory
from ds4ctl.units import MIB

PRIVATE_PORTS = (6665, 6666, 6668, 6669, 3659, 4045)
"""Chrome, Firefox and Safari all refuse these "bad ports" of the Fetch standard, and few programs use them.

ds4 checks no header, so on any other port a web page could send to it and go round the proxy.
"""
NOT_WHOLE = "notwhole"
# In late builds `--mtp` is a switch, so a flag may follow it in place of a file.
_INPUTS = ("--mtp", "--mtp-model", "--vision", "--dir-steering-file")
_PATHS = (*_INPUTS, "-m", "--model", "--trace", "--kv-disk-dir")


@dataclass(frozen=True)
class LaunchSpec:
    build: Build
    settings: Mapping[str, tuple[str, ...]]
    """The arguments, by the setting that each comes from."""
    env: Mapping[str, str]
    weights: str | None
    """None if the model cannot be read."""
    resolved_args: tuple[str, ...] | None = None
    """`server.args` as the server gets them, if that is not as they are written."""
    tuned_args: tuple[str, ...] = ()
    """The cache flags that ds4ctl adds. They follow from the settings, and are no reason for a restart."""
    tensors: str | None = None
    """Tells apart models that have the same `weights`. None in a launch of 0.2.0 or earlier."""
    model_setting: str = field(default="server.model", compare=False)
    """The key that a remedy has to name, since a preset's model overrides `server.model`."""
    same_without_proxy_at: tuple[str, int] | None = field(default=None, compare=False)
    """A proxy that is only the default is no reason to restart a server that listens at this address."""

    @property
    def args(self) -> list[str]:
        own = self.settings["server.args"] if self.resolved_args is None else self.resolved_args
        passed = {**self.settings, "server.args": (*self.tuned_args, *own)}
        return [arg for args in passed.values() for arg in args]

    @cached_property
    def flags(self) -> ServerFlags:
        return ServerFlags.read(self.args, self.build.dir)

    @property
    def is_proxied(self) -> bool:
        """If so, `flags` has the server's private address, and not the one that clients use."""
        return "proxy.enabled" in self.settings

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.env}

    @property
    def lock_file(self) -> Path:
        return self.build.dir / (self.environment.get("DS4_LOCK_FILE") or DEFAULT_LOCK_FILE)

    @cached_property
    def state_settings(self) -> dict[str, str]:
        """It blocks."""
        return state_settings(self.args, self.environment, self.build.dir)

    @property
    def cache_contents(self) -> Contents | None:
        """What this launch's checkpoints are made with. It blocks."""
        if not self.weights:
            return None
        return Contents(
            self.weights[:16], self.build.traits.payload_abi or 0, self.state_settings, self.tensors
        )

    def has_cache_settings_of(self, config: Config) -> bool:
        """Whether the settings that decide which checkpoints are usable are the same. This reads no file."""
        planned = _arguments_by_setting(config, config.cache.dir)
        names = ["server.model", "server.ctx", "server.args", *(["cache.dir"] if config.cache.dir else [])]
        return self.env == config.server.env and all(self.settings.get(n) == planned[n] for n in names)

    def moved(self, old_home: Path, new_home: Path, is_running: bool) -> "LaunchSpec":
        """With its paths in the home's new place. A running server still has the old name of its cache."""

        def move(path: Path) -> Path:
            return new_home / path.relative_to(old_home) if path.is_relative_to(old_home) else path

        settings = dict(self.settings)
        if not is_running and (arguments := settings.get("cache.dir")):
            settings["cache.dir"] = (*arguments[:-1], str(move(Path(arguments[-1]))))
        return replace(self, build=replace(self.build, dir=move(self.build.dir)), settings=settings)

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
            model=flags.model.name,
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
        elif self.weights == other.weights and other.tensors == NOT_WHOLE != self.tensors:
            # Nor is the loss of one of its shards.
            names = [name for name in names if name != "cache.dir"]
        elif self.weights != other.weights or self.tensors not in (None, other.tensors):
            names = ["server.model", *(name for name in names if name != "cache.dir")]
        if self.is_proxied or other.is_proxied:
            # The proxy can change its address without the server, and any private port will do.
            names = [name for name in names if name not in ("server.host", "server.port", "proxy.enabled")]
        will_do = not self.is_proxied and other.same_without_proxy_at == (self.flags.host, self.flags.port)
        if self.is_proxied != other.is_proxied and not will_do:
            names.append("proxy.enabled")
        if self.env != other.env:
            names.append("server.env")
        if self.build.program != other.build.program:
            names.append("server.binary")
        if self.build.id != other.build.id:
            names.append("server.binary" if other.build.is_packaged else "build")
        return list(dict.fromkeys(names))

    def _has(self, name: str, args: tuple[str, ...]) -> bool:
        own = self.settings.get(name)
        if own and args and own != args and name in ("server.model", "cache.dir"):
            # A link gives a file another name, and changes nothing for the server.
            return os.path.realpath(own[-1]) == os.path.realpath(args[-1])
        return own == args


def plan_launch(home: Home, config: Config, build: Build) -> LaunchSpec:
    build = as_configured(build, config)
    resolved = without_flags(resolved_server_args(home, config, build.dir), _flags_of_old_init(config))
    arguments = _arguments_by_setting(config, config.cache.dir)
    public = configured_flags(config, build.dir)
    is_proxy_needed = config.has_proxy_settings or config.proxy.api_key_file
    launch = LaunchSpec(
        build,
        _behind_proxy(arguments, private_address(home)) if uses_proxy(config) else arguments,
        config.server.env,
        weights=None,
        resolved_args=None if resolved == config.server.args else resolved,
        model_setting=_model_setting(config),
        same_without_proxy_at=None if is_proxy_needed else (public.host, public.port),
    )
    launch = replace(launch, weights=weights_of(launch.flags.model), tensors=tensors_of(launch.flags.model))
    if not launch.flags.is_worker:
        tuned = {flag: value for flag, value in tuned_flags(launch.flags).items() if flag not in resolved}
        launch = replace(launch, tuned_args=with_flags((), tuned))
    if config.cache.dir or not arguments["cache.budget"] or not (contents := launch.cache_contents):
        return launch
    cache_dir = default_directory(home.caches, contents)
    return replace(launch, settings={**launch.settings, "cache.dir": ("--kv-disk-dir", str(cache_dir))})


def _flags_of_old_init(config: Config) -> list[str]:
    """The `init` of 0.2.0 wrote the tuned flags into server.args, where they do not follow a preset.

    They are known by being exactly the tuned ones for [server]. Any other value is the operator's choice.
    """
    written, preset = config.written_server, config.presets.get(config.server.preset or "")
    if not (written and preset and flag_value(written.args, COLD_MAX_FLAG)):
        return []
    tuned = tuned_flags(configured_flags(config.with_preset(None), Path()))
    if any(flag_value(written.args, flag) != str(value) for flag, value in tuned.items()):
        return []
    return [flag for flag in tuned if flag not in (preset.args or ())]


def _model_setting(config: Config) -> str:
    name = config.server.preset
    return format_key(("presets", name, "model")) if name and config.presets[name].model else "server.model"


def uses_proxy(config: Config) -> bool:
    """A distributed worker takes no requests, so it gets no proxy. Only the proxy checks a key."""
    is_wanted = config.proxy.enabled or config.proxy.api_key_file is not None
    return is_wanted and not configured_flags(config, Path()).is_worker


def private_address(home: Home) -> tuple[str, int]:
    """Where this home's server prefers to listen behind the proxy.

    On Linux all of 127.0.0.0/8 is loopback, so each home has an address of its own. macOS has only one.
    """
    number = zlib.crc32(os.fsencode(home.state))
    own_host = "127." + ".".join(str(1 + byte % 254) for byte in number.to_bytes(4)[:3])
    return own_host if sys.platform == "linux" else "127.0.0.1", PRIVATE_PORTS[number % len(PRIVATE_PORTS)]


def private_arguments(host: str, port: int) -> tuple[str, ...]:
    return ("--host", host, "--port", str(port))


def _behind_proxy(arguments: dict[str, tuple[str, ...]], at: tuple[str, int]) -> dict[str, tuple[str, ...]]:
    """An address in server.args is the proxy's, so the private address has to come after it."""
    private = {"proxy.enabled": private_arguments(*at)}
    others = {name: args for name, args in arguments.items() if name not in ("server.host", "server.port")}
    return others | private if {"--host", "--port"} & set(others["server.args"]) else private | others


def resolved_server_args(home: Home, config: Config, build_dir: Path) -> tuple[str, ...]:
    """Relative paths start beside the config, as in other settings, or in the checkout, as in ds4's guide."""
    folders = (home.config.parent, config.source.checkout or home.checkout)
    return resolve_paths(config.server.args, build_dir, folders)


def configured_flags(config: Config, cwd: Path) -> ServerFlags:
    """The flags that a start in `cwd` would have, with the address that clients use. This reads no file.

    `cache_dir` is None unless the config names a directory, because the default depends on the model.
    """
    arguments = _arguments_by_setting(config, config.cache.dir)
    return ServerFlags.read([arg for args in arguments.values() for arg in args], cwd)


def _arguments_by_setting(config: Config, cache_dir: Path | None) -> dict[str, tuple[str, ...]]:
    server, cache = config.server, config.cache
    ceiling = cache.budget + (cache.overdraft if cache.policy == "lineage" else 0)
    arguments = {
        "build.backend": ("--cpu",) if config.build.backend == "cpu" else (),
        "server.model": ("-m", str(server.model)),
        "server.host": ("--host", server.host),
        "server.port": ("--port", str(server.port)),
        "server.ctx": ("--ctx", str(server.ctx)),
        "cache.dir": ("--kv-disk-dir", str(cache_dir)) if cache_dir else (),
        "cache.budget": ("--kv-disk-space-mb", str(ceiling // MIB)),
        "server.args": server.args,
    }
    if server.binary and ServerFlags.read(server.args, Path()).is_worker:
        # A worker opens no port and keeps no cache, and the program `ds4` refuses the flags for those.
        arguments |= dict.fromkeys(("server.host", "server.port", "cache.dir", "cache.budget"), ())
    return arguments


def target_before_launch(cache: CacheSettings) -> CacheTarget:
    """All that the settings say of a cache on which no server has run yet."""
    governed = cache.policy == "lineage"
    return CacheTarget(cache.dir, cache.budget, governed=governed, guard_seconds=cache.guard_seconds)


def weights_of(model: Path) -> str | None:
    try:
        status = model.stat()
        return _digest(model, status.st_ino, status.st_size, status.st_ctime_ns) if model.is_file() else None
    except (OSError, BadInput):
        return None


@lru_cache(maxsize=4)
def _digest(model: Path, *_state_of_file: int) -> str:
    return weights_digest(model)


def tensors_of(model: Path) -> str:
    """A model with a missing shard or a damaged header gets a value that no whole model has."""
    with suppress(OSError, BadInput):
        if has_all_shards(first := Path(os.path.realpath(model))):
            states = {shard: shard.stat() for shard in shards_of(first)}
            return _tensors(*((shard, s.st_ino, s.st_size, s.st_ctime_ns) for shard, s in states.items()))
    return NOT_WHOLE


@lru_cache(maxsize=16)
def _tensors(*states_of_files: tuple[Path, int, int, int]) -> str:
    return tensors_digest(state[0] for state in states_of_files)[:16]


def resolve_paths(args: Sequence[str], build_dir: Path, folders: Sequence[Path]) -> tuple[str, ...]:
    """The arguments, with a full path for each file that the server would not find as it is written.

    A relative path that is not in the build means the first of `folders` that has it, or else the first.
    """
    found = [os.path.expanduser(arg) if arg.startswith("~/") else arg for arg in args]
    if "--chdir" in args:
        return tuple(found)
    for at, (flag, value) in enumerate(pairwise(args), 1):
        is_relative = flag in _PATHS and value and not value.startswith(("/", "~/", "-"))
        if is_relative and not os.path.exists(build_dir / value):
            folder = next((folder for folder in folders if os.path.exists(folder / value)), folders[0])
            found[at] = str(folder / value)
    return tuple(found)


def missing_input(args: Sequence[str], build_dir: Path) -> str | None:
    """Names a file that the server would fail to open. `args` have been resolved."""
    for flag, value in dict(pairwise(args)).items():
        path = working_directory(args, build_dir) / value
        if flag in _INPUTS and not value.startswith("-") and not os.path.exists(path):
            return f"the file {path}, which server.args gives to {flag}, does not exist"
    return None
