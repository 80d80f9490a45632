"""What can be learnt from a completion's reply on its way to the client, in any of the three APIs."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from ds4ctl.proxy.digests import ReplyDigest, reasoning_in
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.units import MIB

_LONGEST_EVENT = 16 * MIB
_EVENT_END = re.compile(rb"\r?\n\r?\n")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
_ANTHROPIC_PROMPT_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Answer:
    def __init__(self) -> None:
        self._unfinished = bytearray()
        self.digest = ReplyDigest()
        self.reasoning = bytearray()
        self.is_read_whole = True
        """False if a part could not be read, so that the digest and the reasoning lack something."""
        self.has_begun = False
        """Headers and comments are not an answer, so until this is set the request can be sent again."""
        self.is_complete = False
        """A stream has no length, so only its last event tells its end from the server's death."""
        self.error: ErrorKind | None = None
        self.prompt_tokens: int | None = None
        self.context_tokens: int | None = None

    def read_stream(self, data: bytes) -> bytes:
        """Returns whole events only, so that an error event can follow whatever the client has."""
        pending, start = self._unfinished, 0
        searched = max(len(pending) - 3, 0)
        pending += data
        for end in _EVENT_END.finditer(pending, searched):
            self._read_event(bytes(pending[start : end.start()]))
            start = end.end()
        if len(pending) - start > _LONGEST_EVENT:
            self.has_begun, self.is_read_whole, start = True, False, len(pending)
        self._unfinished = pending[start:] if start else pending
        return bytes(pending[:start])

    def read_whole(self, status: int, body: bytes) -> None:
        self.has_begun = self.is_complete = True
        self.error = ErrorKind.REJECTED if status >= 400 else None
        self._read_document(body)

    def _read_event(self, event: bytes) -> None:
        for line in event.splitlines():
            name, _, value = line.partition(b":")
            if name == b"data":
                self.has_begun = True
                if value.strip() == b"[DONE]":
                    self.is_complete = True
                else:
                    self._read_document(value)

    def _read_document(self, data: bytes) -> None:
        # Whatever is not in the expected shape teaches nothing, and still reaches the client.
        try:
            document = msgspec.json.decode(data)
        except (ValueError, RecursionError):
            self.is_read_whole = False
            return
        with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):
            kind = document.get("type")
            if kind == "error" or document.get("error"):
                self.error, self.is_complete = ErrorKind.REJECTED, True
                self._read_full_context(document["error"])
            self.is_complete |= kind in _LAST_EVENTS
            self.digest.add(said := _said_in(document))
            self.digest.has_reasoning |= bool((thought := reasoning_in(said)).strip())
            self.reasoning += thought.encode()
            self._read_usage((document.get("message") or document.get("response") or document)["usage"])

    def _read_full_context(self, error: dict[str, Any]) -> None:
        self.prompt_tokens, self.context_tokens = int(error["n_prompt_tokens"]), int(error["n_ctx"])
        self.error = ErrorKind.CONTEXT_FULL

    def _read_usage(self, usage: dict[str, Any]) -> None:
        parts = ("prompt_tokens", *_ANTHROPIC_PROMPT_TOKENS)
        self.prompt_tokens = sum(int(usage.get(name) or 0) for name in parts) or self.prompt_tokens


def _said_in(document: dict[str, Any]) -> object:
    """The part of a reply, or of one event, that a client sends back in its next request."""
    if choices := document.get("choices"):
        return choices[0].get("delta") or choices[0].get("message")
    match document.get("type"):
        case "content_block_start":
            return document["content_block"]
        case "content_block_delta":
            return document["delta"]
        case "response.output_item.done":
            return document["item"]
    return document.get("content") or document.get("output")
