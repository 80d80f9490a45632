"""Keeps the reasoning of replies in memory, and puts it back where a client leaves it out.

With tools, ds4 renders each earlier reply with the reasoning that the client sends, and replays only the
tool calls from its own memory. A reply that comes back without its reasoning therefore misses the cache.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

import msgspec

from ds4ctl.proxy.answer import Answer
from ds4ctl.proxy.conversations import Seen
from ds4ctl.proxy.digests import Reply, RequestDigest
from ds4ctl.proxy.reading import CHAT_PATH, RESPONSES_PATH, Message, Reading
from ds4ctl.units import MIB

MOST_BYTES = 8 * MIB
_ENTRY_BYTES = 512
# Code and prose take more, so this overestimates. The server's own refusal catches denser text.
_BYTES_PER_TOKEN = 3
_REPLY_SHARE = 0.1
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class Key(NamedTuple):
    """A reply and all that came before it, so an edit or a compaction leaves the later replies unmatched."""

    client: str | None
    system: int
    before: int
    reply: int


class Kept(NamedTuple):
    text: bytes
    """Empty if nothing may be put back."""
    text_digest: int | None
    """None once two replies with this key have differed in their reasoning."""
    prompt_tokens: int | None
    body_bytes: int
    """That of the request which got the reply."""


class ReasoningMemory:
    def __init__(self) -> None:
        self._kept = OrderedDict[Key, Kept]()
        """The one that was last used is last."""
        self._texts = Counter[str | None]()
        self._bytes = 0
        self._lock = threading.Lock()

    def has_text_for(self, client: str | None) -> bool:
        return client in self._texts

    def keep(self, path: str, seen: Seen, answer: Answer, body_bytes: int) -> None:
        """A reply with no reasoning is noted too, so that it never gets the reasoning of its twin."""
        if is_kept_by_server(path, answer):
            return
        key, text = Key(seen.client, seen.system, seen.chain, answer.digest.value), bytes(answer.reasoning)
        kept = Kept(text, crc32(text), answer.prompt_tokens, body_bytes)
        with self._lock:
            if self._kept.get(key, kept).text_digest != kept.text_digest:
                kept = kept._replace(text=b"", text_digest=None)
            self._set(key, kept)
            while self._bytes > MOST_BYTES:
                self._set(next(iter(self._kept)), None)

    def dropped_from(self, client: str | None, request: RequestDigest) -> dict[Key, tuple[Reply, Kept]]:
        """Reasoning that the client sends itself is forgotten, because to remove it later is an edit."""
        dropped, returned = {}, []
        for reply in request.replies:
            key = Key(client, reply.system, reply.before, reply.digest.value)
            with self._lock:
                if not (kept := self._kept.get(key)) or not kept.text:
                    continue
                self._kept.move_to_end(key)
            if reply.digest.has_reasoning or (kept.text.isspace() and reply.has_blank_reasoning):
                returned.append(key)
            else:
                dropped[key] = reply, kept
        self.forget(returned)
        return dropped

    def forget(self, keys: Iterable[Key]) -> None:
        with self._lock:
            for key in keys:
                if kept := self._kept.get(key):
                    self._set(key, kept._replace(text=b""))

    def _set(self, key: Key, kept: Kept | None) -> None:
        for each, sign in ((self._kept.pop(key, None), -1), (kept, 1)):
            if each:
                self._bytes += sign * (_ENTRY_BYTES + len(each.text))
                self._texts[key.client] += sign * bool(each.text)
        if not self._texts[key.client]:
            del self._texts[key.client]
        if kept:
            self._kept[key] = kept


def is_kept_by_server(path: str, answer: Answer) -> bool:
    """ds4 keeps this reasoning itself, and names the checkpoint as if it had been left out."""
    return path == RESPONSES_PATH and not answer.digest.calls


def put_back(reading: Reading, message: Message, text: bytes) -> None:
    """`message` is the first of the reply's messages."""
    reasoning = msgspec.json.encode(text.decode())
    if reading.path == CHAT_PATH:
        reading.set_field(message, "reasoning_content", lambda _: reasoning)
    elif reading.path == RESPONSES_PATH:
        summary = b'[{"type":"summary_text","text":%s}]' % reasoning
        reading.put_before(message, b'{"type":"reasoning","summary":%s}' % summary)
    else:
        block = b'{"type":"thinking","thinking":%s}' % reasoning
        reading.set_field(message, "content", lambda content: b"[%s,%s]" % (block, _as_blocks(content)))


def may_fit(body_bytes: int, latest: Kept, fields: Mapping[str, object], ctx: int) -> bool:
    """Whether room is left for a reply. The count starts from the server's own, where it has given one."""
    tokens, counted_bytes = (latest.prompt_tokens, latest.body_bytes) if latest.prompt_tokens else (0, 0)
    limits = (limit for name in _LIMIT_FIELDS if isinstance(limit := fields.get(name), int) and limit > 0)
    room = min([_REPLY_SHARE * ctx, *limits])
    return tokens + max(body_bytes - counted_bytes, 0) / _BYTES_PER_TOKEN + room <= ctx


def _as_blocks(content: bytes) -> bytes:
    """The JSON of a message's content, as the items of a list."""
    blocks = content[1:-1].strip() if content.startswith(b"[") else None
    text = content if content.startswith(b'"') else b'""'
    return blocks or b'{"type":"text","text":%s}' % text
