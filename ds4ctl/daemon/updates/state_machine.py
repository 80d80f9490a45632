"""The updater's decisions: a pure function from a state and an input to the next state and its actions.

One request is active, and the others wait in one queue. The pin is written last. So after a crash in any
state, the next daemon goes back to the old build, or verifies the new one again if the pin names it.

Every request ends with a check, even one that failed, so that settings which were loaded with it are applied.
A start or a reload belongs to the daemon, and goes on when its client hangs up. A second one joins the first,
or replaces it if the build's settings have changed. While it waits for an idle server, it makes way for any
other request. A `pin`, `update`, `build`, `rollback` or `use` belongs to its client. Until it is verifying or
committing, hanging up cancels it, and a `start` or `restart` goes ahead of it while its compiler runs on.
"""

from dataclasses import dataclass, replace
from enum import StrEnum

from ds4ctl.build.store import Build
from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.messages import Work
from ds4ctl.daemon.updates.requests import Kind, Request
from ds4ctl.errors import Failed, Refused
from ds4ctl.update.provision import PreparedBuild


class Stage(StrEnum):
    IDLE = "idle"
    BUILDING = "building"
    CHECKING = "checking"
    WAITING_FOR_IDLE = "waiting-for-idle"
    VERIFYING = "verifying"
    ROLLING_BACK = "rolling-back"
    COMMITTING = "committing"


WORK_OF_STAGE = {
    Stage.IDLE: Work.NONE,
    Stage.BUILDING: Work.BUILD,
    Stage.CHECKING: Work.CHECK,
    Stage.WAITING_FOR_IDLE: Work.WAIT_FOR_IDLE,
    Stage.VERIFYING: Work.VERIFY,
    Stage.ROLLING_BACK: Work.ROLL_BACK,
    Stage.COMMITTING: Work.COMMIT,
}
# In these stages nothing has been changed yet, so the request can be called off or made to wait.
INTERRUPTIBLE = (Stage.BUILDING, Stage.CHECKING, Stage.WAITING_FOR_IDLE)


@dataclass(frozen=True)
class UpdateState:
    stage: Stage = Stage.IDLE
    active: Request | None = None
    queue: tuple[Request, ...] = ()
    target: m.Built | None = None
    """The build that the active request moves the node to."""
    outcome: m.Passed | m.NotPassed | None = None
    """The result of the target's latest verification."""
    selected: Build | None = None
    """What the next launch runs, even one after a crash."""
    committed: PreparedBuild | None = None
    refusal: str | None = None
    """Why the node does not run what was last asked for."""
    owes_verification: bool = False
    """The selected build could not be started, so it is verified when it does start."""
    is_closed: bool = False

    @property
    def requests(self) -> tuple[Request, ...]:
        return (self.active, *self.queue) if self.active else self.queue

    @property
    def pending(self) -> list[str]:
        return list(dict.fromkeys(name for request in self.requests for name in request.pending))

    @property
    def trial_preset(self) -> str | None:
        """The preset that the next launch runs, though the config does not name it yet."""
        is_on_trial = self.stage in (Stage.VERIFYING, Stage.COMMITTING)
        return self.active.preset if self.active and is_on_trial else None

    @property
    def unverified_reason(self) -> str | None:
        subject = "preset" if self.active and self.active.kind == Kind.USE else "build"
        return {
            Stage.VERIFYING: f"the new {subject} is being verified",
            Stage.ROLLING_BACK: f"the old {subject} is being verified",
        }.get(self.stage)

    @property
    def is_draining(self) -> bool:
        """Whether a restart waits for the server to be idle, which steady traffic would never let it be."""
        if self.stage not in (Stage.CHECKING, Stage.WAITING_FOR_IDLE):
            return False
        return bool(self.pending) or self.requests[0].needs_idle


Step = tuple[UpdateState, tuple[m.Action, ...]]


def step(state: UpdateState, given: m.Input) -> Step:
    """An input that does not apply in this stage changes nothing."""
    match given:
        case m.Submitted(request):
            state, actions = _submit(state, request)
        case m.Withdrawn(id):
            state, actions = _withdraw(state, id)
        case m.Stopped():
            state, actions = _call_off(state, commands_too=False)
        case m.Closed():
            state, actions = _call_off(replace(state, is_closed=True), commands_too=True)
        case _:
            state, actions = _advance(state, given) if state.active else (state, ())
    state, more = _choose_next(state)
    return state, (*actions, *more)


def _enter(state: UpdateState, stage: Stage) -> Step:
    return replace(state, stage=stage), (WORK_OF_STAGE[stage],)


