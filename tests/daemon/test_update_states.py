"""The update machine alone: a table of its decisions, and a random walk with invariants."""

import pytest

from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.requests import Kind
from ds4ctl.daemon.updates.state_machine import INTERRUPTIBLE, WORK_OF_STAGE, Stage, UpdateState, step
from tests.support.update_walk import (
    ASLEEP,
    BUSY,
    CLEAR,
    CRASHED,
    FAILED,
    GPU_FAULT,
    NEW,
    NEW_BUILD,
    OLD,
    OUTDATED,
    PORT_TAKEN,
    SAME_BUILD,
    submitted,
    walk,
)

UPDATE, RELOAD, RESTART, START = (submitted(Kind(name)) for name in ("update", "reload", "restart", "start"))
KEPT, MOVED = m.Committed(SAME_BUILD.prepared), m.Committed(NEW_BUILD.prepared)
APPLYING = [RELOAD, SAME_BUILD, KEPT]
WAITING = [UPDATE, NEW_BUILD, BUSY]
VERIFYING = [UPDATE, NEW_BUILD, OUTDATED]
IN_USE = m.Checked(is_busy=True)
RESTART_WHEN_IDLE = [submitted(Kind.RESTART, now=False), SAME_BUILD, KEPT, IN_USE]
EDITED_PIN = [RELOAD, NEW_BUILD]
USING = [submitted(Kind.USE, preset="small"), m.Built(SAME_BUILD.prepared, fallback=OLD)]
URGENT = m.Built(NEW_BUILD.prepared, OLD, is_urgent=True)


def after(*inputs):
    state, actions = UpdateState(selected=OLD), ()
    for given in inputs:
        state, actions = step(state, given)
    return state, actions


def effects(actions):
    """The actions besides the stage's own work, in a word each."""
    words = []
    for action in actions:
        match action:
            case m.Launch(restarts=restarts):
                words.append("restart" if restarts else "start")
            case m.Answer(waiters, error) if waiters:
                words.append("error" if error else "done")
            case m.FailStart() | m.ReportBlocked():
                words.append("report")
    return " ".join(words)


