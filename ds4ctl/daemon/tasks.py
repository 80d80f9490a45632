"""Background work on the daemon's event loop, and blocking work that is kept off it."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from ds4ctl.daemon.timings import Timings
from ds4ctl.job import Job

T = TypeVar("T")
P = ParamSpec("P")

_FAILURES_BEFORE_WARNING = 3
_LONGEST_RETRY_PAUSE = 10
# A round that waits for something rare may not end for days, so running this long counts as recovery too.
_RECOVERED_SECONDS = 30
_RECHECK_SECONDS = 5

log = logging.getLogger(__name__)
# The loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()
_unfinished: list[tuple[object, asyncio.Future[Any]]] = []


def start_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """For work that may be lost to an error, which is only logged. `TaskKeeper` is for all other work."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.error("a background task failed", exc_info=error)


class TaskKeeper:
    """Keeps long-lived tasks going through errors, and tells the operator about those that keep failing."""

    def __init__(self, warn: Callable[[str, str | None], None], timings: Timings) -> None:
        self._warn, self._timings = warn, timings
        self.gave_up: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Gets the reason once a task cannot go on. The daemon then exits, and leaves the server running."""

    def give_up(self, reason: str) -> None:
        if not self.gave_up.done():
            self.gave_up.set_result(reason)

    def repeat(
        self, name: str, one_round: Callable[[], Awaitable[object]], essential: bool = False
    ) -> asyncio.Task[None]:
        """Runs one round after another until it is cancelled. Each round does its own waiting."""

        async def run() -> None:
            while True:
                await self.retry(name, one_round, essential)

        return start_task(run())

    async def retry(self, name: str, work: Callable[[], Awaitable[T]], essential: bool = False) -> T:
        """Runs `work` again after each error, until it returns. `name` is a noun, for the operator."""
        subject = f"task-{name.replace(' ', '-')}"
        failures, failing_since = 0, 0.0
        recovery: asyncio.TimerHandle | None = None

        def recover() -> None:
            nonlocal failures
            if recovery:
                recovery.cancel()
            if failures >= _FAILURES_BEFORE_WARNING:
                self._warn(subject, None)
            failures = 0

        try:
            while True:
                try:
                    return await work()
                except Exception as error:
                    problem = f"{type(error).__name__}: {error!s:.200}"
                    log.error("%s failed: %s", name, problem, exc_info=None if failures else error)
                if recovery:
                    recovery.cancel()
                if not failures:
                    failing_since = time.monotonic()
                failures += 1
                if failures >= _FAILURES_BEFORE_WARNING:
                    message = f"The daemon's {name} keeps failing ({problem})."
                    self._warn(subject, f"{message} It is tried again, and the daemon's log has the details.")
                    if essential and time.monotonic() - failing_since >= self._timings.give_up:
                        self.give_up(message)
                await asyncio.sleep(min(self._timings.retry * failures, _LONGEST_RETRY_PAUSE))
                recovery = asyncio.get_running_loop().call_later(_RECOVERED_SECONDS, recover)
        finally:
            recover()


class DaemonThreads(ThreadPoolExecutor):
    """The loop's executor. Calls that never return would fill a pool, and keep the process from exiting."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="blocking-call", daemon=True).start()
        return future


async def blocking_call(timeout: float, function: Callable[..., T], *args: object) -> T:
    """For a call that may never return, such as one to a lost network disk or a wedged driver.

    Raises TimeoutError. An equal call that has not returned is joined, so threads do not pile up.
    """
    call = (asyncio.get_running_loop(), function, args)
    _unfinished[:] = [(known, future) for known, future in _unfinished if not future.done()]
    result: asyncio.Future[T] | None = next((f for known, f in _unfinished if known == call), None)
    if result is None:
        result = asyncio.wrap_future(DaemonThreads().submit(function, *args))
        # Without this, asyncio would log the error of a call whose caller has stopped waiting.
        result.add_done_callback(lambda done: done.exception())
        _unfinished.append((call, result))
    await asyncio.wait([result], timeout=timeout)
    if not result.done():
        raise TimeoutError
    return result.result()


async def uninterrupted(work: Awaitable[T], job: Job | None = None) -> T:
    """A cancellation takes effect only once the work has ended."""
    running = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if job:
            job.cancel()
        while not running.done():
            with suppress(Exception, asyncio.CancelledError):
                await asyncio.shield(running)
        raise


class ChangeSignal:
    """Lets any number of tasks sleep until the node's state next changes.

    It also wakes them every few seconds, so that a change which nobody announced is late and never lost.
    """

    def __init__(self) -> None:
        self._changed: asyncio.Event | None = None

    def announce(self) -> None:
        if self._changed:
            self._changed.set()
            self._recheck.cancel()
            self._changed = None

    def next(self) -> asyncio.Event:
        """The event that the next change sets."""
        if not self._changed:
            self._changed = asyncio.Event()
            self._recheck = asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self.announce)
        return self._changed

    async def wait(self, timeout: float | None = None) -> None:
        """May return with nothing changed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.next().wait()

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> None:
        """Returns once the condition holds, or the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self.next().wait()
