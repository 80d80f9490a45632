"""The loop that changes what runs, on a model of the node: its decisions, and a random walk."""

import asyncio
import inspect
import random
from dataclasses import replace
from functools import wraps

import pytest

from ds4ctl.daemon.supervision import state_machine as m
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates.loop import Control, Temporary
from tests.support.model_node import FAULTS, ModelNode, build, disturb, fault_of, ticks, until
from tests.support.soak import SEED, times


def on_a_serving_node(test):
    async def run(**parameters):
        node = ModelNode()
        node.start_daemon()
        await node.until_quiet()
        await test(node, node.running, **parameters)
        assert node.broken_rules == []
        await node.kill_daemon()

    @wraps(test)
    def wrapper(**parameters):
        asyncio.run(run(**parameters))

    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[2:])
    return wrapper


async def serves(node, setup):
    await node.until_quiet()
    return node.server.state == State.SERVING and node.running == setup and not node.loop.is_unverified


CHANGES = {
    "a setting": lambda node, word: node.edit(args=(word,)),
    "an edited pin": lambda node, word: node.edit(build=build(word)),
    "an update": lambda node, word: node.command(build=build(word)),
    "a preset": lambda node, word: node.command(args=(word,)),
    "a borrowed preset": lambda node, word: node.borrow(Temporary(word)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("change", CHANGES)
@on_a_serving_node
async def test_what_is_known_to_fail_stops_nothing_and_the_rest_is_taken_back(node, first, change, fault):
    assert await CHANGES[change](node, fault)
    assert await serves(node, first)
    assert node.server.restarts == 0
    assert (len(node.loads) == 1) == (fault in FAULTS[:2])
    assert bool(node.loop.problem) == (node.config != first) == (change in ("a setting", "an edited pin"))


@pytest.mark.parametrize("change", CHANGES)
@on_a_serving_node
async def test_a_change_waits_for_an_idle_server_and_loads_once(node, first, change):
    node.is_busy = True
    done = CHANGES[change](node, "fine")
    await ticks(50)
    assert node.loop.pending and node.loads == [first]
    node.is_busy = False
    assert await done is None
    assert await serves(node, node.loads[1])
    assert (len(node.loads), node.cut_replies) == (2, 0)
    assert node.saved.worked == node.config == (first if change == "a borrowed preset" else node.running)


@pytest.mark.parametrize("reboot", [False, True])
@on_a_serving_node
async def test_settings_that_failed_are_tried_again_only_by_a_restart(node, first, reboot):
    await node.edit(args=("no-token",))
    await node.follow()
    await node.kill_daemon(reboot)
    node.start_daemon()
    assert await serves(node, first)
    assert [fault_of(setup) for setup in node.loads].count("no-token") == 1
    assert node.loop.problem == "no token"
    assert await node.restart()
    assert await serves(node, first)
    assert [fault_of(setup) for setup in node.loads].count("no-token") == 2


@pytest.mark.parametrize("word", ["fine", *FAULTS])
@pytest.mark.parametrize("away", ["asleep", "locked out", "stopped", "rebooted"])
@on_a_serving_node
async def test_settings_for_a_server_that_is_away_have_their_trial_when_it_starts(node, first, away, word):
    if away == "rebooted":
        await node.kill_daemon(reboot=True)
        node.config = replace(first, args=(word,))
        node.start_daemon()
    else:
        node.is_locked = away == "locked out"
        {"asleep": lambda: node.dispatch(m.Sleep("")), "stopped": node.stop}.get(away, node.end_process)()
        await node.until_quiet()
        await node.edit(args=(word,))
        await node.until_quiet()
        assert node.loads == [first]
        node.is_locked = False
        node.restart() if away == "stopped" else node.dispatch(m.Wake(""))
    assert await serves(node, node.config if word == "fine" else first)
    assert word != "fine" or len(node.loads) == 2


@on_a_serving_node
async def test_a_change_that_cannot_be_written_is_taken_back(node, first):
    node.is_config_writable = False
    assert "cannot be written" in str(await node.command(build=build("fine")))
    assert await serves(node, first)


@on_a_serving_node
async def test_a_command_can_be_called_off_only_until_the_server_stops(node, first):
    node.is_busy = True
    waiting = node.command(build=build("fine-1"))
    await until(lambda: node.loop.pending)
    waiting.cancel()
    node.is_busy = False
    assert await serves(node, first)
    switching = node.command(build=build("fine-2"))
    await until(lambda: node.server.state == State.STOPPING)
    switching.cancel()
    assert await serves(node, replace(first, build=build("fine-2")))


@on_a_serving_node
async def test_a_restart_that_cuts_goes_ahead_of_an_update_that_drains(node, first):
    node.is_busy = True
    update, drained = node.command(build=build("fine")), node.restart()
    await until(lambda: node.loop.pending)
    assert await node.restart(now=True) is None
    assert (await update, await drained, node.cut_replies) == (None, None, 1)
    assert await serves(node, node.config)
    assert node.config.build.id == "fine"


@pytest.mark.parametrize("end", ["given back", "restart", "edit", "crashes"])
@on_a_serving_node
async def test_a_borrowed_preset_outlasts_a_reload_and_then_ends(node, first, end):
    await node.borrow(Temporary("fine"))
    await node.follow()
    assert await serves(node, replace(first, args=("fine",)))
    if end == "edit":
        node.edit(ctx=2000)
    elif end == "crashes":
        while node.server.state != State.BACKOFF:
            await until(lambda: node.running)
            node.end_process()
    else:
        node.borrow(None) if end == "given back" else node.restart()
    assert await serves(node, node.config)
    assert node.loop.temporary is None


@pytest.mark.parametrize("seed", range(times(4, 20)))
def test_a_random_walk_never_ends_with_nothing_serving(seed):
    for number in range(50):
        walk(seed=f"{SEED} {seed} {number}")


@on_a_serving_node
async def walk(node, first, seed):
    chance, commands = random.Random(seed), []
    for _ in range(chance.randint(1, 30)):
        if chance.random() < 0.1:
            await node.kill_daemon(reboot=chance.random() < 0.5)
            node.start_daemon()
        disturb(node, chance, commands)
        for _ in range(chance.choice([0, 1, 3, 10, 40])):
            await ticks(1)
            if node.takes_requests:
                assert not fault_of(node.running), f"Clients reach a broken server, with seed {seed!r}."
            assert not fault_of(node.saved.worked), seed
    node.is_busy = node.is_locked = False
    await node.until_quiet()
    node.dispatch(m.Wake(""))
    await node.until_quiet()
    if node.is_wanted:
        assert node.server.state == State.SERVING and not node.loop.is_unverified, seed
        assert not fault_of(node.running), seed
        assert node.running == node.config or node.loop.problem or node.loop.temporary, seed
    else:
        assert node.server.state == State.STOPPED, seed
    assert node.cut_replies == 0, seed
    await node.restart()
    assert await serves(node, node.saved.worked if fault_of(node.config) else node.config), seed


@pytest.mark.parametrize(
    ("control", "loads"), [(Control(), 3), (Control("no token"), 3), (Control(excuses=True), 4)]
)
@on_a_serving_node
async def test_wrong_answers_count_unless_the_old_build_gives_them_too(node, first, control, loads):
    node.control = control
    await node.command(build=build("wrong"))
    assert await serves(node, node.config)
    assert (len(node.loads), node.config == first) == (loads, not control.excuses)
