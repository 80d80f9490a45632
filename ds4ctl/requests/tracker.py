"""Requests, pieced together from log lines that carry no request id."""

from dataclasses import dataclass, field

from ds4ctl.api.status import RunningRequest
from ds4ctl.ds4.log import records as r

WENT_AWAY = "the server went away"
"""The errors of a request that was still open at the end of its run, or of a finished log."""
SHUT_DOWN = "shutdown requested"
"""The server's own error for a reply that it cuts at shutdown."""
_MOST_OPEN = 256
# With batching, only silence tells that a request was cancelled. Queued slices can be minutes apart.
_BATCHED_SILENCE_SECONDS = 1800


@dataclass
class RequestTracker:
    slots: int = 1
    open: list[RunningRequest] = field(default_factory=list)
    hits: list[r.Hit] = field(default_factory=list)
    misses: list[r.LiveMiss] = field(default_factory=list)
    last_gap: float = 0
    """The time between the latest line of a request and its line before."""
    context_tokens: int | None = None
    """The prompt and the reply so far of the request that logged last."""

    def expect(self, lookup: r.Hit | r.LiveMiss) -> None:
        """Note a cache lookup, whose request has yet to log its start."""
        if isinstance(lookup, r.LiveMiss):
            self.misses = [*self.misses, lookup][-self.slots :]
        else:
            self.hits = [*self.hits, lookup][-self.slots :]

    def start(self, line: r.PromptStart) -> list[RunningRequest]:
        """Open a request. Returns the earlier requests that must have ended without a line that says so."""
        if self.slots == 1:
            over = self.abandon_all()
        else:
            limit = line.time - _BATCHED_SILENCE_SECONDS
            over = [request for request in self.open if request.updated_at < limit] or self.open[:-_MOST_OPEN]
            for request in over:
                self._close(request, "unfinished")
        request = RunningRequest(
            line.time, line.time, line.prompt, line.cached, "live" if line.cached else "cold"
        )
        for hit in self.hits if line.cached else ():
            if hit.tokens in (line.cached, None):
                request.source, request.file, request.load_seconds = "disk", hit.file, hit.seconds
                self.hits.remove(hit)
                break
        if request.source != "live" and (miss := self._claim_miss(line)):
            request.live_tokens, request.common_tokens = miss.live, miss.common
        self.open.append(request)
        self.context_tokens = line.prompt
        return over

    def _claim_miss(self, line: r.PromptStart) -> r.LiveMiss | None:
        misses = self.misses
        if self.slots > 1 and not line.cached:
            # A request that takes an empty slot logs no miss. Only a hit can change a prompt's length.
            misses = [miss for miss in misses if miss.prompt in (line.prompt, None)]
        miss = min(misses, key=lambda miss: abs((miss.prompt or 0) - line.prompt), default=None)
        if miss:
            self.misses.remove(miss)
        return miss

    def lacks_start(self, line: r.PromptDone) -> bool:
        """Whether this is the end of a prefill whose start a paste left out."""
        owner = self._request_of(line)
        return owner is None or owner.prefill_seconds is not None

    def advance(self, line: r.RequestLine) -> RunningRequest | None:
        """Apply a later line of a request. Returns the request if this ends it."""
        if self.slots == 1:
            # A lookup during a request rebuilds its tool checkpoint, and does not belong to the next request.
            self.hits, self.misses = [], []
        if not (request := self._request_of(line)):
            return None
        self.last_gap, request.updated_at = line.time - request.updated_at, line.time
        generated = line.generated if isinstance(line, (r.Decoding, r.Finished)) else None
        self.context_tokens = request.prompt_tokens + (generated or request.output_tokens or 0)
        new_tokens = request.prompt_tokens - request.cached_tokens
        if type(line) is r.PrefillProgress:
            request.prefilled_tokens = max(new_tokens - line.remaining, 0)
            request.prefill_speed = line.speed or None
        elif type(line) is r.Decoding:
            request.phase, request.output_tokens, request.decode_speed = "decode", line.generated, line.speed
        elif type(line) is r.PromptDone:
            request.phase, request.prefilled_tokens = "decode", new_tokens
            request.prefill_seconds = seconds = line.seconds
            request.prefill_speed = round(new_tokens / seconds, 2) if new_tokens and seconds else None
        elif type(line) is r.Finished:
            request.output_tokens, request.seconds = line.generated, line.seconds
            request.error = line.error or request.error
            return self._close(request, line.outcome)
        elif type(line) is r.Aborted:
            request.error = line.error
            return self._close(request, "aborted")
        return None

    def note_undelivered(self, line: r.Undelivered) -> None:
        if request := self._request_of(r.RequestLine(line.time, "", line.cached, line.prompt)):
            request.error = "the client left before the reply's end"

    def abandon_all(self) -> list[RunningRequest]:
        return [self._close(request, "unfinished") for request in self.open[:]]

    def _request_of(self, line: r.RequestLine) -> RunningRequest | None:
        def has_span(request: RunningRequest) -> bool:
            if type(line) is r.Decoding and request.prompt_tokens == line.prompt - line.generated:
                return True
            return request.prompt_tokens == line.prompt and request.cached_tokens == line.cached

        # Of two requests with one span, the line is that of the one in its phase. Failing that it is the
        # newer one's, since the older is likelier to have been cancelled.
        phase = "prefill" if isinstance(line, (r.PrefillProgress, r.PromptDone, r.Aborted)) else "decode"
        return max(filter(has_span, reversed(self.open)), key=lambda each: each.phase == phase, default=None)

    @staticmethod
    def from_last_line(line: r.Finished) -> RunningRequest:
        """A request of which a paste shows only the end."""
        began = line.time - (line.seconds or 0)
        request = RunningRequest(
            began, line.time, line.prompt, line.cached, "live" if line.cached else "cold"
        )
        request.output_tokens, request.seconds = line.generated, line.seconds
        request.outcome, request.error = line.outcome, line.error
        return request

    def _close(self, request: RunningRequest, outcome: str) -> RunningRequest:
        self.open = [other for other in self.open if other is not request]
        request.outcome = outcome
        return request
