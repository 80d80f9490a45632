import gc
import random
from copy import deepcopy

import pytest
from msgspec.structs import replace
from textual.widget import Widget

from ds4ctl.api.cache import CacheSummary, Excursion
from ds4ctl.api.status import ContextFill, ServerFailure, Totals
from ds4ctl.tui import themes, wording
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.feed import Outage, Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.overview import wording as overview_wording
from ds4ctl.units import GIB, MIB
from tests.support.soak import variants
from tests.tui.canned import (
    COMMIT,
    EVENTS,
    FINDING,
    HOST,
    MODEL,
    NOW,
    PREFILL,
    QUEUED,
    CannedFeed,
    captured_feed,
    request,
    status,
)
from tests.tui.driving import drive, eventually, screen, sees

SERVING = Report(status(requests=[PREFILL]), EVENTS, is_first=True)
GONE = Outage("The daemon went away.", "Start it with `ds4ctl up`.")
FAILED = status(
    server={
        "state": "failed",
        "reason": "the server does not know the flag --turbo",
        "pid": None,
        "since": NOW - 5,
        "failure": ServerFailure(
            "flag", "Remove it from server.args.", ("ds4-server: unknown option: --turbo",)
        ),
    }
)
OVER = status(
    cache={
        "bytes": 36 * GIB,
        "over_budget": True,
        "excursion": Excursion(NOW, None, 36 * GIB, 32 * GIB, "guard"),
    },
    server={"pending": ["server.ctx"]},
)
EMPTY = status(
    cache={"bytes": 0, "budget_bytes": 512 * MIB, "entries": 0, "ignored_files": 0, "excursions": 0},
    totals=Totals(),
)
SCENES = {
    "empty": ([Report(EMPTY, [])], ["0% of 512.0 MiB", "No requests yet. Send a request to"]),
    "failed": ([Report(FAILED, EVENTS)], ["✖ failed", "Remove it from", "unknown option", "n/a"]),
    "disconnected": ([SERVING, GONE], ["✖ disconnected", "ds4ctl up", "are old"]),
    "connecting": ([], ["connecting", "Waiting for the daemon"]),
}


def dashboard(feed, now=NOW, **options):
    return Dashboard(Session(feed, clock=lambda: now, **options))


def busy(name="may-mixed", **options):
    feed, now = captured_feed(name)
    feed.status = replace(
        feed.status,
        server=replace(feed.status.server, model=MODEL, preset="flash"),
        context=ContextFill(42_000, 100_000),
        host=replace(HOST, time=now),
        findings=[FINDING],
        requests=[replace(PREFILL, started_at=now - 16, updated_at=now - 3)],
        waiting=[replace(QUEUED, arrived_at=now - 12)],
    )
    return dashboard(feed, now, **options)


@pytest.mark.parametrize("name", SCENES)
def test_a_node_with_little_to_show_says_why(name):
    news, texts = SCENES[name]
    drive(dashboard(CannedFeed(*news)), lambda pilot: sees(pilot, *texts))


@pytest.mark.parametrize(
    ("capture", "size", "keys", "texts"),
    [
        pytest.param("may-mixed", (80, 24), "", ["106 of"], id="small"),
        pytest.param(
            "may-mixed", (190, 50), "", ["Speed, mean of each", "21.0 GiB free", " requests"], id="large"
        ),
        pytest.param("guard-mixed", (130, 36), "t", ["OVER BUDGET", "░ loading"], id="light"),
    ],
)
def test_overview(capture, size, keys, texts, snap_compare):
    async def arrange(pilot):
        await pilot.press(*keys)
        await sees(pilot, *texts)

    assert snap_compare(busy(capture), terminal_size=size, run_before=arrange)


def test_the_smallest_screen_has_the_essentials_at_first_sight():
    essentials = [
        *("● serving", COMMIT[:10], "Preset flash", "DeepSeek-V4-Flash-IQ2XXS", "http://127.0.0.1:8000"),
        *("codex prefilling", "4,096 of 11,280", "ETA 20s · 312 t/s", "42% of 100,000"),
        *("claude-cli", "‖ queued behind codex ", "1 running · 1 waiting for 12s"),
        *("Hits", "106", "Evictions", "101", "Excursions", "65"),
        *("GPU 87%", "server 92.0 GiB · 21.0 GiB free", FINDING.summary[:30], FINDING.remedy),
    ]
    drive(busy(), lambda pilot: sees(pilot, *essentials))


