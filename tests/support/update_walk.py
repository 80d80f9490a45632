"""Inputs for the update machine, and a random walk through it with a model of its driver."""

import itertools
import random
from pathlib import Path

from ds4ctl.build.store import Build
from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.requests import Kind, Request
from ds4ctl.daemon.updates.state_machine import Stage, UpdateState, step
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.source_features import Traits
from ds4ctl.errors import Failed
from ds4ctl.update.provision import PreparedBuild

OLD, NEW = (Build(name, name, "", "cpu", {}, None, Path(name), 0, Traits()) for name in ("old", "new"))
SAME_BUILD = m.Built(PreparedBuild(OLD, "pinned", "old"))
NEW_BUILD = m.Built(PreparedBuild(NEW, "pinned", "new"), fallback=OLD)
FAILED = m.WorkFailed(Failed("It failed."))
CLEAR, OUTDATED, BUSY = m.Checked(), m.Checked(("server.ctx",)), m.Checked(("server.ctx",), is_busy=True)
ASLEEP = m.Checked(is_running=False, is_asleep=True)
CRASHED = m.NotPassed(Failure(Cause.CRASH, "it crashed"), blames_build=True)
GPU_FAULT = m.NotPassed(Failure(Cause.HUNG, "a GPU fault"), blames_build=True, may_be_chance=True)
PORT_TAKEN = m.NotPassed(Failure(Cause.PORT_TAKEN, "the port is taken"))
ASKED_KINDS = [kind for kind in Kind if kind != Kind.APPLY]


def submitted(kind, id=1, **fields):
    restarts = kind == Kind.RESTART
    defaults = {"now": restarts, "restarts": restarts, "wakes": restarts or kind == Kind.START}
    return m.Submitted(Request(id, kind, kind, (id,), **defaults | fields))


def results_of(state):
    """What the work of the state's stage can end with."""
    match state.stage:
        case Stage.BUILDING:
            return [SAME_BUILD, NEW_BUILD, NEW_BUILD, FAILED]
        case Stage.CHECKING:
            return [
                CLEAR,
                OUTDATED,
                BUSY,
                ASLEEP,
                m.Checked(is_running=False),
                m.Checked(is_wanted=False),
                FAILED,
            ]
        case Stage.WAITING_FOR_IDLE:
            return [m.BecameIdle()]
        case Stage.VERIFYING:
            return [m.Passed(), m.Passed(), CRASHED, GPU_FAULT, PORT_TAKEN, m.NotPassed(None), FAILED]
        case Stage.COMMITTING:
            return [m.Committed(state.target.prepared), m.Committed(state.target.prepared), FAILED]
        case Stage.ROLLING_BACK:
            return [FAILED]
    return []


def walk(seed, steps=1500):
    """Yields the state before, the input, the state after and the actions. It ends when all is done."""
    chance, ids, state = random.Random(seed), itertools.count(1), UpdateState(selected=OLD)
    for turn in itertools.count():
        results = results_of(state)
        if turn >= steps and not results:
            return
        if turn == steps - 20 and seed % 2:
            given = m.Closed()
        elif results and (turn >= steps or chance.random() < 0.8):
            given = chance.choice(results)
        elif state.requests and chance.random() < 0.3:
            given = chance.choice([m.Stopped(), m.Withdrawn(chance.choice(state.requests).id)])
        else:
            fields = {"build_settings": chance.choice("aab"), "confirmed": chance.random() < 0.1}
            if chance.random() < 0.3:
                fields["now"] = False
            given = submitted(chance.choice(ASKED_KINDS), next(ids), **fields)
        before, (state, actions) = state, step(state, given)
        yield before, given, state, actions
