"""The state diagram in docs/architecture.md, drawn by calling the supervisor's step function."""

import re
from collections import defaultdict

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.ds4.failures import Cause, Failure

_GENERATED = re.compile(r"(<!-- Written by `make docs`: (\w+) -->\n).*?(<!-- End -->)", re.DOTALL)


def _supervision_transitions():
    """Tries every input in every state that can be reached, with up to three crashes in a row."""
    failures = [Failure(cause, "") for cause in (Cause.CRASH, Cause.PORT_TAKEN, Cause.BAD_FLAG)]
    inputs = [m.Prepare(""), m.Start(""), m.Stop(""), m.Restart(""), m.Ready(), m.TimerFired()]
    inputs += [m.Sleep(""), m.Wake(""), m.Hung(Failure(Cause.HUNG, "")), *map(m.Exited, failures)]
    first = m.SupervisorState(m.State.STOPPED, "", 0)
    unvisited = [(first, [*inputs, m.Adopted(1, False), m.Adopted(1, True)])]
    visited = set()
    while unvisited:
        before, possible = unvisited.pop()
        for given in possible:
            after, action = m.step(before, given, 0)
            yield before.state, given, after.state
            key = (after.state, after.has_process, after.start_again, after.crashes, after.failure, action)
            key += (after.is_asleep,)
            if key not in visited and after.crashes <= 3:
                visited.add(key)
                outcomes = [m.Launched(1), *map(m.Blocked, failures)] if action == m.Action.LAUNCH else []
                unvisited.append((after, inputs + outcomes))


def _mermaid(states, transitions):
    labels = defaultdict(set)
    for before, given, after in transitions:
        if before != after:
            labels[before, after].add(type(given).__name__)
    order = list(states)
    lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {order[0].name}"]
    lines += [f"    {state.name}: {state}" for state in order]
    for before, after in sorted(labels, key=lambda edge: tuple(map(order.index, edge))):
        lines.append(f"    {before.name} --> {after.name}: {', '.join(sorted(labels[before, after]))}")
    return "\n".join([*lines, "```\n"])


def with_diagrams(page):
    """The page with each generated block drawn afresh."""
    diagrams = {"supervision": _mermaid(m.State, _supervision_transitions())}
    return _GENERATED.sub(lambda block: f"{block[1]}{diagrams[block[2]]}{block[3]}", page)
