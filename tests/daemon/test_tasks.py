import asyncio
import threading
from dataclasses import replace

import pytest

from ds4ctl.daemon import tasks
from ds4ctl.daemon.tasks import TaskKeeper, blocking_call
from ds4ctl.daemon.timings import Timings

QUICK = Timings(retry=0.001)


def run_rounds(outcomes, timings=QUICK, essential=False):
    """Runs a round for each letter, of which `x` fails. Returns what stood before each, and the keeper."""

    async def trial():
        warnings, seen, done = {}, [], asyncio.Event()
        keeper = TaskKeeper(warnings.__setitem__, timings)

        async def one_round():
            seen.append(warnings.get("task-hang-check"))
            if len(seen) > len(outcomes):
                done.set()
                await asyncio.Future()
            if outcomes[len(seen) - 1] == "x":
                raise OSError("Too many open files")

        keeper.repeat("hang check", one_round, essential)
        await done.wait()
        return seen, keeper.gave_up.done()

    return asyncio.run(trial())


def test_only_repeated_failure_is_a_warning_and_a_good_round_clears_it():
    seen, gave_up = run_rounds("xx.xxxx.", essential=True)
    assert [bool(text) for text in seen] == [False] * 6 + [True, True, False]
    assert "hang check keeps failing (OSError: Too many open files)" in seen[6]
    assert not gave_up


@pytest.mark.parametrize("essential", [True, False])
def test_only_an_essential_task_ends_the_daemon(essential):
    assert run_rounds("xxx", replace(QUICK, give_up=0), essential)[1] == essential


def test_a_round_that_goes_on_waiting_clears_the_warning(monkeypatch):
    monkeypatch.setattr(tasks, "_RECOVERED_SECONDS", 0.05)

    async def trial():
        told, errors = asyncio.Queue(), [ValueError()] * 3

        async def wait_for_exit():
            if errors:
                raise errors.pop()
            await asyncio.Future()

        TaskKeeper(lambda _subject, text: told.put_nowait(text), QUICK).repeat("exit watch", wait_for_exit)
        async with asyncio.timeout(30):
            assert "keeps failing" in await told.get()
            assert await told.get() is None

    asyncio.run(trial())


def test_a_call_that_hangs_holds_one_thread_and_holds_up_no_other_call():
    released, threads = threading.Event(), []

    def hang():
        threads.append(threading.current_thread())
        return released.wait()

    async def trial():
        for _ in range(5):
            with pytest.raises(TimeoutError):
                await blocking_call(0.01, hang)
        assert await blocking_call(30, abs, -1) == 1
        with pytest.raises(ZeroDivisionError):
            await blocking_call(30, divmod, 1, 0)
        released.set()
        assert await blocking_call(30, hang)
        assert [thread.daemon for thread in threads] == [True]
        assert await blocking_call(30, hang)
        assert len(threads) == 2

    asyncio.run(trial())


def test_a_change_that_nobody_announces_is_still_seen(monkeypatch):
    monkeypatch.setattr(tasks, "_RECHECK_SECONDS", 0.01)

    async def trial():
        changes, changed = tasks.ChangeSignal(), []
        asyncio.get_running_loop().call_soon(changed.append, True)
        await asyncio.wait_for(changes.until(lambda: changed), 30)
        return changed

    assert asyncio.run(trial()) == [True]
