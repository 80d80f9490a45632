"""Which key file a config names, even if the rest of that config is wrong."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ds4ctl.config.toml_file import decode, parse_toml, read_file
from ds4ctl.config.value_types import absolute_path
from ds4ctl.errors import BadInput, BadValue

_SETTING = re.compile(r"""^[ \t]*(?:proxy\.)?api_key_file[ \t]*=[ \t]*["']?([^"'\n]*)""", re.MULTILINE)


def named_key_file(config: Path) -> Path | None:
    """Raises BadInput if the config cannot be read as text."""
    return _named_in(read_file(config), config)


@lru_cache(maxsize=1)
def _named_in(data: bytes, config: Path) -> Path | None:
    text = decode(data, config).text
    try:
        value = parse_toml(text, config)["proxy"]["api_key_file"]
    except (BadInput, LookupError, TypeError):
        # A typing mistake elsewhere, or a line in the wrong section, must not leave the node open.
        value = found[1].strip() if (found := _SETTING.search(text)) else ""
    with suppress(BadValue):
        return absolute_path(value, config.parent) if value else None
    return config.parent / str(value)
