"""The settings, after checking. Paths are absolute and sizes are bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ds4ctl.units import GIB


@dataclass(frozen=True)
class SourceSettings:
    repo: str = "https://github.com/antirez/ds4"
    ref: str = "main"
    pin: str | None = None
    checkout: Path | None = None


@dataclass(frozen=True)
class BuildSettings:
    backend: str = "auto"
    vars: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSettings:
    model: Path
    host: str = "127.0.0.1"
    port: int = 8000
    ctx: int = 100_000
    args: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    stall_seconds: float | None = None


@dataclass(frozen=True)
class CacheSettings:
    dir: Path | None = None
    budget: int = 32 * GIB
    policy: str = "lineage"
    guard_seconds: float = 60
    overdraft: int = 0


@dataclass(frozen=True)
class MetricsSettings:
    listen: tuple[str, int] | None = None


@dataclass(frozen=True)
class AlertSettings:
    command: tuple[str, ...] = ()


@dataclass(frozen=True)
class RoutingSettings:
    strategy: str = "reusable"


@dataclass(frozen=True)
class ModelSettings:
    windows: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class NodeSettings:
    ssh: str | None = None
    # Text, because with `ssh` it names a folder on the other machine. Absolute without `ssh`.
    home: str | None = None
    command: tuple[str, ...] = ()
    url: str | None = None
    vllm_events: str | None = None
    vllm_replay: str | None = None
    vllm_subscriber: str = "connect"
    vllm_ranks: int = 1


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    source: SourceSettings = SourceSettings()
    build: BuildSettings = field(default_factory=BuildSettings)
    cache: CacheSettings = CacheSettings()
    metrics: MetricsSettings = MetricsSettings()
    alerts: AlertSettings = AlertSettings()
    routing: RoutingSettings = RoutingSettings()
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    nodes: Mapping[str, NodeSettings] = field(default_factory=dict)