@pytest.mark.parametrize(
    ("inputs", "stage", "selected", "expected"),
    [
        ([m.Passed()], "idle", OLD, ""),
        ([*USING, CLEAR], "committing", OLD, ""),
        ([*USING, BUSY], "waiting-for-idle", OLD, ""),
        ([*USING, m.Checked(is_running=False)], "verifying", OLD, ""),
        ([*USING, OUTDATED, GPU_FAULT], "rolling-back", OLD, ""),
        ([*USING, OUTDATED, m.Passed(), FAILED], "rolling-back", OLD, ""),
        ([RELOAD], "building", OLD, ""),
        ([RELOAD, m.Passed()], "building", OLD, ""),
        ([RELOAD, FAILED], "checking", OLD, "report"),
        ([RELOAD, FAILED, m.Checked(is_running=False)], "idle", OLD, "done"),
        ([RELOAD, m.Stopped()], "idle", OLD, "done"),
        ([RELOAD, m.Withdrawn(1)], "building", OLD, ""),
        ([RELOAD, SAME_BUILD], "committing", OLD, ""),
        (APPLYING, "checking", OLD, ""),
        ([*APPLYING, CLEAR], "idle", OLD, "done"),
        ([*APPLYING, OUTDATED], "idle", OLD, "restart done"),
        ([*APPLYING, m.Checked(is_running=False)], "idle", OLD, "start done"),
        ([*APPLYING, m.Checked(is_running=False, is_wanted=False)], "idle", OLD, "done"),
        ([*APPLYING, FAILED], "idle", OLD, "report error"),
        ([*APPLYING, BUSY], "waiting-for-idle", OLD, ""),
        ([*APPLYING, BUSY, m.BecameIdle()], "checking", OLD, ""),
        ([*APPLYING, BUSY, m.BecameIdle(), FAILED], "idle", OLD, "report error"),
        ([*APPLYING, BUSY, submitted(Kind.RESTART, 2), SAME_BUILD, KEPT, BUSY], "idle", OLD, "restart done"),
        ([RESTART, SAME_BUILD, KEPT, CLEAR], "idle", OLD, "restart done"),
        ([RESTART, SAME_BUILD, KEPT, FAILED], "idle", OLD, "report error"),
        ([RESTART, FAILED, CLEAR], "idle", OLD, "restart done"),
        ([RESTART, submitted(Kind.RELOAD, 2), SAME_BUILD, KEPT, CLEAR], "idle", OLD, "restart done"),
        ([RESTART, NEW_BUILD, BUSY, m.Passed(), MOVED, CLEAR], "idle", NEW, "done"),
        (RESTART_WHEN_IDLE, "waiting-for-idle", OLD, ""),
        ([*RESTART_WHEN_IDLE, m.BecameIdle(), CLEAR], "idle", OLD, "restart done"),
        ([*RESTART_WHEN_IDLE, submitted(Kind.PIN, 2)], "building", OLD, ""),
        (
            [*RESTART_WHEN_IDLE, submitted(Kind.PIN, 2), SAME_BUILD, KEPT, CLEAR, CLEAR],
            "idle",
            OLD,
            "restart done",
        ),
        ([*APPLYING, ASLEEP], "idle", OLD, "done"),
        ([START, SAME_BUILD, KEPT, ASLEEP], "idle", OLD, "start done"),
        ([UPDATE, NEW_BUILD, ASLEEP], "verifying", NEW, ""),
        ([START, URGENT, BUSY], "verifying", NEW, ""),
        ([UPDATE, FAILED, CLEAR], "idle", OLD, "error"),
        ([UPDATE, FAILED, BUSY], "waiting-for-idle", OLD, "error"),
        ([UPDATE, m.Stopped()], "building", OLD, ""),
        ([UPDATE, m.Closed()], "idle", OLD, "error"),
        ([UPDATE, submitted(Kind.RESTART, 2)], "checking", OLD, ""),
        ([UPDATE, submitted(Kind.RESTART, 2), CLEAR], "building", OLD, "restart done"),
        ([UPDATE, NEW_BUILD], "checking", OLD, ""),
        ([UPDATE, NEW_BUILD, FAILED, CLEAR], "idle", OLD, "error"),
        ([UPDATE, NEW_BUILD, m.Checked(is_wanted=False)], "committing", OLD, ""),
        ([submitted(Kind.UPDATE, now=True), NEW_BUILD, BUSY], "verifying", NEW, ""),
        (WAITING, "waiting-for-idle", OLD, ""),
        ([*WAITING, m.Withdrawn(1), CLEAR], "idle", OLD, "error"),
        (VERIFYING, "verifying", NEW, ""),
        ([*VERIFYING, m.Withdrawn(1)], "verifying", NEW, ""),
        ([*VERIFYING, m.Closed()], "verifying", NEW, ""),
        ([*VERIFYING, submitted(Kind.RESTART, 2)], "verifying", NEW, ""),
        ([*VERIFYING, m.Passed()], "committing", NEW, ""),
        ([*VERIFYING, m.Passed(), MOVED, CLEAR], "idle", NEW, "done"),
        ([*VERIFYING, m.Passed(), FAILED], "rolling-back", OLD, ""),
        ([*VERIFYING, CRASHED], "rolling-back", OLD, ""),
        ([*VERIFYING, CRASHED, FAILED, CLEAR], "idle", OLD, "error"),
        ([*VERIFYING, PORT_TAKEN], "rolling-back", OLD, ""),
        ([*VERIFYING, GPU_FAULT], "verifying", NEW, ""),
        ([*VERIFYING, GPU_FAULT, m.Passed()], "committing", NEW, ""),
        ([*VERIFYING, GPU_FAULT, GPU_FAULT], "rolling-back", OLD, ""),
        ([*EDITED_PIN, OUTDATED, PORT_TAKEN], "committing", NEW, ""),
        ([*EDITED_PIN, OUTDATED, CRASHED], "rolling-back", OLD, ""),
        ([*EDITED_PIN, BUSY, submitted(Kind.PIN, 2)], "building", OLD, "done"),
        ([*EDITED_PIN, BUSY, submitted(Kind.PIN, 2), FAILED, CLEAR], "building", OLD, "error"),
        ([*EDITED_PIN, BUSY, submitted(Kind.PIN, 2), SAME_BUILD, KEPT, CLEAR], "idle", OLD, "done"),
    ],
)
def test_transitions(inputs, stage, selected, expected):
    state, actions = after(*inputs)
    assert (state.stage, state.selected, effects(actions)) == (stage, selected, expected)


