"""What a ds4 node tells the router about itself, and its form on the wire. It holds no prompt text.

A report has the node's health, load and context size, the name and length of each usable checkpoint, digests
of pending tool-call ids, and the fixed tool text in its build's source.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated

import msgspec

from ds4ctl.ds4.log.phrases import awaited_call_ids
from ds4ctl.prompt.matching import Checkpoint, Count
from ds4ctl.prompt.template import Template
from ds4ctl.text import one_line

HEARTBEAT_SECONDS = 2
_LONGEST_TEXT = 500


@dataclass(frozen=True)
class NodeReport:
    unknown: str | None = None
    """Why nobody knows whether the server works."""
    unfit: str | None = None
    """Why it should get no traffic."""
    url: str | None = None
    listen: tuple[str, Count] | None = None
    """Its `metrics.listen`."""
    pid: Count | None = None
    ctx: Count | None = None
    slots: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)] = 1
    open: Count = 0
    started: Count = 0
    """How many requests it has ever begun."""
    calls: tuple[str, ...] = ()
    """Digests of the ids of the tool calls whose results its live conversations wait for."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """The checkpoints that the server would load."""
    template: Template = field(default_factory=Template)
    """The fixed text in the source of its build."""
    model_id: int | None = None
    is_rendered: bool = True
    """Whether ds4ctl can render prompts for its model, and so match them with its checkpoints."""


def call_digest(call_id: bytes) -> str:
    return hashlib.sha1(call_id, usedforsecurity=False).hexdigest()[:16]


def awaited_calls(log: Iterable[str], slots: int) -> tuple[str, ...]:
    """Digests of the ids of the tool calls that are unanswered at the end of a server's log."""
    return tuple(call_digest(call_id.encode()) for call_id in awaited_call_ids(log, slots))


def encode_report(report: NodeReport) -> object:
    """One message of a node's stream, as JSON values."""
    return {"warmth": msgspec.to_builtins(report)}


def read_report(line: bytes) -> NodeReport | None:
    """None for a line that is no message, such as a login shell's greeting."""
    try:
        report = msgspec.convert(json.loads(line)["warmth"], NodeReport)
    except (ValueError, TypeError, LookupError, RecursionError, msgspec.ValidationError):
        return None
    unknown, unfit = (text and one_line(text[:_LONGEST_TEXT]) for text in (report.unknown, report.unfit))
    return replace(report, unknown=unknown, unfit=unfit)
