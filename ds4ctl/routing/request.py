"""A request as the router sees it: digests of its conversation, and the checkpoints that it matches."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from ds4ctl.errors import BadInput
from ds4ctl.prompt.matching import Checkpoint, prefixes
from ds4ctl.prompt.rawjson import Reader, check_size
from ds4ctl.prompt.render import known_text, render
from ds4ctl.prompt.request import ANTHROPIC, OPENAI, RESPONSES, SYSTEM_ROLES, ChatRequest, read_request
from ds4ctl.prompt.template import MAX_EFFORT_CTX, Template
from ds4ctl.routing.node_report import NodeReport, call_digest
from ds4ctl.units import KIB

_PATHS = {OPENAI: "/v1/chat/completions", ANTHROPIC: "/v1/messages", RESPONSES: "/v1/responses"}
_APIS = {path: api for api, path in _PATHS.items()}
_RESULT_ID = re.compile(rb'"(?:tool_use_id|tool_call_id|call_id)"\s*:\s*"([^"\\]{1,200})"')
# A turn that is cut off ends at another byte each time, so only its start identifies the conversation.
_IDENTIFYING_CHARACTERS = 64 * KIB
_TURN_MARKERS_BYTES = 40

# A turn is whether it is a reply, its text, and whether the text is whole.
_Turn = tuple[bool, str, bool]


class CheckpointMatch(NamedTuple):
    checkpoint: Checkpoint
    is_opening: bool
    """Whether it ends before the first reply, so that other conversations may share it."""


class RoutedRequest:
    """Any body is accepted. A body that cannot be read sets `problem`, and matches nothing."""

    def __init__(self, body: bytes, path: str | None = None, length: int | None = None) -> None:
        """`length` is that of the whole body, if only its start is here."""
        self._body, self._path = body, path
        self._missing = max((length or 0) - len(body), 0)
        self.problem: BadInput | None = None
        self._request: ChatRequest | None = None
        turns = list[_Turn]()
        try:
            turns = self._read()
        except BadInput as error:
            self.problem = error
        self.digests, self.opening = _digests(turns)
        """One digest for each turn, of all turns up to it; and how many turns come before the first reply."""
        self.is_new = self.opening == len(turns) and not self._missing
        self.size = self._missing + (self._rendered_size(turns) if self._request else len(body))
        """About how many bytes the rendered prompt has."""
        self.answers, self.needs_caller = self._last_result()
        """The digest of the id of the tool call that it answers; and whether it lacks that call."""
        self.is_exact = False
        """Whether the last `matches` could tell every checkpoint that matches."""

    def _read(self) -> list[_Turn]:
        cut_off = bool(self._missing)
        if self._path in (None, *_APIS):
            try:
                self._request = read_request(self._body, _APIS.get(self._path or ""), cut_off)
                return _chat_turns(self._request)
            except BadInput:
                # vLLM takes Responses bodies that ds4 refuses, so those are still followed by their items.
                may_be_served = not self._path and {"input", "prompt"} & self.fields.keys()
                if not may_be_served and self._path != _PATHS[RESPONSES]:
                    raise
        return list(_responses_turns(self.fields.get("input"), cut_off))

    @cached_property
    def fields(self) -> dict[str, Any]:
        """The body as JSON, or as much of it as has arrived."""
        with suppress(BadInput, ValueError, RecursionError):
            check_size(self._body)
            text = self._body.decode(errors="replace").lstrip()
            fields = Reader(text, cut_off=True).value(0)[0] if self._missing else json.loads(text)
            return fields if isinstance(fields, dict) else {}
        return {}

    @property
    def is_cut_off(self) -> bool:
        return bool(self._missing)

    @property
    def path(self) -> str:
        if self._path:
            return self._path
        if self._request:
            return _PATHS[self._request.api]
        return "/v1/responses" if "input" in self.fields else "/v1/completions"

    def _rendered_size(self, turns: list[_Turn]) -> int:
        assert self._request
        return (
            sum([len(text.encode(errors="replace")) for _, text, _ in turns])
            + sum([len(message.text) for message in self._request.messages if message.role in SYSTEM_ROLES])
            + sum(len(tool.schema) for tool in self._request.tools)
        )

    def _last_result(self) -> tuple[str | None, bool]:
        at = len(self._body)
        while not self._missing and (at := self._body.rfind(b'_id"', 0, at)) >= 0:
            if found := _RESULT_ID.match(self._body, max(self._body.rfind(b'"', 0, at), 0)):
                return call_digest(found[1]), self._body.count(b'"%s"' % found[1]) == 1
        return None, False

    def why_unmatched(self, node: NodeReport) -> str | None:
        """Why this node may hold the request's checkpoint even though `matches` finds none."""
        if not node.is_rendered:
            return "ds4ctl cannot render prompts for its model"
        if not node.checkpoints:
            return None
        if not (request := self._request):
            return "ds4ctl cannot render this request"
        if request.tools and not node.template.preamble:
            return "its build's text for tools is unknown"
        return "only the request's start was seen" if self._missing else None

    def matches(self, nodes: Mapping[str, NodeReport]) -> dict[str, CheckpointMatch]:
        """Each node's longest match. Nodes whose builds render alike share one pass over the text."""
        request, groups = self._request, dict[tuple[Template, int], list[str]]()
        self.is_exact = bool(request and not self._missing and not any(m.calls for m in request.messages))
        # The server never loads a checkpoint for a request with an image.
        if not request or request.images:
            return {}
        fallback = next((node.template for node in nodes.values() if node.template.preamble), Template())
        for name, node in nodes.items():
            if not node.is_rendered:
                continue
            ctx = min(node.ctx or 0, MAX_EFFORT_CTX) if request.wants_max_effort else 0
            groups.setdefault((node.template.filled_from(fallback), ctx), []).append(name)
        found = {}
        for (template, ctx), names in groups.items():
            parts = render(request, template, ctx)
            self.is_exact = self.is_exact and all(part.text is not None for part in parts)
            text, opening = known_text(parts), 0
            for kind, role, _, piece in parts:
                if role == "assistant" and kind == "message":
                    break
                opening += len(piece or b"")
            matched = {c.name for c in prefixes(text, (c for n in names for c in nodes[n].checkpoints))}
            for name in names if matched else ():
                if own := [
                    checkpoint for checkpoint in nodes[name].checkpoints if checkpoint.name in matched
                ]:
                    best = max(own, key=lambda checkpoint: checkpoint.text_bytes)
                    found[name] = CheckpointMatch(best, best.text_bytes <= opening + _TURN_MARKERS_BYTES)
        return found


