import random

import pytest

from ds4ctl.tui import themes, wording
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.event_list import EventList
from ds4ctl.tui.feed import KEPT_EVENTS, Outage, Report
from ds4ctl.units import GIB, MIB
from tests.tui.canned import COMMIT, EVENTS, NOW, PREFILL, CannedFeed, notice, status
from tests.tui.driving import drive, eventually, screen, sees

SERVING = Report(status(requests=[PREFILL]), EVENTS, is_first=True)
GONE = Outage("The daemon went away.", "Start it with `ds4ctl up`.")
FAILED = status(
    server={
        "state": "failed",
        "reason": "the server does not know the flag --turbo",
        "pid": None,
        "since": NOW - 5,
        "failure": {"hint": "Remove it from server.args.", "log": ["ds4-server: unknown option: --turbo"]},
    }
)
OVER = status(
    cache={"bytes": 36 * GIB, "over_budget": True, "excursion": {"cause": "guard"}},
    server={"pending": ["server.ctx"]},
)
EMPTY = status(
    cache={"bytes": 0, "budget_bytes": 512 * MIB, "entries": 0, "ignored_files": 0, "excursions": 0},
    totals=dict.fromkeys(status()["totals"], 0),
)
SCENES = {
    "serving": ([SERVING], (80, 24), "", ["● serving for 3h 12m", COMMIT[:10], "1,454", "171", "q Quit"]),
    "large": ([SERVING], (140, 40), "", ["prefill 4,096 of 11,280", "27.0 GiB of 32.0 GiB"]),
    "light": ([Report(OVER, EVENTS)], (80, 24), "t", ["OVER BUDGET", "server.ctx", "ds4ctl restart"]),
    "empty": ([Report(EMPTY, [])], (80, 24), "", ["0.0 MiB of 512.0 MiB", "n/a", "Send a request to"]),
    "failed": ([Report(FAILED, EVENTS)], (80, 24), "", ["✖ failed", "Remove it from", "unknown option"]),
    "disconnected": ([SERVING, GONE], (80, 24), "", ["✖ disconnected", "ds4ctl up", "are old"]),
}


def dashboard(feed, **options):
    return Dashboard(feed, clock=lambda: NOW, **options)


@pytest.mark.parametrize("name", SCENES)
def test_scene(name, snap_compare):
    news, size, keys, texts = SCENES[name]

    async def arrange(pilot):
        await sees(pilot, *texts)
        await pilot.press(*keys)

    assert snap_compare(dashboard(CannedFeed(*news)), terminal_size=size, run_before=arrange)


def test_a_simulation_says_so_even_when_disconnected():
    drive(dashboard(CannedFeed(GONE), simulated=True), lambda pilot: sees(pilot, "simulated", "disconnected"))


def test_outside_text_is_neither_markup_nor_escapes():
    text = "[/x][b]\x1b]0;t\x07[@click=app.quit]"
    shown = "[/x][b]\ufffd]0;t\ufffd[@click=app.quit]"
    node = status(
        server={"state": "failed", "reason": text, "url": text, "failure": {"hint": text, "log": [text]}},
        daemon={"activity": text},
        pin={"reason": text},
        warnings=[text],
    )
    feed = CannedFeed(Report(node, [notice(1, text)]))
    feed.title = text

    async def scenario(pilot):
        await eventually(pilot, lambda: screen(pilot.app).count(shown) == 10, "the text in every place")
        assert "\x1b" not in screen(pilot.app)

    drive(dashboard(feed), scenario, size=(120, 40))


def test_new_events_and_a_reconnection_leave_the_reader_in_place():
    history = [notice(number) for number in range(1, 101)]
    feed = CannedFeed(Report(status(), history[:50], is_first=True))

    async def scenario(pilot):
        await sees(pilot, "notice 50.")
        await pilot.press("j", "j", "j")
        await sees(pilot, "3 newer above", "notice 47.")
        feed.push(Report(status(), history[50:90]))
        await sees(pilot, "43 newer above", "notice 47.")
        feed.push(Report(status(), history, is_first=True))
        await sees(pilot, "53 newer above", "notice 47.")
        assert pilot.app.query_one(EventList).events == history[::-1]
        await pilot.press("g")
        await sees(pilot, "notice 100.")
        feed.push(Report(status(), [notice(number) for number in range(101, 1001)]))
        await sees(pilot, "notice 1000.")
        assert len(pilot.app.query_one(EventList).events) == KEPT_EVENTS

    drive(dashboard(feed), scenario)


@pytest.mark.parametrize("size", [(1, 1), (20, 5), (50, 15)])
def test_a_tiny_terminal_recovers_when_it_grows(size):
    async def scenario(pilot):
        await pilot.pause()
        await pilot.resize_terminal(80, 24)
        await sees(pilot, "OVER BUDGET", "31,000 tokens")

    drive(dashboard(CannedFeed(Report(OVER, EVENTS))), scenario, size)


def test_the_gauge_fills_its_width_and_shows_any_excess_without_colour():
    chance = random.Random(0)
    for _ in range(500):
        budget, width = chance.randint(MIB, 64 * GIB), chance.randint(60, 250)
        used = chance.choice([0, 1, budget, budget + 1, chance.randint(0, 3 * budget)])
        drawn = wording.gauge({"bytes": used, "budget_bytes": budget}, width).plain
        assert len(drawn) == width
        assert ("▒" in drawn) == ("OVER BUDGET" in drawn) == (used > budget)


@pytest.mark.parametrize(("colours", "dark"), [("0;15", False), ("0;default;7", False), ("15;0", True)])
def test_the_first_theme_suits_the_terminal(colours, dark):
    assert themes.theme_for({"COLORFGBG": colours}).dark == dark
