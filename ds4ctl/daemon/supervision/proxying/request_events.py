"""What the proxy tells of each completion, as events for the ledger."""

from ds4ctl.api.events import ProxiedEvent
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.messages import Finished

# These cost their sender nothing, so a flood of them could push the history out of the ledger.
_CHEAP_ERRORS = (ErrorKind.BAD_KEY, ErrorKind.BAD_REQUEST, ErrorKind.TOO_LARGE, ErrorKind.OVERLOADED)
_REPEAT_SECONDS = 10


class RequestEvents:
    def __init__(self) -> None:
        self._recorded_at: dict[ErrorKind, float] = {}

    def event_for(self, request: Finished) -> ProxiedEvent | None:
        """None for a refusal that repeats a recent one."""
        if request.error and request.error in _CHEAP_ERRORS:
            if abs(request.ended - self._recorded_at.get(request.error, 0)) < _REPEAT_SECONDS:
                return None
            self._recorded_at[request.error] = request.ended
        return ProxiedEvent(
            time=request.ended,
            started_at=request.arrived,
            path=request.path,
            client=request.client,
            held_seconds=round(request.held_seconds, 3),
            forwarded_at=request.forwarded,
            status=request.status,
            error=request.error.value if request.error else None,
            prompt_tokens=request.prompt_tokens,
            context_tokens=request.context_tokens,
            resent=request.was_resent,
        )