def _leave(state: UpdateState, *actions: m.Action, first: Request | None = None) -> Step:
    """End the active request's turn. `first` goes to the head of the queue."""
    queue = (first, *state.queue) if first else state.queue
    idle = replace(state, stage=Stage.IDLE, active=None, queue=queue, target=None, outcome=None)
    return idle, (Work.NONE, *actions)


def _choose_next(state: UpdateState) -> Step:
    if state.is_closed and not state.active:
        return _call_off(state, commands_too=True)
    if state.stage == Stage.WAITING_FOR_IDLE and state.active and not state.active.kind.is_command:
        return _make_way(state, state.active)
    if state.active or not state.queue:
        return state, ()
    state = replace(state, active=state.queue[0], queue=state.queue[1:])
    return _enter(state, Stage.CHECKING if state.requests[0].kind == Kind.APPLY else Stage.BUILDING)


def _make_way(state: UpdateState, waiting: Request) -> Step:
    """A busy server may never be idle, so the daemon's own wait for that holds up no other request."""
    if not state.queue:
        return state, ()
    head, *rest = state.queue
    answers: tuple[m.Action, ...] = ()
    if head.kind.is_command and waiting.restarts:
        queue = (head, *rest, waiting)
    elif head.kind.is_command:
        queue = (head, *rest, replace(waiting, waiters=(), postponed=True))
        answers = (m.Answer(waiting.waiters),)
    else:
        queue = (waiting.merged_with(head), *rest)
    state, actions = _choose_next(_leave(replace(state, queue=queue))[0])
    return state, (*answers, *actions)


def _submit(state: UpdateState, request: Request) -> Step:
    active = state.active
    if request.kind.is_command or state.is_closed or not active:
        return replace(state, queue=(*state.queue, request)), ()
    if state.stage == Stage.BUILDING and not active.kind.is_command:
        merged = active.merged_with(request)
        if request.build_settings == active.build_settings:
            return replace(state, active=replace(merged, id=active.id)), ()
        return _leave(state, first=merged)
    is_urgent = request.kind in (Kind.START, Kind.RESTART)
    if is_urgent and active.kind.is_command and state.stage in INTERRUPTIBLE and state.selected:
        # The operator does not wait behind a long update. Its build goes on, and it resumes afterwards.
        requeued = replace(state, queue=(active, *state.queue))
        return _leave(requeued, first=replace(request, kind=Kind.APPLY))
    queue = list(state.queue)
    for at, queued in enumerate(queue):
        if not queued.kind.is_command and queued.kind != Kind.APPLY:
            queue[at] = queued.merged_with(request)
            break
    else:
        queue.append(request)
    return replace(state, queue=tuple(queue)), ()


def _withdraw(state: UpdateState, id: int) -> Step:
    active = state.active
    if active and active.id == id and active.kind.is_command and state.stage in INTERRUPTIBLE:
        return _fail(state, active, Failed("The command was called off."))
    withdrawn = [request for request in state.queue if request.id == id and request.kind.is_command]
    queue = tuple(request for request in state.queue if request not in withdrawn)
    return replace(state, queue=queue), tuple(m.Answer(request.waiters) for request in withdrawn)


def _call_off(state: UpdateState, commands_too: bool) -> Step:
    actions: tuple[m.Action, ...] = ()
    active = state.active
    if active and state.stage in INTERRUPTIBLE and (commands_too or not active.kind.is_command):
        state, actions = _leave(state, first=active)
    kept = []
    for request in state.queue:
        if not request.kind.is_command:
            actions += (m.Answer(request.waiters, request.error),)
        elif commands_too:
            error = Failed("The daemon is shutting down, so nothing was changed.")
            actions += (m.Answer(request.waiters, error),)
        else:
            kept.append(request)
    return replace(state, queue=tuple(kept)), actions


def _advance(state: UpdateState, result: m.Result) -> Step:
    request, target = state.requests[0], state.target
    match state.stage, result:
        case Stage.BUILDING, m.Built():
            request = replace(request, now=request.now or result.is_urgent)
            state = replace(state, active=request, target=result, owes_verification=False)
            return _enter(state, Stage.CHECKING if result.fallback else Stage.COMMITTING)
        case Stage.CHECKING, m.Checked():
            return _checked(state, replace(request, pending=result.pending), result)
        case Stage.WAITING_FOR_IDLE, m.BecameIdle():
            # The wait may have taken hours, so what was checked before it may not hold.
            return _enter(state, Stage.CHECKING)
        case Stage.VERIFYING, m.Passed():
            return _enter(replace(state, outcome=result), Stage.COMMITTING)
        case Stage.VERIFYING, m.NotPassed():
            return _not_passed(state, request, result)
        case Stage.COMMITTING, m.Committed(prepared):
            return _committed(state, request, prepared)
        case Stage.VERIFYING | Stage.COMMITTING, m.WorkFailed(error) if target and target.fallback:
            if state.stage == Stage.COMMITTING and not state.outcome:
                return _fail(state, request, error)
            # The pin must name what serves, so a switch that cannot be recorded is undone.
            state = replace(state, active=replace(request, error=error), outcome=m.NotPassed(None))
            return _enter(replace(state, selected=target.fallback), Stage.ROLLING_BACK)
        case _, m.WorkFailed(error, committed):
            state = replace(state, committed=committed or state.committed)
            return _fail(state, request, request.error or error)
    return state, ()


