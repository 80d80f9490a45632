"""Finding a setting by its key, and suggesting one for a key that is misspelt."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any, get_args

from ds4ctl.config.settings import Config, Setting
from ds4ctl.config.toml_file import Key, format_key
from ds4ctl.config.value_types import VARIABLES, ValueType
from ds4ctl.errors import BadInput


@dataclass(frozen=True)
class Section:
    settings_class: type
    settings: dict[str, Setting]
    is_named: bool
    """Whether the section holds one table for each name, as in [nodes.spark]."""


def _section(annotation: Any) -> Section:
    mapping_types = get_args(annotation)
    settings_class = mapping_types[1] if mapping_types else annotation
    settings = {name: get_args(annotated)[1] for name, annotated in settings_class.__annotations__.items()}
    return Section(settings_class, settings, is_named=bool(mapping_types))


SECTIONS = {
    name: _section(annotation)
    for name, annotation in Config.__annotations__.items()
    if name not in ("written_server", "has_proxy_settings")
}
NAMED_SECTIONS = tuple(name for name, section in SECTIONS.items() if section.is_named)
SETTINGS = {
    f"{prefix}.NAME.{name}" if section.is_named else f"{prefix}.{name}": setting
    for prefix, section in SECTIONS.items()
    for name, setting in section.settings.items()
}
"""Every setting, by its key as the manual spells it."""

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


def value_type_of(key: Key) -> ValueType | None:
    if key[0] in SECTIONS and len(key) == (3 if key[0] in NAMED_SECTIONS else 2):
        setting = SECTIONS[key[0]].settings.get(key[-1])
        return setting.value_type if setting else None
    return None


def is_variable(key: Key) -> bool:
    """Whether the key is one entry of a table such as server.env."""
    return len(key) > 2 and value_type_of(key[:-1]) is VARIABLES


def split_key(dotted: str) -> Key:
    parts = dotted.strip().split(".")
    if parts[0] in NAMED_SECTIONS and len(parts) > 3:
        # A model's name may hold dots, as in llama-3.1.
        end = -2 if (parts[0], parts[-2]) == ("presets", "env") else -1
        parts[1:end] = [".".join(parts[1:end])]
    return tuple(part.strip('"') for part in parts)


def known_key(dotted: str) -> Key:
    key = split_key(dotted)
    if not (value_type_of(key) or is_variable(key)):
        raise BadInput(f"{dotted} is not a setting.", suggestion(key))
    return key


def suggestion(key: Key, *, is_section: bool = False) -> str:
    """What to write in place of an unknown key."""
    word, section = key[-1][:64].lower().replace("-", "_"), key[0]
    if is_section and len(key) == 1:
        if close := get_close_matches(word, SECTIONS, n=1):
            return f"Did you mean [{close[0]}]?"
        return f"The sections are {', '.join(SECTIONS)}."
    siblings = SECTIONS[section].settings if section in SECTIONS else {}
    elsewhere = {name.rpartition(".")[2]: name for name in SETTINGS} | _OTHER_WORDS
    if section == "presets" and (meant := _OTHER_WORDS.get(word, "").removeprefix("server.")) in siblings:
        word = meant
    # The right word in the wrong section is likelier than a misspelling.
    close = get_close_matches(word, siblings, n=1) if word in siblings or word not in elsewhere else []
    if close and value_type_of(sibling := (*key[:-1], close[0])):
        return f"Did you mean {format_key(sibling)}?"
    # A setting of [server] would apply to every preset, which is not what was meant.
    if section == "presets" and len(key) == 3:
        return f"A preset has only {', '.join(siblings)}. The rest comes from the other sections."
    if word not in SECTIONS and (close := get_close_matches(word, elsewhere, n=1, cutoff=0.7)):
        table, _, name = elsewhere[close[0]].rpartition(".")
        return f"Did you mean {table}.{name}? In the file, that is `{name}` under [{table}]."
    if siblings:
        return f"The settings of [{section}] are {', '.join(siblings)}."
    return "`ds4ctl config show` lists the settings."


def effective(config: Config) -> Iterator[tuple[Key, ValueType, Any]]:
    """Every setting with its value, defaults included. A preset's values are shown under the preset."""
    config = replace(config, server=config.written_server or config.server)
    for section in SECTIONS:
        configured = getattr(config, section)
        entries: dict[Key, Any] = (
            {(section, name): entry for name, entry in configured.items()}
            if section in NAMED_SECTIONS
            else {(section,): configured}
        )
        for prefix, entry in entries.items():
            for name, setting in SECTIONS[section].settings.items():
                yield (*prefix, name), setting.value_type, getattr(entry, name)
