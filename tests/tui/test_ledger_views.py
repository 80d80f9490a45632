"""Requests and Events, which share one list of the ledger."""

import json
import random
import sqlite3
from asyncio import Event, to_thread
from datetime import date

import pytest
from msgspec.structs import replace
from sqlite_utils import Database

from ds4ctl.api import events as ev
from ds4ctl.api.findings import Finding
from ds4ctl.api.usage import UsageRow, split_time
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.ledger.reader import LedgerReader
from ds4ctl.ledger.schema import migrations
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.feed import KEPT_EVENTS, Outage, Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.ledger.request_rows import one_row_each, remark, row_of
from ds4ctl.tui.views.ledger.window import MOST_ROWS
from ds4ctl.tui.views.overview.usage_chart import day_lines
from ds4ctl.tui.views.overview.view import span_with_data
from tests.tui.canned import NOW, PREFILL, CannedFeed, captured_feed, event, notice, request, status
from tests.tui.driving import drive, eventually, screen, sees

GONE = Outage("The daemon went away.", "Start it with `ds4ctl up`.")
FINDING = Finding(
    id="early-eviction",
    summary="Checkpoints were evicted just before they were needed.",
    evidence=(),
    seconds_lost=95,
    remedy="Raise cache.budget to 8 GiB.",
)


class LedgerFeed(CannedFeed):
    """A real ledger, which a test writes to. Reads wait while `open` is clear."""

    def __init__(self, events, **node):
        super().__init__()
        self.db, self.node, self.open, self.reads = sqlite3.connect(":memory:"), status(**node), Event(), 0
        migrations.apply(Database(self.db))
        self.open.set()
        self.record(events, is_first=True)

    def record(self, events, is_first=False):
        rows = [(row.id, row.time, row.kind, json.dumps(row.to_json())) for row in events]
        self.db.executemany("INSERT INTO events (id, time, kind, detail) VALUES (?, ?, ?, ?)", rows)
        self.push(Report(self.node, events[-KEPT_EVENTS:], is_first))

    async def read(self, query):
        await self.open.wait()
        self.reads += 1
        return query(LedgerReader(self.db))


def notices(first, last):
    return [notice(number) for number in range(first, last + 1)]


def dashboard(feed, now=NOW, **options):
    return Dashboard(Session(feed, clock=lambda: now, **options))


def cursor_line(app):
    return next((y, line[:60]) for y, line in enumerate(screen(app).split("\n")) if "▌" in line[:4])


@pytest.mark.parametrize(
    ("view", "size"), [("requests", (160, 40)), ("events", (80, 24))], ids=["requests", "events"]
)
def test_look(view, size, snap_compare):
    feed, now = captured_feed("may-mixed")
    feed.status = replace(feed.status, requests=[replace(PREFILL, started_at=now - 5, updated_at=now)])

    async def arrange(pilot):
        await pilot.press("2" if view == "requests" else "4")
        await eventually(pilot, lambda: "enter detail" in screen(pilot.app), "the list")
        await pilot.press("j", "j")
        await sees(pilot, "g newest")

    assert snap_compare(dashboard(feed, now), terminal_size=size, run_before=arrange)


def test_paging_meets_every_event_once_and_holds_few():
    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "notice 3000.")
        table = pilot.app.view.table
        for step, ids in ((190, range(2810, 0, -190)), (-190, range(340, 3001, 190))):
            for wanted in ids:
                table.action_move(step)
                await pilot.pause()
                await eventually(pilot, lambda: not pilot.app.view._reader, "the page")
                assert table.current.id == wanted
                assert len(table.rows) <= MOST_ROWS
        await pilot.press("G")
        await eventually(pilot, lambda: table.current and table.current.id == 1, "the oldest")
        await sees(pilot, "notice 1.")
        await pilot.press("g")
        await sees(pilot, "notice 3000.")

    drive(dashboard(LedgerFeed(notices(1, 3000))), scenario)


def test_news_and_reconnections_do_not_move_a_reader():
    feed, chance = LedgerFeed(notices(1, 900)), random.Random(3)

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "notice 900.")
        await pilot.press("pagedown", "pagedown", "k")
        before, newest = cursor_line(pilot.app), 900
        for _ in range(8):
            news = notices(newest + 1, newest := newest + chance.choice([1, 30, 700]))
            feed.record(news)
            await eventually(pilot, lambda: pilot.app.session.events[-1] == news[-1], "the news")  # noqa: B023
            await pilot.pause()
            assert cursor_line(pilot.app) == before
        feed.push(GONE)
        await sees(pilot, "not live")
        feed.push(Report(status(), notices(newest - 9, newest), is_first=True))
        await eventually(pilot, lambda: "not live" not in screen(pilot.app), "the daemon")
        assert cursor_line(pilot.app) == before
        await pilot.press("g")
        feed.record([notice(newest + 1, "the very latest")])
        await sees(pilot, "the very latest")

    drive(dashboard(feed), scenario)


