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
SLEEP, WAKE, EXIT = m.Sleep("idle"), m.Wake("a request came"), m.Exited(CRASH)


def after(*inputs):
    current, action = SupervisorState(State.STOPPED, "not started", 0), Action.NONE
    for given in inputs:
        current, action = step(current, given, 0)
    return current, action


@pytest.mark.parametrize(
    ("inputs", "state", "action"),
    [
        ([m.Prepare("building")], "starting", "cancel-timer"),
        ([START], "starting", "launch"),
        ([RESTART], "starting", "launch"),
        ([m.Prepare("building"), STOP], "stopped", "cancel-timer"),
        ([m.Blocked(BAD_FLAG)], "stopped", "none"),
        ([START, m.Launched(1)], "starting", "probe"),
        ([START, m.Launched(1), STOP], "stopping", "terminate"),
        ([START, m.Launched(1), STOP, m.Ready()], "stopping", "none"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG)], "failed", "cancel-timer"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG), TIMER], "failed", "none"),
        ([START, m.Launched(1), m.Exited(BAD_FLAG), START], "starting", "launch"),
        ([START, m.Blocked(PORT)], "failed", "wait"),
        ([START, m.Blocked(PORT), TIMER], "failed", "launch"),
        ([START, m.Blocked(PORT), TIMER, m.Launched(1)], "starting", "probe"),
        ([START, m.Blocked(PORT), STOP, TIMER], "stopped", "none"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH)], "backoff", "wait"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH), TIMER], "starting", "launch"),
        ([START, m.Blocked(CRASH), m.Blocked(CRASH), STOP], "stopped", "cancel-timer"),
        ([m.Adopted(1, False)], "starting", "probe"),
        ([m.Adopted(1, True)], "stopping", "terminate"),
        ([*SERVE], "serving", "cancel-timer"),
        ([*SERVE, START], "serving", "none"),
        ([*SERVE, m.Prepare("building")], "serving", "none"),
        ([*SERVE, m.Overdue(60)], "serving", "none"),
        ([*SERVE, m.Exited(CRASH)], "starting", "launch"),
        ([START, m.Launched(1), HUNG], "stopping", "terminate"),
        ([START, HUNG], "starting", "none"),
        ([*SERVE, HUNG], "stopping", "terminate"),
        ([*SERVE, HUNG, HUNG], "stopping", "none"),
        ([*SERVE, HUNG, m.Exited(BAD_FLAG)], "starting", "launch"),
        ([*SERVE, HUNG, STOP, m.Exited(CRASH)], "stopped", "cancel-timer"),
        ([*SERVE, STOP, HUNG, m.Exited(CRASH)], "stopped", "cancel-timer"),
        ([*SERVE, HUNG, m.Exited(CRASH), *SERVE[1:], HUNG, m.Exited(CRASH)], "backoff", "wait"),
        ([*SERVE, STOP, STOP], "stopping", "none"),
        ([*SERVE, STOP, m.Overdue(60)], "stopping", "none"),
        ([*SERVE, STOP, m.Exited(CRASH)], "stopped", "cancel-timer"),
        ([*SERVE, STOP, START, m.Exited(CRASH)], "starting", "launch"),
        ([*SERVE, RESTART], "stopping", "terminate"),
        ([*SERVE, RESTART, m.Exited(CRASH)], "starting", "launch"),
        ([*SERVE, RESTART, STOP, m.Exited(CRASH)], "stopped", "cancel-timer"),
        ([*SERVE, SLEEP], "stopping", "terminate"),
        ([*SERVE, SLEEP, EXIT], "sleeping", "cancel-timer"),
        ([*SERVE, SLEEP, WAKE], "stopping", "none"),
        ([*SERVE, SLEEP, WAKE, EXIT], "starting", "launch"),
        ([*SERVE, SLEEP, STOP, WAKE, EXIT], "stopped", "cancel-timer"),
        ([*SERVE, SLEEP, EXIT, WAKE], "starting", "launch"),
        ([*SERVE, SLEEP, EXIT, START], "starting", "launch"),
        ([*SERVE, SLEEP, EXIT, STOP, WAKE], "stopped", "none"),
        ([*SERVE, SLEEP, EXIT, WAKE, m.Blocked(PORT), TIMER], "failed", "launch"),
        ([*SERVE, SLEEP, EXIT, WAKE, m.Launched(2), WAKE], "starting", "none"),
        ([*SERVE, STOP, SLEEP, EXIT], "stopped", "cancel-timer"),
        ([*SERVE, WAKE], "serving", "none"),
        ([START, m.Launched(1), SLEEP], "starting", "none"),
        ([SLEEP], "sleeping", "cancel-timer"),
        ([m.Adopted(1, False, is_asleep=True), EXIT], "sleeping", "cancel-timer"),
    ],
)
def test_transitions(inputs, state, action):
    current, taken = after(*inputs)
    assert (current.state, taken) == (state, action)


