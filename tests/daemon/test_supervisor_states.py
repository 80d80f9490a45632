import random

import pytest

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import Action, State, SupervisorState, delay, step
from ds4ctl.ds4.failures import Cause, Failure

CRASH = Failure(Cause.CRASH, "it crashed")
BAD_FLAG = Failure(Cause.BAD_FLAG, "unknown option")
PORT = Failure(Cause.PORT_TAKEN, "port in use")
HUNG = m.Hung(Failure(Cause.HUNG, "stalled"))
START, STOP, RESTART, TIMER = m.Start("asked"), m.Stop("halt"), m.Restart("again"), m.TimerFired()
SERVE = (START, m.Launched(1), m.Ready())


def after(*happenings):
    phase, action = SupervisorState(State.STOPPED, "not started", 0), Action.NONE
    for happening in happenings:
        phase, action = step(phase, happening, 0)
    return phase, action


@pytest.mark.parametrize(
    ("happenings", "state", "action"),
    [
        ([m.Prepare("building")], "starting", "rest"),
        ([START], "starting", "launch"),
        ([RESTART], "starting", "launch"),
        ([m.Prepare("building"), STOP], "stopped", "rest"),
        ([m.Blocked(BAD_FLAG)], "stopped", "none"),
        ([START, m.Launched(1)], "starting", "probe"),
        ([START, m.Launched(1), STOP], "stopping", "terminate"),
        ([START, m.Launched(1), STOP, m.Ready()], "stopping", "none"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG)], "failed", "rest"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG), TIMER], "failed", "none"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG), START], "starting", "launch"),
        ([START, m.Blocked(PORT)], "failed", "wait"),
        ([START, m.Blocked(PORT), TIMER], "failed", "launch"),
        ([START, m.Blocked(PORT), TIMER, m.Launched(1)], "starting", "probe"),
        ([START, m.Blocked(PORT), STOP, TIMER], "stopped", "none"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH)], "backoff", "wait"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH), TIMER], "starting", "launch"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH), STOP], "stopped", "rest"),
        ([m.Adopted(1, False)], "starting", "probe"),
        ([m.Adopted(1, True)], "stopping", "terminate"),
        ([*SERVE], "serving", "rest"),
        ([*SERVE, START], "serving", "none"),
        ([*SERVE, m.Prepare("building")], "serving", "none"),
        ([*SERVE, m.Overdue(60)], "serving", "none"),
        ([*SERVE, m.Exited(CRASH)], "starting", "launch"),
        ([START, m.Launched(1), HUNG], "stopping", "terminate"),
        ([START, HUNG], "starting", "none"),
        ([*SERVE, HUNG], "stopping", "terminate"),
        ([*SERVE, HUNG, HUNG], "stopping", "none"),
        ([*SERVE, HUNG, m.Exited(BAD_FLAG)], "starting", "launch"),
        ([*SERVE, HUNG, STOP, m.Exited(CRASH)], "stopped", "rest"),
        ([*SERVE, STOP, HUNG, m.Exited(CRASH)], "stopped", "rest"),
        ([*SERVE, HUNG, m.Exited(CRASH), *SERVE[1:], HUNG, m.Exited(CRASH)], "backoff", "wait"),
        ([*SERVE, STOP, STOP], "stopping", "none"),
        ([*SERVE, STOP, m.Overdue(60)], "stopping", "none"),
        ([*SERVE, STOP, m.Exited(CRASH)], "stopped", "rest"),
        ([*SERVE, STOP, START, m.Exited(CRASH)], "starting", "launch"),
        ([*SERVE, RESTART], "stopping", "terminate"),
        ([*SERVE, RESTART, m.Exited(CRASH)], "starting", "launch"),
        ([*SERVE, RESTART, STOP, m.Exited(CRASH)], "stopped", "rest"),
    ],
)
def test_transitions(happenings, state, action):
    phase, taken = after(*happenings)
    assert (phase.state, taken) == (state, action)


def test_backoff_doubles_up_to_a_minute():
    phase, _ = after(*SERVE, m.Exited(CRASH))
    delays = []
    for _ in range(8):
        for happening in (m.Launched(1), m.Exited(CRASH)):
            phase, _ = step(phase, happening, 0)
        delays.append(delay(phase))
        phase, _ = step(phase, TIMER, 0)
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]
    assert phase.restarts == 9


@pytest.mark.parametrize(("served", "action"), [(59, "wait"), (60, "launch")])
def test_a_steady_run_forgives_earlier_crashes(served, action):
    phase, _ = after(*SERVE, m.Exited(CRASH), m.Launched(2), m.Ready())
    assert step(phase, m.Exited(CRASH), served)[1] == action


def test_a_long_load_that_hangs_forgives_nothing():
    phase, _ = after(*SERVE, m.Exited(CRASH), m.Launched(2))
    phase, _ = step(phase, HUNG, 600)
    assert step(phase, m.Exited(CRASH), 610)[0].state == State.BACKOFF


@pytest.mark.parametrize("seed", range(20))
def test_random_walk(seed):
    chance, failures = random.Random(seed), [Failure(cause, f"because of {cause}") for cause in Cause]
    phase, action = after()
    alive = signalled = timer = False
    held, now, seen = True, 0, set()
    for _ in range(2000):
        now += chance.choice((0, 1, 100))
        failure = chance.choice(failures)
        if action == Action.LAUNCH:
            happening = chance.choice([m.Launched(1), m.Launched(1), m.Blocked(failure)])
        else:
            anytime = [START, STOP, RESTART, TIMER, HUNG, m.Ready(), m.Overdue(60), m.Prepare("building")]
            happening = chance.choice(anytime + [m.Exited(failure)] * 4 * alive)
        if isinstance(happening, m.Launched | m.Exited):
            alive, signalled = isinstance(happening, m.Launched), False
        if isinstance(happening, m.Stop | m.Start | m.Restart) or (
            isinstance(happening, m.Prepare) and not alive
        ):
            held = happening is STOP
        before, (phase, action) = phase, step(phase, happening, now)
        timer = action == Action.WAIT or (timer and action == Action.NONE)
        seen.add(phase.state)

        assert phase.has_process == alive
        assert not (action == Action.LAUNCH and (alive or held))
        if action == Action.TERMINATE:
            assert alive and not signalled
            signalled = True
        assert signalled == (phase.state == State.STOPPING)
        if phase.state == State.BACKOFF or (phase.state == State.FAILED and phase.failure.passes):
            assert timer or action == Action.LAUNCH
        assert phase.reason
        assert held or phase.state != State.STOPPED
        assert phase.since == (before.since if phase.state == before.state else now)
    assert seen == set(State)
