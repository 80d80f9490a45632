"""What the proxy does with a new request, given the server's state."""

from typing import NamedTuple

from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.ds4.failures import Cause
from ds4ctl.proxy.messages import Mode

SEE_STATUS = "See `ds4ctl status` on the server's machine."
# These end when another program does. The other failures last until the operator mends something.
_WORTH_WAITING_FOR = (Cause.LOCK_HELD, Cause.PORT_TAKEN)


class Admission(NamedTuple):
    mode: Mode
    cause: str
    """For a client that is refused, or that waits in vain."""
    next_step: str = SEE_STATUS


def decide_admission(server: SupervisorState, hold: str | None) -> Admission:
    """`hold` is why an update or a drain keeps requests from the server."""
    state, failure = server.state, server.failure
    if state == State.STOPPED or (state == State.STOPPING and not (server.start_again or server.is_asleep)):
        start = "Run `ds4ctl up` on the server's machine."
        return Admission(Mode.REFUSE, f"The server is stopped: {server.reason}.", start)
    if hold and state in (State.SERVING, State.FAILED):
        # A build that fails its verification is replaced by the old one, so its failure is not final.
        return Admission(Mode.HOLD, f"The server takes no new request ({hold}).")
    if state == State.SERVING:
        return Admission(Mode.FORWARD, "The server does not answer.")
    if state == State.FAILED:
        mode = Mode.HOLD if failure and failure.cause in _WORTH_WAITING_FOR else Mode.REFUSE
        hint = failure.hint if failure else ""
        return Admission(mode, f"The server cannot start: {server.reason}.", f"{hint} {SEE_STATUS}".strip())
    if state == State.SLEEPING:
        return Admission(Mode.SLEEPING, "The server is sleeping, and has not been woken.")
    doing = "keeps crashing" if state == State.BACKOFF else f"is {state}"
    return Admission(Mode.HOLD, f"The server {doing}: {server.reason}.")