def test_the_running_request_stays_in_sight_after_the_cursor_has_moved():
    feed = CannedFeed(SERVING)

    async def scenario(pilot):
        await sees(pilot, "▸ prefilling")
        await pilot.press("j")
        feed.push(Report(SERVING.status, [request(number, client="pi") for number in range(10, 30)]))
        await sees(pilot, " pi ", "▸ prefilling")
        assert pilot.app.view.requests.cursor == 0

    drive(dashboard(feed), scenario)


def test_keys_reach_every_range_and_chart():
    async def scenario(pilot):
        await sees(pilot, "106 of")
        for title in (
            "Disk cache",
            "Usage by day",
            "101 evictions",
            "660k memory",
            "Speed, mean",
            "Memory: 107",
        ):
            await pilot.press("c")
            await sees(pilot, title, "1 waiting for 12s")
        for span in ("15m", "1h", "6h", "1d", "7d", "2m"):
            await pilot.press("r")
            await sees(pilot, f" {span} ─╯╰")
        await pilot.press("c")
        await sees(pilot, "queued behind codex")

    drive(busy(), scenario)


def test_the_eta_counts_down_between_reports_and_admits_when_it_was_wrong():
    node = status(requests=[PREFILL])
    said = [overview_wording.server_lines(node, NOW + late, 80, None, False).plain for late in (0, 15, 60)]
    assert ["ETA 20s" in said[0], "ETA 5s" in said[1], "ETA passed" in said[2]] == [True] * 3
    node = status(requests=[replace(PREFILL, prefill_speed=None, prefilled_tokens=0)])
    assert "16s so far" in overview_wording.server_lines(node, NOW, 80, None, False).plain
    assert "ETA 1m 50s" in overview_wording.server_lines(node, NOW, 80, 100, False).plain


def test_news_that_changes_nothing_draws_nothing():
    app = busy()

    async def scenario(pilot):
        await sees(pilot, "106 of", "░ loading", "ETA 20s")
        await pilot.wait_for_scheduled_animations()
        app.view.tick()
        await pilot.pause()
        app.session.apply(Report(deepcopy(app.session.status), []))
        app.view.show_session()
        app.view.tick()
        assert [widget for widget in app.view.query("*") if widget._repaint_required and widget.size] == []

    drive(app, scenario, (160, 44))


def test_help_has_the_keys_first_and_readonly_leaves_out_the_actions():
    async def scenario(pilot):
        await sees(pilot, "106 of")
        await pilot.press("?")
        await sees(pilot, "Keys in Overview", "Range", "Next view")
        for action in ("Stop the server", "ds4ctl cancel"):
            assert (action in screen(pilot.app)) == (not pilot.app.session.readonly)
        await pilot.press("G")
        await sees(pilot, "Tokens a second")
        assert not any(noise in screen(pilot.app) for noise in ("Page Left", "Scroll Home", "Focus Next"))

    for readonly in (False, True):
        drive(busy(readonly=readonly), scenario)


def test_a_simulation_says_so_on_every_screen():
    async def scenario(pilot):
        await sees(pilot, "Act 1")
        for key in "?S:2":
            await pilot.press(key)
            assert len(pilot.app.screen_stack) == (1 if key.isdigit() else 2), key
            assert "simulated" in screen(pilot.app).splitlines()[0], key
            await pilot.press("escape")

    drive(busy(simulated=True, caption=lambda: "Act 1"), scenario)


def test_a_simulation_says_so_even_when_disconnected():
    drive(dashboard(CannedFeed(GONE), simulated=True), lambda pilot: sees(pilot, "simulated", "disconnected"))


def test_outside_text_is_neither_markup_nor_escapes():
    text = "[/x][b]\x1b]0;t\x07[@click=app.quit]"
    shown = "[/x][b]\ufffd]0;t\ufffd[@click=app.quit]"
    node = status(
        server={
            "state": "failed",
            "reason": text,
            "url": text,
            "failure": ServerFailure(text, text, (text,)),
        },
        daemon={"activity": text},
        pin={"reason": text},
        warnings=[text],
        findings=[replace(FINDING, summary=text, remedy=text)],
        waiting=[replace(QUEUED, reason=text)],
    )
    feed = CannedFeed(Report(node, []))
    feed.title = text

    async def scenario(pilot):
        await eventually(pilot, lambda: screen(pilot.app).count(shown) >= 10, "the text in every place")
        assert "\x1b" not in screen(pilot.app)

    drive(dashboard(feed), scenario, size=(200, 50))


