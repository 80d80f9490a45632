"""A request as the router sees it: digests of its conversation, and the checkpoints that it matches."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from ds4ctl.errors import BadInput
from ds4ctl.prompt.matching import Checkpoint, prefixes
from ds4ctl.prompt.rawjson import Reader
from ds4ctl.prompt.render import Part, known_text, render
from ds4ctl.prompt.request import ANTHROPIC, OPENAI, RESPONSES, ChatRequest, read_request
from ds4ctl.prompt.template import Template
from ds4ctl.proxy.digests import digest_request
from ds4ctl.proxy.reading import read
from ds4ctl.routing.node_report import NodeReport, call_digest
from ds4ctl.units import KIB

_PATHS = {OPENAI: "/v1/chat/completions", ANTHROPIC: "/v1/messages", RESPONSES: "/v1/responses"}
_APIS = {path: api for api, path in _PATHS.items()}
_RESULT_ID = re.compile(rb'"(?:tool_use_id|tool_call_id|call_id)"\s*:\s*"([^"\\]{1,200})"')
# A turn that is cut off ends at another byte each time, so only its start identifies the conversation.
_IDENTIFYING_BYTES = 64 * KIB
_TURN_MARKERS_BYTES = 40


class CheckpointMatch(NamedTuple):
    checkpoint: Checkpoint
    is_opening: bool
    """Whether it ends before the first reply, so that other conversations may share it."""


class RoutedRequest:
    """Any body is accepted. A body that cannot be read sets `problem`, and matches nothing."""

    def __init__(self, body: bytes, path: str | None = None, length: int | None = None) -> None:
        """`length` is that of the whole body, if only its start is here."""
        self._missing = max((length or 0) - len(body), 0)
        self._body, cut_turn = _whole_messages(body) if self._missing else (body, b"")
        self._path = path
        self.problem: BadInput | None = None
        self._request: ChatRequest | None = None
        try:
            if path in (None, *_APIS):
                self._request = read_request(self._body, _APIS.get(path or ""))
        except BadInput as error:
            # vLLM takes bodies that ds4 refuses.
            if not {"input", "prompt"} & self.fields.keys():
                self.problem = error
        digest = digest_request(read(self.path, self._body))
        steps = digest.steps if digest else []
        # A reply's reasoning does not count, since a client may drop it later.
        self.digests = [*accumulate((s.reply.value if s.reply else s.own for s in steps), _chained)]
        """One digest for each step of the conversation, of all steps up to it."""
        if cut_turn and not steps:
            self.digests = [hash(cut_turn[:_IDENTIFYING_BYTES])]
        self.opening = next((at for at, step in enumerate(steps) if step.reply), len(self.digests))
        """How many steps come before the first reply."""
        self.is_new = self.opening == len(steps) and not self._missing
        self.size = self._missing + len(cut_turn)
        """About how many bytes the rendered prompt has."""
        self.size += _rendered_size(self._request) if self._request else len(self._body)
        self.answers, self.needs_caller = self._last_result()
        """The digest of the id of the tool call that it answers; and whether it lacks that call."""
        self.is_exact = False
        """Whether the last `matches` could tell every checkpoint that matches."""

    @cached_property
    def fields(self) -> dict[str, Any]:
        return reading.fields if (reading := read("", self._body)) else {}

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
        """Each node's longest match. Nodes whose builds render alike share one rendering."""
        request, rendered = self._request, dict[tuple[Template, int | None], list[Part]]()
        self.is_exact = bool(request and not self._missing and not any(m.calls for m in request.messages))
        # The server never loads a checkpoint for a request with an image.
        if not request or request.images:
            return {}
        fallback = next((node.template for node in nodes.values() if node.template.preamble), Template())
        found = {}
        for name, node in nodes.items():
            if not node.is_rendered:
                continue
            if (key := (node.template.filled_from(fallback), node.ctx)) not in rendered:
                rendered[key] = render(request, *key)
            parts = rendered[key]
            self.is_exact = self.is_exact and all(part.text is not None for part in parts)
            if hits := prefixes(known_text(parts), node.checkpoints):
                opening = known_text(takewhile(lambda part: part[:2] != ("message", "assistant"), parts))
                is_opening = hits[-1].text_bytes <= len(opening) + _TURN_MARKERS_BYTES
                found[name] = CheckpointMatch(hits[-1], is_opening)
        return found


def _whole_messages(start: bytes) -> tuple[bytes, bytes]:
    """The start of a body as valid JSON that ends with its last whole message or field, and the rest."""
    # In Latin-1 a character is a byte, so the reader's positions are offsets.
    reader, end, closer = Reader(start.decode("latin-1")), 0, b""

    def read_message(_key: str, at: int) -> tuple[None, int]:
        nonlocal end, closer
        end, closer = reader.value(at)[1], b"]}"
        return None, end

    def read_field(key: str, at: int) -> tuple[None, int]:
        nonlocal end, closer
        is_list = key in ("messages", "input") and start.startswith(b"[", at)
        end, closer = (reader.entries(at, read_message) if is_list else reader.value(at))[1], b"}"
        return None, end

    with suppress(BadInput):
        if start.startswith(b"{", first := reader.after_space(0)):
            reader.entries(first, read_field)
    return start[:end] + closer, start[end:]


def _chained(before: int, step: int) -> int:
    """The digests never leave this process, so Python's own quick hash will do."""
    return hash((before, step))


def _rendered_size(request: ChatRequest) -> int:
    texts = [tool.schema for tool in request.tools]
    for message in request.messages:
        texts += [message.text, *(value for _, arguments in message.calls for _, value, _ in arguments)]
    return sum(len(text.encode(errors="replace")) for text in texts)
