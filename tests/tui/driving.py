"""Running the dashboard without a terminal, and reading its screen."""

import asyncio
import time

from textual import active_app

_TIMEOUT = 30


def drive(app, scenario, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            await scenario(pilot)

    asyncio.run(run())


def screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def until_idle(*_):
    """Waits until every message is handled and the screen is laid out and drawn.

    It replaces Textual's own test for idleness, which takes a process that gets little CPU time to be idle.
    """
    app, quiet_rounds = active_app.get(), 0
    async with asyncio.timeout(_TIMEOUT):
        while quiet_rounds < 3 and app.is_running:
            refreshed = asyncio.Event()
            app.call_after_refresh(refreshed.set)
            try:
                await asyncio.wait_for(refreshed.wait(), 0.5)
            except TimeoutError:
                # A screen that closes drops its callbacks.
                continue
            nodes = app.screen.walk_children(with_self=True) if app.screen_stack else []
            is_busy = any(node.message_queue_size for node in (app, *nodes))
            quiet_rounds = 0 if is_busy else quiet_rounds + 1


async def eventually(pilot, condition, what):
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"waited for {what}\n{screen(pilot.app)}"
        await asyncio.sleep(0.05)
    await until_idle()


async def sees(pilot, *texts):
    await eventually(pilot, lambda: all(map(screen(pilot.app).__contains__, texts)), texts)
