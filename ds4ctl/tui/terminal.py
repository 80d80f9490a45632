"""Running the dashboard on a terminal, and handing the terminal back however that ends."""

import asyncio
import os
import signal
from collections.abc import Callable

from ds4ctl.errors import Failed
from ds4ctl.tui.app import Dashboard

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.1
_ENDING_SECONDS = 7


def run_dashboard(
    app: Dashboard, is_over: Callable[[], bool] | None = None, clean_up: Callable[[], None] = lambda: None
) -> int | None:
    """Returns the signal that ended it, if one did.

    If the terminal itself has gone, this calls `clean_up` and ends the process, because Textual can block
    for ever on output that no one takes.
    """
    caught: list[int] = []

    def on_signal(number: int, _frame: object) -> None:
        caught.append(number)
        if not os.isatty(2):
            for other in _ENDING_SIGNALS:
                signal.signal(other, signal.SIG_IGN)
            try:
                clean_up()
            finally:
                os._exit(128 + number)
        loop.call_soon_threadsafe(app.exit)

    async def exit_when(condition: Callable[[], bool]) -> None:
        while not (app.is_running and condition()):
            await asyncio.sleep(_POLL_SECONDS)
        app.exit()

    async def run() -> None:
        watch = is_over and asyncio.create_task(exit_when(is_over))
        await app.run_async()
        if watch:
            watch.cancel()
        # An interrupted command needs a moment to end. If it outlived the loop, asyncio would complain.
        if ending := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(ending, timeout=_ENDING_SECONDS)

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        previous = {number: signal.signal(number, on_signal) for number in _ENDING_SIGNALS}
        try:
            runner.run(run())
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
    if app.return_code:
        raise Failed("The dashboard failed.", "`ds4ctl status` and `ds4ctl events` show the same things.")
    return caught[0] if caught else None