@pytest.mark.parametrize("size", variants((1, 1), ((20, 5),), ((50, 15),)))
def test_a_tiny_terminal_recovers_when_it_grows(size):
    async def scenario(pilot):
        await pilot.pause()
        await pilot.resize_terminal(80, 24)
        await sees(pilot, "OVER", "ds4ctl restart")

    drive(dashboard(CannedFeed(Report(OVER, EVENTS))), scenario, size)


def test_the_gauge_fills_its_width_and_shows_any_excess_without_colour():
    chance = random.Random(0)
    for _ in range(500):
        budget, width = chance.randint(MIB, 64 * GIB), chance.randint(60, 250)
        used = chance.choice([0, 1, budget, budget + 1, chance.randint(0, 3 * budget)])
        drawn = wording.gauge(CacheSummary(bytes=used, budget_bytes=budget), width).plain
        assert len(drawn) == width
        assert ("▒" in drawn) == ("OVER BUDGET" in drawn) == (used > budget)


@pytest.mark.parametrize(("colours", "dark"), [("0;15", False), ("0;default;7", False), ("15;0", True)])
def test_the_first_theme_suits_the_terminal(colours, dark):
    assert themes.theme_for({"COLORFGBG": colours}).dark == dark


def test_the_footer_follows_the_view_and_its_keys_can_be_clicked():
    async def scenario(pilot):
        await sees(pilot, "r Range")
        await pilot.press("6")
        await sees(pilot, "space Pause", "following")
        footer = screen(pilot.app).splitlines()[-1]
        assert "Range" not in footer
        await pilot.click(offset=(footer.index("Pause"), 23))
        await sees(pilot, "paused")

    drive(busy(), scenario)


def test_the_footer_follows_the_size():
    async def scenario(pilot):
        await sees(pilot, "c Chart")
        await pilot.resize_terminal(190, 50)
        await eventually(pilot, lambda: "c Chart" not in screen(pilot.app), "the key to go")

    drive(dashboard(CannedFeed(SERVING)), scenario)


def test_a_click_between_panels_or_a_tab_leaves_the_keys_with_the_list():
    async def scenario(pilot):
        await pilot.click("Tab#Cache")
        await sees(pilot, "Conversations")
        assert pilot.app.focused is pilot.app.view.table
        await pilot.click(offset=(5, 2))
        assert pilot.app.focused is pilot.app.view.table
        await pilot.press("tab")
        assert pilot.app.focused is pilot.app.view.table

    drive(busy(), scenario)


def test_a_chart_with_no_readings_claims_no_totals():
    async def scenario(pilot):
        await sees(pilot, "Disk cache", "Waiting for the daemon")
        assert "in the last" not in screen(pilot.app)

    drive(dashboard(CannedFeed(GONE)), scenario, (80, 34))


def test_a_long_finding_shows_its_cause_before_its_remedy():
    finding = replace(FINDING, summary="Much was lost. " * 7 + "The end.", remedy="Do this. " * 11 + "Done.")

    async def scenario(pilot):
        await sees(pilot, "The end.", "→ Do this.", "…", "f shows all")
        await pilot.press("f")
        await sees(pilot, "Done.")

    drive(dashboard(CannedFeed(Report(status(findings=[finding]), []))), scenario)


def test_a_long_value_wraps_clear_of_the_labels():
    text = wording.lines(wording.words("one two three four"), wording.fields([("Key", "five six seven")]))
    rows = [row.plain.rstrip() for row in wording.wrapped(text, 14)]
    assert rows == ["one two three", "four", "Key  five six", "     seven"]


@pytest.mark.soak
def test_closed_dialogs_and_replaced_footer_keys_are_freed():
    async def scenario(pilot):
        counts = []
        for _ in range(4):
            for key in ("?", ":", "ctrl+p"):
                await pilot.press(key)
                await eventually(pilot, lambda: len(pilot.app.screen_stack) == 2, "the dialog")
                await pilot.press("escape")
            await pilot.press("6", "2")
            await sees(pilot, "Next list")
            gc.collect()
            counts.append(sum(isinstance(thing, Widget) for thing in gc.get_objects()))
        # Each round makes more than five footer keys, and more than five widgets for dialogs.
        assert counts[-1] - counts[1] < 5, counts

    drive(busy(), scenario)
