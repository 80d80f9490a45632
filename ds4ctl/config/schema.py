"""Every setting, described once. A new one needs a field in settings.py, a row here and one in the manual."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from ds4ctl.config import settings, value_types
from ds4ctl.config.toml_file import Key, format_key
from ds4ctl.config.value_types import ValueType, optional
from ds4ctl.errors import BadInput
from ds4ctl.units import MIB

BACKENDS = ("auto", "metal", "cuda", "cuda-spark", "rocm", "cpu")
_ENDPOINT = r"tcp://[^\s/]+:[0-9]{1,5}|ipc://\S+"

# Each section's class, which holds the defaults, and the kind of each of its settings.
SECTIONS: dict[str, tuple[type, dict[str, ValueType]]] = {
    "source": (
        settings.SourceSettings,
        {
            "repo": value_types.REPOSITORY,
            "ref": value_types.TEXT,
            "pin": optional(value_types.TEXT),
            "checkout": optional(value_types.PATH),
        },
    ),
    "build": (
        settings.BuildSettings,
        {"backend": value_types.choice(*BACKENDS), "vars": value_types.VARIABLES},
    ),
    "server": (
        settings.ServerSettings,
        {
            "model": value_types.PATH,
            "host": value_types.HOST,
            "port": value_types.whole(1, 65535),
            "ctx": value_types.whole(1),
            "args": value_types.WORDS,
            "env": value_types.VARIABLES,
            "stall_seconds": optional(value_types.seconds(may_be_zero=False)),
        },
    ),
    "cache": (
        settings.CacheSettings,
        {
            "dir": optional(value_types.PATH),
            "budget": value_types.size(least=MIB),
            "policy": value_types.choice("lineage", "server"),
            "guard_seconds": value_types.seconds(may_be_zero=True),
            "overdraft": value_types.size(least=0),
        },
    ),
    "metrics": (settings.MetricsSettings, {"listen": optional(value_types.ADDRESS)}),
    "alerts": (settings.AlertSettings, {"command": value_types.WORDS}),
    "routing": (
        settings.RoutingSettings,
        {"strategy": value_types.choice("reusable", "hybrid-model", "longest-prefix")},
    ),
    "models": (settings.ModelSettings, {"windows": value_types.WINDOWS}),
    "nodes": (
        settings.NodeSettings,
        {
            "ssh": optional(value_types.matching(r"[^-\s]\S*", "me@spark")),
            "home": optional(value_types.TEXT),
            "command": value_types.WORDS,
            "url": optional(value_types.matching(r"https?://[^/\s]\S*", "http://spark:8000")),
            "vllm_events": optional(value_types.matching(_ENDPOINT, "tcp://spark:5557")),
            "vllm_replay": optional(value_types.matching(f"off|{_ENDPOINT}", "tcp://spark:5558")),
            "vllm_subscriber": value_types.choice("connect", "bind"),
            "vllm_ranks": value_types.whole(1, 64),
        },
    ),
}
# These hold one table per name, as in [nodes.spark].
NAMED_SECTIONS = ("models", "nodes")

# Every setting as the manual spells it.
NAMES = tuple(
    f"{section}.NAME.{name}" if section in NAMED_SECTIONS else f"{section}.{name}"
    for section, (_, table) in SECTIONS.items()
    for name in table
)

# The server's flags and other words that people reach for, which no measure of spelling would match.
_OTHER_WORDS = {
    "branch": "source.ref",
    "commit": "source.pin",
    "context": "server.ctx",
    "ctx_size": "server.ctx",
    "directory": "cache.dir",
    "environment": "server.env",
    "flags": "server.args",
    "kv_disk_dir": "cache.dir",
    "kv_disk_space_mb": "cache.budget",
}


def kind_of(key: Key) -> ValueType | None:
    if key[0] in SECTIONS and len(key) == (3 if key[0] in NAMED_SECTIONS else 2):
        return SECTIONS[key[0]][1].get(key[-1])
    return None


def is_variable(key: Key) -> bool:
    """Whether the key is one entry of a table such as server.env."""
    return len(key) == 3 and kind_of(key[:2]) is value_types.VARIABLES


def split_key(dotted: str) -> Key:
    parts = dotted.strip().split(".")
    if parts[0] in NAMED_SECTIONS and len(parts) > 3:
        # A model's name may hold dots, as in llama-3.1.
        parts[1:-1] = [".".join(parts[1:-1])]
    return tuple(part.strip('"') for part in parts)


def known_key(dotted: str) -> Key:
    key = split_key(dotted)
    if not (kind_of(key) or is_variable(key)):
        raise BadInput(f"{dotted} is not a setting.", suggestion(key))
    return key


def suggestion(key: Key, *, is_section: bool = False) -> str:
    """What to write in place of an unknown key."""
    word, section = key[-1][:64].lower().replace("-", "_"), key[0]
    if is_section and len(key) == 1:
        if close := get_close_matches(word, SECTIONS, n=1):
            return f"Did you mean [{close[0]}]?"
        return f"The sections are {', '.join(SECTIONS)}."
    siblings = SECTIONS[section][1] if section in SECTIONS else {}
    elsewhere = {name.rpartition(".")[2]: name for name in NAMES} | _OTHER_WORDS
    # The right word in the wrong section is likelier than a misspelling.
    close = get_close_matches(word, siblings, n=1) if word in siblings or word not in elsewhere else []
    if close and kind_of(sibling := (*key[:-1], close[0])):
        return f"Did you mean {format_key(sibling)}?"
    if word not in SECTIONS and (close := get_close_matches(word, elsewhere, n=1, cutoff=0.7)):
        table, _, name = elsewhere[close[0]].rpartition(".")
        return f"Did you mean {table}.{name}? In the file, that is `{name}` under [{table}]."
    if siblings:
        return f"The settings of [{section}] are {', '.join(siblings)}."
    return "`ds4ctl config show` lists the settings."


def effective(config: settings.Config) -> Iterator[tuple[Key, ValueType, Any]]:
    """Every setting with its value, defaults included."""
    for section, (_, table) in SECTIONS.items():
        held = getattr(config, section)
        entries: dict[Key, Any] = (
            {(section, name): entry for name, entry in held.items()}
            if section in NAMED_SECTIONS
            else {(section,): held}
        )
        for prefix, entry in entries.items():
            for name, kind in table.items():
                yield (*prefix, name), kind, getattr(entry, name)
