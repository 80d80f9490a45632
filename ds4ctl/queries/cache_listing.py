"""BRIDGE: use ds4ctl.queries.cache."""

from typing import Any

import msgspec

from ds4ctl.queries import cache


def list_cache(*args: Any, **flags: Any) -> dict[str, Any]:
    return dict(msgspec.to_builtins(cache.list_cache(*args, **flags)))
