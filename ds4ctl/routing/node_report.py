"""What a ds4 node tells the router about itself, and its form on the wire. It holds no prompt text."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any

from ds4ctl.ds4.log.phrases import awaited_call_ids
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import Template
from ds4ctl.text import one_line

HEARTBEAT_SECONDS = 2
_MARK = "warmth"


@dataclass(frozen=True)
class NodeReport:
    unknown: str | None = None
    """Why nobody knows whether the server works."""
    unfit: str | None = None
    """Why it should get no traffic."""
    url: str | None = None
    listen: tuple[str, int] | None = None
    """Its `metrics.listen`."""
    pid: int | None = None
    ctx: int | None = None
    slots: int = 1
    open: int = 0
    started: int = 0
    """Requests begun, ever."""
    calls: tuple[str, ...] = ()
    """Digests of the ids of the tool calls whose results its memory waits for."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """Those that the server would load."""
    template: Template = field(default_factory=Template)
    """The fixed text in the source of its build."""


def call_digest(call_id: bytes) -> str:
    return hashlib.sha1(call_id, usedforsecurity=False).hexdigest()[:16]


def awaited_calls(log: Iterable[str], slots: int) -> tuple[str, ...]:
    """Digests of the ids of the tool calls that are unanswered at the end of a server's log."""
    return tuple(call_digest(call_id.encode()) for call_id in awaited_call_ids(log, slots))


def encode_delta(before: NodeReport | None, now: NodeReport) -> dict[str, Any]:
    """One message of a node's stream. With nothing new, it is a heartbeat."""
    changed = {
        item.name: getattr(now, item.name)
        for item in fields(now)
        if before is None or getattr(now, item.name) != getattr(before, item.name)
    }
    if "checkpoints" in changed:
        changed["checkpoints"] = [checkpoint[:3] for checkpoint in now.checkpoints]
    if "template" in changed:
        changed["template"] = astuple(now.template)[:6]
    return {_MARK: changed}


def apply_delta(before: NodeReport | None, line: bytes) -> NodeReport | None:
    """None for a line that is no message, such as a login shell's greeting. Unknown fields are ignored."""
    try:
        told = json.loads(line)[_MARK]
        known = {name: _READERS[name](value) for name, value in told.items() if name in _READERS}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
    return replace(before or NodeReport(), **known)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("not a count")
    return value


def _text(value: Any) -> str:
    return one_line(value[:500])


def _template(values: Any) -> Template:
    preamble, closing, effort = (None if text is None else "" + text for text in values[:3])
    return Template(preamble, closing, effort, bool(values[3]), bool(values[4]), bool(values[5]))


def _or_none(read: Any) -> Any:
    return lambda value: None if value is None else read(value)


_READERS = {
    "unknown": _or_none(_text),
    "unfit": _or_none(_text),
    "url": _or_none(_text),
    "listen": _or_none(lambda address: (_text(address[0]), _count(address[1]))),
    "pid": _or_none(_count),
    "ctx": _or_none(_count),
    "slots": lambda value: max(_count(value), 1),
    "open": _count,
    "started": _count,
    "calls": lambda values: tuple(map(_text, values)),
    "checkpoints": lambda rows: tuple(
        Checkpoint("" + row[0], _count(row[1]), _count(row[2])) for row in rows
    ),
    "template": _template,
}