def test_a_new_ledger_replaces_the_old():
    feed = LedgerFeed(notices(1, 40))

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "notice 40.")
        feed.db.execute("DELETE FROM events")
        feed.record([notice(1, "afresh")], is_first=True)
        await sees(pilot, "afresh", "1 listed")

    drive(dashboard(feed), scenario)


def test_a_search_covers_the_whole_ledger_and_can_be_given_up():
    feed = LedgerFeed([notice(1, "A Needle of 5,370 tokens"), *notices(2, 4000)])

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "notice 4000.")
        feed.open.clear()
        reads = feed.reads
        await pilot.press("slash", "z")
        await sees(pilot, "Searching…")
        await pilot.press("escape")
        feed.open.set()
        await sees(pilot, "notice 4000.")
        assert feed.reads == reads
        await pilot.press("slash", *"5370 nee", "enter")
        await sees(pilot, "A Needle", "1 listed")
        await pilot.press("slash", "z", "enter")
        await sees(pilot, "No events match", "Escape clears")

    drive(dashboard(feed), scenario)


def test_slow_requests_are_listed_apart_and_bring_their_remedy():
    slow = request(1, cause="early-eviction", seconds_lost=95, prefill_seconds=98.0)
    feed = LedgerFeed(
        [slow, request(2, cause="long-reply"), *map(request, range(3, 1200))], findings=[FINDING]
    )

    async def scenario(pilot):
        await pilot.press("2", "f")
        await sees(pilot, "[Slow]", "early-eviction", "2 listed")
        await pilot.press("enter")
        await sees(pilot, "writing the reply")
        await pilot.press("escape", "j", "enter")
        await sees(pilot, "all 31,000 prompt tokens", "1m 35s lost", FINDING.summary, FINDING.remedy)
        await pilot.press("escape", "f")
        await sees(pilot, "Nothing under “Failed”")

    drive(dashboard(feed, readonly=True), scenario)


def test_every_event_of_a_capture_has_a_detail():
    feed, now = captured_feed("may-mixed")

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "enter detail")
        await pilot.press("slash", "e", "enter")
        table = pilot.app.view.table
        for kind, at in {row.kind: at for at, row in enumerate(table.rows)}.items():
            table.action_move(at - table.cursor)
            await sees(pilot, "prompt tokens" if kind == "request" else f"  {kind}  ")

    drive(dashboard(feed, now), scenario, (160, 30))


def test_a_kind_that_the_dashboard_has_never_heard_of_is_shown_as_it_describes_itself():
    class CompactionEvent(ev.Event, kw_only=True, tag="compaction"):
        passes: int
        glyph, meaning = "♦", "The ledger was compacted."

        def describe(self):
            return f"took {self.passes} passes"

    damaged = ev.decode_event({"id": 1, "time": NOW, "kind": "request", "seconds": "[/x]"})
    feed = CannedFeed(Report(status(), [damaged, event(2, CompactionEvent, passes=3)]))

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "♦ compact", "took 3 passes", "The ledger was compacted.", "Passes")
        await pilot.press("j")
        await sees(pilot, "Took  [/x]")
        await pilot.press("2")
        await sees(pilot, "No requests yet")

    drive(dashboard(feed), scenario, (200, 30))


@pytest.mark.parametrize("key", "24")
def test_outside_text_is_neither_markup_nor_escapes(key):
    text, shown = "[/x][b]\x1b]0;t\x07", "[/x][b]\ufffd]0;t\ufffd"
    hostile = request(1, outcome="error", error=text, cause=text, build=text)
    feed = LedgerFeed([hostile], findings=[replace(FINDING, id=text, summary=text, remedy=text)])

    async def scenario(pilot):
        await pilot.press(key)
        await sees(pilot, f"→ {shown}", f"✖ {shown}")
        await pilot.press("slash", *"[/y]", "enter")
        await sees(pilot, "match “[/y]”")

    drive(dashboard(feed), scenario, (160, 30))


@pytest.mark.parametrize(
    ("feed", "texts"),
    [
        (lambda: LedgerFeed([]), ["No requests yet.", "Send a request to"]),
        (lambda: CannedFeed(GONE), ["The daemon went away.", "ds4ctl up"]),
        (lambda: CannedFeed(Report(status(), [])), ["no history yet", "ds4ctl up"]),
    ],
    ids=["empty", "disconnected", "failed"],
)
def test_an_empty_list_says_what_to_do(feed, texts):
    async def scenario(pilot):
        await pilot.press("2")
        await sees(pilot, "All requests", *texts)

    drive(dashboard(feed()), scenario)


def test_a_row_shows_its_client_and_whom_it_waited_for_and_its_details_draw_the_time():
    times = {"wait_seconds": 48.7, "seconds": 10.0, "total_seconds": 58.7}
    queued = request(1, client="claude-cli/2.1", cause="queued", behind=("codex/1",), **times)

    async def scenario(pilot):
        await pilot.press("2")
        await sees(pilot, "claude-cli", "49s      59s", "◆ queued behind codex")
        await pilot.press("enter")
        await sees(pilot, "59s in all", f" {'█' * 48}▓{'▒' * 9} ", "waiting 49s", "decoding 9.0s")

    drive(dashboard(LedgerFeed([queued])), scenario)


