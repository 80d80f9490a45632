"""Tells which checkpoints a request starts with, without knowing the model's chat template.

Every template copies the messages' texts in order. So short samples of those texts turn up, in order, in any
checkpoint that the prompt starts with, right to its end. The samples stay in memory, and are never logged.
"""

from collections.abc import Iterator, Sequence

import msgspec

from ds4ctl.cache.eviction.lineage import LineageNode
from ds4ctl.cache.eviction.queue import Match
from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.ds4 import kv

Samples = tuple[bytes, ...]

# The fields of the four APIs that hold a prompt's text, in the order in which it is rendered.
_TEXT_FIELDS = ("system", "instructions", "prompt", "messages", "input", "content", "text", "output")
_SAMPLE_BYTES = 48
_DISTINCTIVE_BYTES = 24
_SAMPLE_SPACING = 512
_MOST_SAMPLES = 4096
_LONGEST_TEXT = 16 * 2**20
# A template may leave out or move some texts, so this many samples in a row may be missing.
_MOST_MISSING = 24
# A reply's reasoning and tool calls are not sampled, because each template spells them in its own way.
_MOST_UNSAMPLED_BYTES = 32_768
_END_OF_TURN_BYTES = 64


def prompt_samples(body: bytes) -> Samples:
    """There are none for a body that is not a request."""
    try:
        texts = [text.strip().encode() for text in _texts(msgspec.json.decode(body))]
    except (ValueError, RecursionError):
        return ()
    spacing = max(_SAMPLE_SPACING, 2 * sum(map(len, texts)) // _MOST_SAMPLES)
    samples = (
        text[max(end - _SAMPLE_BYTES, 0) : end]
        for text in texts
        for end in reversed(range(len(text), 0, -spacing))
    )
    return tuple(samples)[:_MOST_SAMPLES]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for field in _TEXT_FIELDS:
            if field in value:
                yield from _texts(value[field])


def match_text(samples: Sequence[bytes], text: bytes, ends_with_reply: bool) -> Match:
    """How much of a checkpoint's text the sampled prompt starts with."""
    reached = found = missing = skipped = 0
    for sample in samples:
        if missing and len(sample) < _DISTINCTIVE_BYTES:
            continue  # It could turn up by chance, and would then pass for a return to the prompt.
        at = text.find(sample, reached)
        if at >= 0:
            reached, found = at + len(sample), found + 1
            skipped, missing = skipped + missing, 0
        elif (missing := missing + 1) > _MOST_MISSING:
            break
    rest = len(text) - reached
    if found <= skipped or rest > min(_MOST_UNSAMPLED_BYTES, max(reached, _SAMPLE_SPACING)):
        return Match.NONE
    is_whole = rest <= _END_OF_TURN_BYTES + (0 if ends_with_reply else _SAMPLE_SPACING)
    return Match.WHOLE if is_whole else Match.ALL_BUT_THE_END


class SampledRequest:
    """A request in the proxy's queue. It reads each checkpoint's text at most once."""

    def __init__(self, samples: Samples, index: DirectoryIndex) -> None:
        self._samples, self._index = samples, index
        self._matches: dict[str, Match] = {}

    def match(self, checkpoint: LineageNode) -> Match:
        if checkpoint.name not in self._matches:
            ends_with_reply = checkpoint.reason in ("evict", "shutdown")
            self._matches[checkpoint.name] = match_text(
                self._samples, self._text(checkpoint), ends_with_reply
            )
        return self._matches[checkpoint.name]

    def _text(self, checkpoint: LineageNode) -> bytes:
        file, directory = self._index.files.get(checkpoint.name), self._index.directory
        if not (directory and file and file.header and file.header.text_bytes <= _LONGEST_TEXT):
            return b""
        try:
            with kv.opened(directory / file.name) as descriptor:
                return b"".join(kv.text_blocks(descriptor, file.header))
        except OSError:
            return b""
