"""BRIDGE."""

from typing import Any

from ds4ctl.api.events import decode_event


def describe_event(event: dict[str, Any]) -> str:
    return decode_event(event).describe()
