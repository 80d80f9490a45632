"""Running the dashboard without a terminal, and reading its screen."""

import asyncio
import time


def drive(app, scenario, size=(80, 24)):
    async def run():
        async with app.run_test(size=size) as pilot:
            await scenario(pilot)

    asyncio.run(run())


def screen(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def eventually(pilot, condition, what):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"waited for {what}\n{screen(pilot.app)}"
        await pilot.pause(0.02)


async def sees(pilot, *texts):
    await eventually(pilot, lambda: all(text in screen(pilot.app) for text in texts), texts)
