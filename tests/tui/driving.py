"""Running the dashboard without a terminal, and reading its screen."""

import asyncio
import time

from textual import active_app
from textual.screen import Screen

_TIMEOUT = 30


def drive(app, scenario, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            await scenario(pilot)

    asyncio.run(run())


def screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


def _has_work(node):
    flags = ("_layout_required", "_repaint_required", "_scroll_required", "_callbacks", "_dirty_widgets")
    is_drawn = isinstance(node, Screen) and node.is_active
    return (
        node.message_queue_size
        or node._next_callbacks
        or (is_drawn and any(getattr(node, flag) for flag in flags))
    )


async def until_idle(*_):
    """Waits until every message is handled and the screen is laid out and drawn.

    It replaces Textual's own test for idleness, which takes a process that gets little CPU time to be idle.
    """
    app, deadline, quiet_rounds = active_app.get(), time.monotonic() + _TIMEOUT, 0
    while quiet_rounds < 3 and not app._exit:
        assert time.monotonic() < deadline, "waited for the dashboard to become idle"
        # A handler that is still running has left the queue, so a callback is put in line behind it.
        handled = asyncio.Event()
        app.call_later(handled.set)
        await asyncio.wait_for(handled.wait(), _TIMEOUT)
        is_busy = any(map(_has_work, (app, *app.screen.walk_children(with_self=True))))
        quiet_rounds = 0 if is_busy else quiet_rounds + 1
        await asyncio.sleep(0.004 if is_busy else 0)


async def eventually(pilot, condition, what):
    deadline = time.monotonic() + _TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"waited for {what}\n{screen(pilot.app)}"
        await asyncio.sleep(0.02)
    await until_idle()


async def sees(pilot, *texts):
    await eventually(pilot, lambda: all(text in screen(pilot.app) for text in texts), texts)