def _chat_turns(request: ChatRequest) -> list[_Turn]:
    """The turns lack the system text, tools and reasoning, which a cut or a client may leave out."""
    return [
        (
            message.role == "assistant",
            message.text + "".join(value for _, arguments in message.calls for _, value, _ in arguments),
            message.is_whole,
        )
        for message in request.messages
        if message.role not in SYSTEM_ROLES
    ]


def _responses_turns(items: Any, cut_off: bool) -> Iterator[_Turn]:
    items = [{"content": items}] if isinstance(items, str) else items
    for number, item in enumerate(items if isinstance(items, list) else (), 1):
        if isinstance(item, dict) and item.get("role") not in SYSTEM_ROLES:
            kind = str(item.get("type"))
            is_reply = item.get("role") == "assistant" or kind.endswith("_call")
            if kind != "reasoning":
                yield is_reply, "".join(_strings(item)), not cut_off or number < len(items)


def _strings(value: Any) -> Iterator[str]:
    unread = [value]
    while unread:
        if isinstance(value := unread.pop(), str):
            yield value
        elif type(value) in (dict, list):
            unread += reversed(value.values() if isinstance(value, dict) else value)


def _digests(turns: Iterable[_Turn]) -> tuple[list[int], int]:
    """The digests never leave this process, so Python's own quick hash will do."""
    digest, digests, opening = 0, list[int](), None
    for is_reply, text, is_whole in turns:
        if not is_whole and digests:
            break
        if is_reply and opening is None:
            opening = len(digests)
        digests.append(digest := hash((digest, text if is_whole else text[:_IDENTIFYING_CHARACTERS])))
    return digests, len(digests) if opening is None else opening