def proxied(number, request_id, **fields):
    return event(number, ev.ProxiedEvent, request_id=request_id, started_at=NOW - 700, path="/", **fields)


def test_each_request_has_one_row_whether_it_was_resent_stopped_or_refused():
    events = [
        request(1, request_id="resent", outcome="unfinished"),
        request(2, request_id="resent", earlier_seconds=20.0, wait_seconds=30.0, held_seconds=8.0),
        proxied(3, "resent", status=200, resent=True),
        request(4, request_id="stopped", client_left=True),
        proxied(5, "stopped", error="client-left"),
        proxied(6, "refused", status=401, error="bad-key"),
    ]
    rows = one_row_each(filter(None, map(row_of, reversed(events))))
    remarks = ["✖ bad key (HTTP 401)", "✖ the client left", "▲ sent again after a crash"]
    assert [remark(row)[0] for row in rows] == remarks
    assert (split_time(rows[-1]).waiting, split_time(rows[-1]).lost) == (8, 22)


def test_a_turn_is_one_line_until_it_is_opened():
    events = [
        event(1, ev.DeletionEvent, reason="idle", by="governor"),
        event(2, ev.MissEvent),
        event(3, ev.StoreEvent, reason="evict"),
        event(4, ev.EvictionEvent),
        event(5, ev.HitEvent),
        request(6, request_id="a", arrived_at=NOW - 598),
        proxied(7, "a", status=200),
        event(8, ev.StoreEvent, reason="shutdown"),
    ]

    async def scenario(pilot):
        await pilot.press("4")
        await sees(pilot, "4 listed")
        table = pilot.app.view.table
        assert [row.id for row in table.rows] == [8, 6, 4, 1]
        await pilot.press("j", "space")
        assert [row.id for row in table.rows] == [8, 6, 2, 3, 5, 7, 4, 1]
        await sees(pilot, "▾ request", "on leaving memory")
        await pilot.press("j", "j", "space")
        assert (len(table.rows), table.current.id) == (4, 6)

    drive(dashboard(LedgerFeed(events)), scenario)


def test_paging_ends_although_many_events_fold_into_few_lines():
    events = [request(n) if n % 200 == 0 else event(n, ev.MissEvent) for n in range(1, 4001)]

    async def scenario(pilot):
        await pilot.press("4")
        await eventually(pilot, lambda: pilot.app.view.table.rows and not pilot.app.view._reader, "the pages")
        assert pilot.app.view.table.current.id == 4000

    drive(dashboard(LedgerFeed(events)), scenario)


@pytest.mark.parametrize(
    ("ages", "span"), [([], 120), ([200, 5], 300), ([9e5, 5], 3600), ([9e5, 7200], 21_600), ([9e6], 604_800)]
)
def test_the_charts_start_on_the_range_that_has_data(ages, span):
    feed = LedgerFeed([request(number, time=NOW - age) for number, age in enumerate(ages, 1)])
    assert span_with_data(LedgerReader(feed.db), NOW) == span


def test_the_chart_of_usage_has_a_bar_for_each_day_to_one_scale():
    days = [
        UsageRow("2026-12-20", requests=1, decode_seconds=50),
        UsageRow("2026-12-31", requests=9, wait_seconds=60, prefill_seconds=40),
    ]
    rows = day_lines(days, date(2026, 12, 31), 44, 20).plain.splitlines()
    assert len(rows) == 12 and rows[1].strip() == "Mon 21"
    assert rows[0].split() == ["Sun", "20", "▒" * 5, "50s", "1", "request"]
    assert rows[-1].split() == ["Thu", "31", "█" * 6 + "▓" * 4, "1m", "40s", "9", "requests"]


def test_a_cause_that_later_turns_correct_is_corrected_on_the_screen(node):
    node.set("proxy.enabled", False)
    node.up()

    def say(minute):
        Conversation(node.url).say(f"Now: 10:0{minute} {filler(3100 + 200 * minute)}", max_tokens=2)

    async def scenario(pilot):
        await pilot.press("2")
        for minute in range(2):
            await to_thread(say, minute)
        await sees(pilot, "2 listed")
        assert "history-rewritten" not in screen(pilot.app)
        for minute in range(2, 4):
            await to_thread(say, minute)
        await eventually(pilot, lambda: screen(pilot.app).count("▲ history-rewritten") == 3, "three causes")

    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), scenario)


def test_a_real_daemons_requests_appear_and_can_be_read_after_it_has_gone(node):
    node.up()

    async def live(pilot):
        await pilot.press("2")
        await sees(pilot, "No requests yet")
        await to_thread(node.ask, 2996)
        await sees(pilot, " 0% ", "1 listed")
        await pilot.press("4", *"fffff")
        await sees(pilot, "[Restarts and alerts]", "serving: ", "cache budget")

    async def afterwards(pilot):
        await pilot.press("2")
        await sees(pilot, " 0% ", "not live")

    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), live)
    node.run("down")
    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), afterwards)
