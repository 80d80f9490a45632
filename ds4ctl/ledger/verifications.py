"""Tells ds4ctl's own test completions from the clients' requests. The server logs both alike."""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ds4ctl.api.events import RequestEvent

# Each family's template adds a few tokens to the one word that is sent.
_LONGEST_PROMPT = 64
# The log's stamps are whole seconds.
_STAMP_ERROR = 1


@dataclass
class _Span:
    start: float
    end: float = math.inf
    is_found: bool = False


class Verifications:
    """The event loop notes when it asks, and the indexer's thread looks the requests up."""

    def __init__(self) -> None:
        self._spans: deque[_Span] = deque(maxlen=8)

    @contextmanager
    def asking(self) -> Iterator[None]:
        self._spans.append(span := _Span(time.time()))
        try:
            yield
        finally:
            span.end = time.time()

    def take(self, request: RequestEvent) -> bool:
        """Whether this request was a test completion. Each of those matches only one request."""
        if request.prompt_tokens > _LONGEST_PROMPT or (request.output_tokens or 0) > 1:
            return False
        for span in self._spans.copy():
            if (
                not span.is_found
                and span.start - _STAMP_ERROR <= request.started_at <= span.end + _STAMP_ERROR
            ):
                span.is_found = True
                return True
        return False