@pytest.mark.parametrize(("settings", "id"), [("same", 1), ("other", 2)])
def test_a_reload_joins_a_build_of_the_same_settings_and_replaces_any_other(settings, id):
    state, _ = after(*(submitted(Kind.RELOAD, n, build_settings=s) for n, s in ((1, "same"), (2, settings))))
    assert [(request.id, request.waiters) for request in state.requests] == [(id, (1, 2))]


@pytest.mark.parametrize(
    ("ending", "kind"), [([CRASHED, FAILED], "build"), ([m.Passed(), MOVED], "rollback")]
)
def test_a_rollback_undoes_only_the_update_that_it_waited_for(ending, kind):
    state, _ = after(*VERIFYING, submitted(Kind.ROLLBACK, 2), *ending, CLEAR)
    assert state.active.kind == kind


def test_only_a_wait_to_restart_counts_as_draining():
    reloading = after(submitted(Kind.RELOAD, pending=("server.ctx",)))[0]
    assert (reloading.pending, reloading.is_draining) == (["server.ctx"], False)
    assert after(*WAITING)[0].is_draining
    assert after(*RESTART_WHEN_IDLE, m.BecameIdle())[0].is_draining
    assert not after(*WAITING, m.Withdrawn(1))[0].is_draining


@pytest.mark.parametrize("seed", range(20))
def test_random_walk(seed):
    unanswered, seen, work, proven = set(), set(), m.Work.NONE, OLD
    for before, given, state, actions in walk(seed):
        seen.add(state.stage)
        if isinstance(given, m.Submitted):
            unanswered.add(given.request.id)
        if isinstance(given, m.Committed):
            proven = given.prepared.build
        for action in actions:
            if isinstance(action, m.Work):
                work = action
            elif isinstance(action, m.Answer):
                assert unanswered >= set(action.waiters), "A request is answered twice."
                unanswered -= set(action.waiters)
        assert sorted(id for request in state.requests for id in request.waiters) == sorted(unanswered)
        assert work == WORK_OF_STAGE[state.stage]
        assert (state.stage == Stage.IDLE) == (not state.requests)

        # A server is stopped only straight after a check, and only if it is idle or the operator said now.
        is_switching = state.stage == Stage.VERIFYING and before.stage != Stage.VERIFYING
        if is_switching or any(isinstance(action, m.Launch) for action in actions):
            assert isinstance(given, m.Checked) and given.is_wanted and not before.is_closed
            assert before.active.now or not (given.is_busy and (given.pending or before.active.restarts))
        if before.stage not in (Stage.IDLE, *INTERRUPTIBLE) and not isinstance(given, m.Result):
            assert (state.stage, state.active) == (before.stage, before.active)
        if state.stage in (Stage.IDLE, *INTERRUPTIBLE):
            assert state.selected in (proven, OLD)
        if state.stage == Stage.ROLLING_BACK:
            assert state.selected == OLD
        if state.stage == Stage.WAITING_FOR_IDLE and not state.active.kind.is_command:
            assert not state.queue
    assert not unanswered
    assert seen == set(Stage)