def _checked(state: UpdateState, request: Request, checked: m.Checked) -> Step:
    if request.needs_idle and checked.is_busy:
        if request.error:
            state = replace(state, active=replace(request, waiters=(), error=None))
            state, actions = _enter(state, Stage.WAITING_FOR_IDLE)
            return state, (*actions, m.Answer(request.waiters, request.error))
        return _enter(replace(state, active=request), Stage.WAITING_FOR_IDLE)
    if target := state.target:
        state = replace(state, active=replace(request, pending=()))
        runs_already = request.kind == Kind.USE and checked.is_running and not checked.pending
        if runs_already or not checked.is_wanted:
            return _enter(state, Stage.COMMITTING)
        return _enter(replace(state, selected=target.prepared.build), Stage.VERIFYING)
    answer = m.Answer(request.waiters, request.error)
    restarts = bool(checked.pending) or request.restarts
    starts = request.wakes if checked.is_asleep else request.starts
    if not checked.is_wanted or not (restarts if checked.is_running else starts):
        return _leave(state, answer)
    is_for_settings = checked.pending and not (request.restarts or request.now)
    reason = f"to apply {', '.join(checked.pending)}" if is_for_settings else request.reason
    return _leave(state, m.Launch(reason, restarts), answer)


def _not_passed(state: UpdateState, request: Request, result: m.NotPassed) -> Step:
    target = state.target
    assert target
    is_first_attempt = state.outcome is None
    state = replace(state, outcome=result)
    if result.may_be_chance and is_first_attempt and request.kind != Kind.USE:
        return _enter(state, Stage.VERIFYING)
    if not result.blames_build and not request.kind.is_command:
        # The config asks for this build already, and nothing speaks against it.
        return _enter(replace(state, owes_verification=True), Stage.COMMITTING)
    return _enter(replace(state, selected=target.fallback), Stage.ROLLING_BACK)


def _committed(state: UpdateState, request: Request, prepared: PreparedBuild) -> Step:
    has_switched = state.outcome is not None
    apply = replace(
        request, kind=Kind.APPLY, restarts=request.restarts and not has_switched, starts=not has_switched
    )
    if request.kind == Kind.USE:
        # A preset settles nothing about the pin.
        return _leave(replace(state, selected=prepared.build), first=apply)
    queue = state.queue
    if request.kind.is_command:
        queue = tuple(queued for queued in queue if not queued.postponed)
    state = replace(state, queue=queue, selected=prepared.build, committed=prepared, refusal=None)
    return _leave(state, first=apply)


def _fail(state: UpdateState, request: Request, error: Failed) -> Step:
    """The node stays on the selected build, and settings that were loaded meanwhile still apply to it."""
    if request.kind == Kind.APPLY:
        return _leave(state, m.ReportBlocked(error), m.Answer(request.waiters, error))
    has_switched = state.outcome is not None
    if not request.kind.is_command:
        state = replace(state, refusal=str(error))
    elif isinstance(error, Refused) and request.kind != Kind.USE:
        state = replace(state, refusal=f"{request.reason} was refused. {error}")
    if request.kind in (Kind.PIN, Kind.UPDATE, Kind.PATCH) or (state.target and not request.kind.is_command):
        state = replace(state, queue=_without_rollback(state.queue))
    apply = replace(
        request,
        kind=Kind.APPLY,
        now=request.now and not request.kind.is_command,
        restarts=request.restarts and not has_switched,
        starts=False,
        pending=(),
        error=error if request.kind.is_command else None,
    )
    if request.kind.is_command or has_switched:
        return _leave(state, first=apply)
    return _leave(state, m.FailStart(error), first=apply)


def _without_rollback(queue: tuple[Request, ...]) -> tuple[Request, ...]:
    """A rollback that waited for an update which then failed has nothing to undo."""
    for at, request in enumerate(queue):
        if request.kind == Kind.ROLLBACK:
            return (*queue[:at], replace(request, kind=Kind.BUILD), *queue[at + 1 :])
        if request.kind.is_command:
            break
    return queue