def test_backoff_doubles_up_to_a_minute():
    current, _ = after(*SERVE, m.Exited(CRASH))
    delays = []
    for _ in range(8):
        for given in (m.Launched(1), m.Exited(CRASH)):
            current, _ = step(current, given, 0)
        delays.append(delay(current))
        current, _ = step(current, TIMER, 0)
    assert delays == [1, 2, 4, 8, 16, 32, 60, 60]
    assert current.restarts == 9


def test_a_finished_reply_forgives_earlier_crashes():
    current, _ = after(*SERVE, m.Exited(CRASH), m.Launched(2), m.Ready(), m.Answered())
    assert step(current, m.Exited(CRASH), 1)[1] == "launch"


@pytest.mark.parametrize(("served", "action"), [(59, "wait"), (60, "launch")])
def test_a_steady_run_forgives_earlier_crashes(served, action):
    current, _ = after(*SERVE, m.Exited(CRASH), m.Launched(2), m.Ready())
    assert step(current, m.Exited(CRASH), served)[1] == action


def test_a_long_load_that_hangs_forgives_nothing():
    current, _ = after(*SERVE, m.Exited(CRASH), m.Launched(2))
    current, _ = step(current, HUNG, 600)
    assert step(current, m.Exited(CRASH), 610)[0].state == State.BACKOFF


@pytest.mark.parametrize("seed", range(20))
def test_random_walk(seed):
    chance, failures = random.Random(seed), [Failure(cause, f"because of {cause}") for cause in Cause]
    current, action = after()
    alive = signalled = timer = False
    held, now, seen = True, 0, set()
    for _ in range(2000):
        now += chance.choice((0, 1, 100))
        failure = chance.choice(failures)
        if action == Action.LAUNCH:
            given = chance.choice([m.Launched(1), m.Launched(1), m.Blocked(failure)])
        else:
            anytime = [START, STOP, RESTART, TIMER, HUNG, m.Ready(), m.Overdue(60), m.Prepare("building")]
            if not held:
                anytime += [SLEEP, SLEEP]
            given = chance.choice([*anytime, WAKE] + [m.Exited(failure)] * 4 * alive)
        if isinstance(given, m.Launched | m.Exited):
            alive, signalled = isinstance(given, m.Launched), False
        if isinstance(given, m.Stop | m.Start | m.Restart) or (isinstance(given, m.Prepare) and not alive):
            held = given is STOP
        before, (current, action) = current, step(current, given, now)
        timer = action == Action.WAIT or (timer and action == Action.NONE)
        seen.add(current.state)

        assert current.has_process == alive
        assert not (action == Action.LAUNCH and (alive or held))
        if action == Action.TERMINATE:
            assert alive and not signalled
            signalled = True
        assert signalled == (current.state == State.STOPPING)
        if current.state == State.BACKOFF or (current.state == State.FAILED and current.failure.is_transient):
            assert timer or action == Action.LAUNCH
        assert current.reason
        assert not (current.is_asleep and (held or current.start_again or given is WAKE))
        assert (current.state == State.SLEEPING) == (current.is_asleep and not alive)
        assert held or current.state != State.STOPPED
        assert current.since == (before.since if current.state == before.state else now)
    assert seen == set(State)


@pytest.mark.parametrize(
    ("reasons", "state"),
    [(["no"], "starting"), (["no", "busy"], "backoff"), (["only 3.1 GiB", "only 2.9 GiB"], "failed")],
)
def test_a_refusal_fails_once_it_repeats(reasons, state):
    tries = [given for text in reasons for given in (m.Launched(1), m.Exited(Failure(Cause.REFUSED, text)))]
    current, _ = after(START, *tries)
    assert (current.state, current.failure.reason) == (state, reasons[-1])
