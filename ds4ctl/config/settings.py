"""Every setting, with its type, default and help. A new one needs a field here, and a row in the manual.

The classes hold values that have been checked: paths are absolute, and sizes are bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from ds4ctl.config.value_types import (
    ADDRESS,
    HOST,
    HOST_NAMES,
    ORIGINS,
    PATCHES,
    PATH,
    PROGRAM,
    REPOSITORY,
    SWITCH,
    TEXT,
    VARIABLES,
    WINDOWS,
    WORDS,
    ValueType,
    choice,
    matching,
    optional,
    seconds,
    size,
    whole,
)
from ds4ctl.units import GIB, MIB

BACKENDS = ("auto", "metal", "cuda", "cuda-spark", "rocm", "cpu")
_CACHE_FLAGS = ("--kv-cache-continued-interval-tokens", "--kv-cache-cold-max-tokens")
"""In server.args, these apply to a preset that has flags of its own too."""
_ENDPOINT = r"tcp://[^\s/]+:[0-9]{1,5}|ipc://\S+"


@dataclass(frozen=True)
class Setting:
    value_type: ValueType
    help: str
    """Shown by shell completion, and as the comment in a first config."""
    in_template: bool = False
    """Whether `ds4ctl init` writes the setting."""
    example: str | None = None
    """What `ds4ctl init` writes, commented out, while the setting has no value."""


@dataclass(frozen=True)
class SourceSettings:
    repo: Annotated[str, Setting(REPOSITORY, "A git URL or a local path.", in_template=True)] = (
        "https://github.com/antirez/ds4"
    )
    ref: Annotated[
        str,
        Setting(
            TEXT,
            "What `ds4ctl update` follows. `up`, `pin` and `update` record the commit as `pin`.",
            in_template=True,
        ),
    ] = "main"
    pin: Annotated[str | None, Setting(optional(TEXT), "The commit to run.")] = None
    pinned_by: Annotated[
        str | None, Setting(optional(TEXT), "The name that the pin was given by, as NAME@COMMIT.")
    ] = None
    patches: Annotated[
        tuple[str, ...], Setting(PATCHES, "What is carried on top of the pin. `ds4ctl patch` writes it.")
    ] = ()
    checkout: Annotated[
        Path | None,
        Setting(
            optional(PATH),
            "Where the clone lives. A symlink here is a dev tree, and is never moved.",
            in_template=True,
            example="~/src/ds4",
        ),
    ] = None

    def with_pin_of(self, other: "SourceSettings") -> "SourceSettings":
        """Takes the settings that ds4ctl writes together when it switches builds."""
        return replace(self, pin=other.pin, pinned_by=other.pinned_by, patches=other.patches)


@dataclass(frozen=True)
class BuildSettings:
    backend: Annotated[
        str,
        Setting(
            choice(*BACKENDS),
            "auto, metal, cuda, cuda-spark, rocm or cpu. auto never picks cpu.",
            in_template=True,
        ),
    ] = "auto"
    vars: Annotated[
        Mapping[str, str],
        Setting(VARIABLES, 'Variables for make, such as { CUDA_ARCH = "sm_120" }.', in_template=True),
    ] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSettings:
    model: Annotated[Path, Setting(PATH, "The GGUF file to serve.", in_template=True)]
    host: Annotated[
        str,
        Setting(
            HOST, 'The server has no authentication: "0.0.0.0" opens it to your network.', in_template=True
        ),
    ] = "127.0.0.1"
    port: Annotated[int, Setting(whole(1, 65535), "The port that clients connect to.", in_template=True)] = (
        8000
    )
    ctx: Annotated[int, Setting(whole(1), "Context size in tokens.", in_template=True)] = 100_000
    args: Annotated[
        tuple[str, ...],
        Setting(
            WORDS,
            "More flags for ds4-server, one word an item. They come last, so they win.",
            in_template=True,
        ),
    ] = ()
    env: Annotated[
        Mapping[str, str],
        Setting(
            VARIABLES,
            'Variables for ds4-server, such as { DS4_LOCK_FILE = "/tmp/second.lock" }.',
            in_template=True,
        ),
    ] = field(default_factory=dict)
    stall_seconds: Annotated[
        float | None,
        Setting(optional(seconds(may_be_zero=False)), "A request that logs nothing for this long is a hang."),
    ] = None
    keep_awake: Annotated[
        bool, Setting(SWITCH, "Keep a Mac awake while it works, and on mains while it serves other machines.")
    ] = True
    preset: Annotated[str | None, Setting(optional(TEXT), "The preset in use. `ds4ctl use` writes it.")] = (
        None
    )
    binary: Annotated[
        str | None,
        Setting(optional(PROGRAM), "Another program of the build, or the path of a packaged server."),
    ] = None

    @property
    def packaged_binary(self) -> Path | None:
        return Path(self.binary) if self.binary and "/" in self.binary else None


@dataclass(frozen=True)
class PresetSettings:
    """What is not set comes from [server]."""

    model: Annotated[Path | None, Setting(optional(PATH), "The GGUF file to serve.")] = None
    ctx: Annotated[int | None, Setting(optional(whole(1)), "Context size in tokens.")] = None
    args: Annotated[
        tuple[str, ...] | None, Setting(optional(WORDS), "Flags for ds4-server, in place of server.args.")
    ] = None
    env: Annotated[Mapping[str, str], Setting(VARIABLES, "Variables on top of server.env.")] = field(
        default_factory=dict
    )


@dataclass(frozen=True)
class ProxySettings:
    enabled: Annotated[
        bool,
        Setting(SWITCH, "Queue and hold requests, and keep web pages out. A key turns it on too."),
    ] = True
    hold_seconds: Annotated[
        float, Setting(seconds(may_be_zero=True), "How long a request may wait for the server.")
    ] = 900
    idle_unload_seconds: Annotated[
        float,
        Setting(
            seconds(may_be_zero=True),
            "Free the server's memory after this long with no request. 0 is never.",
            in_template=True,
        ),
    ] = 0
    api_key_file: Annotated[
        Path | None,
        Setting(
            optional(PATH),
            "A file that holds the key which clients must send.",
            in_template=True,
            example="~/.ds4-key",
        ),
    ] = None
    allowed_hosts: Annotated[
        tuple[str, ...],
        Setting(HOST_NAMES, "Names that a loopback node with no key answers to, besides its own."),
    ] = ()
    allowed_origins: Annotated[
        tuple[str, ...], Setting(ORIGINS, "Web pages that may use the node, besides local ones.")
    ] = ()
    inline_late_system_messages: Annotated[
        bool | None,
        Setting(
            optional(SWITCH),
            "Turn system messages after the first reply into user text. Default: for Codex and Claude Code.",
        ),
    ] = None
    restore_reasoning: Annotated[
        bool,
        Setting(SWITCH, "Put back the reasoning that a client leaves out of a reply, to keep the cache."),
    ] = True


@dataclass(frozen=True)
class CacheSettings:
    dir: Annotated[
        Path | None,
        Setting(
            optional(PATH),
            "Holds prompts in clear. Default: a private folder for each set of weights.",
            in_template=True,
            example="~/ds4-kv",
        ),
    ] = None
    budget: Annotated[
        int,
        Setting(
            size(least=MIB),
            "Disk space for the KV cache. G and GB mean GiB, as they do to the server.",
            in_template=True,
        ),
    ] = 32 * GIB
    policy: Annotated[str, Setting(choice("lineage", "server"), "Who chooses what to delete.")] = "lineage"
    guard_seconds: Annotated[
        float,
        Setting(seconds(may_be_zero=True), "How long the governor spares a checkpoint with no hit yet."),
    ] = 60
    overdraft: Annotated[
        int, Setting(size(least=0), "How far spared checkpoints may take the cache over its budget.")
    ] = 0


@dataclass(frozen=True)
class MetricsSettings:
    listen: Annotated[
        tuple[str, int] | None, Setting(optional(ADDRESS), "Where to serve /metrics and /health.")
    ] = None


@dataclass(frozen=True)
class AlertSettings:
    command: Annotated[tuple[str, ...], Setting(WORDS, "A program to run on each alert.")] = ()


@dataclass(frozen=True)
class RoutingSettings:
    strategy: Annotated[
        str, Setting(choice("reusable", "hybrid-model", "longest-prefix"), "How vLLM nodes are scored.")
    ] = "reusable"


@dataclass(frozen=True)
class ModelSettings:
    windows: Annotated[
        tuple[int, ...],
        Setting(WINDOWS, "The window of each attention group, in tokens; 0 is full attention."),
    ] = (0,)


@dataclass(frozen=True)
class NodeSettings:
    ssh: Annotated[
        str | None, Setting(optional(matching(r"[^-\s]\S*", "me@spark")), "The machine, as ssh knows it.")
    ] = None
    # This is text, because with `ssh` it names a folder on the other machine. Without `ssh` it is absolute.
    home: Annotated[str | None, Setting(optional(TEXT), "The node's home.")] = None
    command: Annotated[tuple[str, ...], Setting(WORDS, "How to run ds4ctl on the node.")] = ()
    url: Annotated[
        str | None,
        Setting(
            optional(matching(r"https?://[^/\s]\S*", "http://spark:8000")), "Where the node takes requests."
        ),
    ] = None
    vllm_events: Annotated[
        str | None,
        Setting(
            optional(matching(_ENDPOINT, "tcp://spark:5557")), "The endpoint of a vLLM node's KV events."
        ),
    ] = None
    vllm_replay: Annotated[
        str | None,
        Setting(optional(matching(f"off|{_ENDPOINT}", "tcp://spark:5558")), "Its replay endpoint, or off."),
    ] = None
    vllm_subscriber: Annotated[
        str, Setting(choice("connect", "bind"), "Whether ds4ctl connects to the endpoint or binds it.")
    ] = "connect"
    vllm_ranks: Annotated[int, Setting(whole(1, 64), "A vLLM node's data-parallel size.")] = 1


@dataclass(frozen=True)
class Config:
    """Each field is a section of the file. A mapping holds one table for each name, as in [nodes.spark]."""

    source: SourceSettings = field(default=SourceSettings(), kw_only=True)
    build: BuildSettings = field(default_factory=BuildSettings, kw_only=True)
    server: ServerSettings
    """The settings that apply, which include those of the preset in use."""
    proxy: ProxySettings = field(default=ProxySettings(), kw_only=True)
    cache: CacheSettings = CacheSettings()
    metrics: MetricsSettings = MetricsSettings()
    alerts: AlertSettings = AlertSettings()
    routing: RoutingSettings = RoutingSettings()
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    nodes: Mapping[str, NodeSettings] = field(default_factory=dict)
    presets: Mapping[str, PresetSettings] = field(default_factory=dict)
    written_server: ServerSettings | None = None
    """[server] as the file has it, while a preset is in use. This is no section."""
    has_proxy_settings: bool = field(default=False, compare=False)
    """Whether the file sets anything under [proxy]. This is no section."""

    def with_preset(self, name: str | None) -> "Config":
        """The config as it would be if `server.preset` had this value."""
        written = replace(self.written_server or self.server, preset=name)
        if name is None:
            return replace(self, server=written, written_server=None)
        preset, args = self.presets[name], written.args
        if preset.args is not None:
            shared = (
                pair for pair in pairwise(args) if pair[0] in _CACHE_FLAGS and pair[0] not in preset.args
            )
            args = (*(word for pair in shared for word in pair), *preset.args)
        server = replace(
            written,
            model=preset.model or written.model,
            ctx=preset.ctx or written.ctx,
            args=args,
            env={**written.env, **preset.env},
        )
        return replace(self, server=server, written_server=written)
