import random
from asyncio import to_thread

import pytest

from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.feed import Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.log.reader import MOST_CHARACTERS, MOST_LINES, Divider, LogReader, Scrollback
from tests.support.soak import variants
from tests.tui.canned import CannedFeed, captured_feed, status
from tests.tui.driving import drive, eventually, screen, sees

PROGRESS = "1225 08:46:02 ds4-server: chat ctx=0..5370:5370 prefill chunk 4096/5370 (76.3%)"


def append(log, *lines):
    with log.open("a") as file:
        file.writelines(f"{line}\n" for line in lines)


def numbered(first, last):
    return [f"line {number}." for number in range(first, last + 1)]


def dashboard(*logs):
    feed = CannedFeed(Report(status(), []))
    feed.logs = lambda: list(logs)
    return Dashboard(Session(feed))


def body(app):
    return [line[:70] for line in screen(app).split("\n")[3:-2]]


async def until_gone(pilot, text):
    await eventually(pilot, lambda: text not in screen(pilot.app), f"{text} to go")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "server.log"


def test_look(snap_compare):
    feed, now = captured_feed("may-mixed")

    async def arrange(pilot):
        await pilot.press("6")
        await sees(pilot, "shutdown")
        await pilot.press("p", "slash", *"evicted", "enter", "N")
        await sees(pilot, "match 100 of 101", "n Next")

    app = Dashboard(Session(feed, clock=lambda: now))
    assert snap_compare(app, run_before=arrange)


@pytest.mark.parametrize("key", variants("space", "pageup"))
def test_it_follows_until_paused_and_then_loses_nothing(log, key):
    append(log, *numbered(1, 100))

    async def scenario(pilot):
        await pilot.press("6")
        await sees(pilot, "line 100.", "following")
        append(log, "line 101.")
        await sees(pilot, "line 101.")
        await pilot.press(key)
        await sees(pilot, "paused")
        before = body(pilot.app)
        append(log, *numbered(102, 300))
        await pilot.press("1", "6", *"pp")
        assert body(pilot.app) == before
        await pilot.press("space")
        await sees(pilot, "line 300.", "following")
        assert [line.text for line in pilot.app.view.pane.lines] == numbered(1, 300)

    drive(dashboard(log), scenario)


def test_search_steps_through_matches_and_filters(log):
    append(log, "first NEEDLE", *numbered(1, 99), "x" * 300 + " far needle", PROGRESS, "last needle")

    async def scenario(pilot):
        await pilot.press("6")
        await sees(pilot, "prefill chunk")
        await pilot.press("p")
        await until_gone(pilot, "prefill chunk")
        await pilot.press("slash", *"needle", "enter")
        await sees(pilot, "▌last needle", "match 3 of 3")
        await pilot.press("N")
        await sees(pilot, "far needle", "match 2 of 3")
        await pilot.press("n", "n")
        await sees(pilot, "▌first NEEDLE", "match 1 of 3", "paused")
        await pilot.press("f")
        await sees(pilot, "first NEEDLE", "last needle", "matches only")
        assert "line " not in "".join(body(pilot.app))
        await pilot.press("escape")
        await sees(pilot, "line 99.")

    drive(dashboard(log), scenario)


def test_lines_are_plain_text_and_long_ones_scroll_sideways(log):
    log.write_bytes(b"[/x][b]\x1b]0;t\x07\x1b[31mred\xff\n" + ("漢" * 45 + "the end\n").encode())

    async def scenario(pilot):
        await pilot.press("6")
        await sees(pilot, "[/x][b]\ufffd]0;t\ufffdred\ufffd", "›")
        assert "the end" not in screen(pilot.app)
        await pilot.press("right", "right")
        await sees(pilot, "the end")
        await pilot.press("slash", *"[/(", "enter", "f")
        await sees(pilot, "No line matches")

    drive(dashboard(log), scenario)


def test_no_log_says_what_to_do_and_a_missing_one_is_waited_for(log):
    async def never_run(pilot):
        await pilot.press("6")
        await sees(pilot, "has not run yet", "ds4ctl up")

    async def missing(pilot):
        await pilot.press("6")
        await sees(pilot, "No such file", "tried again")
        append(log, "here now")
        await sees(pilot, "here now")

    drive(dashboard(), never_run, (120, 24))
    drive(dashboard(log), missing, (240, 24))


@pytest.mark.soak
def test_it_follows_a_real_server_across_a_restart(node):
    node.up()

    async def scenario(pilot):
        await pilot.press("6")
        await sees(pilot, "server-00000001.log", "listening on")
        await to_thread(node.run, "restart")
        await to_thread(node.ask, 996)
        await sees(pilot, "starts again: server-00000002.log", "ctx=0..1000")

    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), scenario, (120, 50))


@pytest.mark.parametrize("seed", range(5))
def test_the_reader_gives_each_line_of_each_run_once(tmp_path, seed):
    chance, logs, read = random.Random(seed), [tmp_path / "000.log"], []
    logs[0].touch()
    reader = LogReader(lambda: logs)
    reader.read()
    for line in numbered(1, 300):
        if chance.random() < 0.1:
            logs.append(tmp_path / f"{len(logs):03}.log")
        append(logs[-1], line)
        if chance.random() < 0.2:
            read += reader.read()
    for _ in logs:
        read += reader.read()
    reader.close()
    assert [line for line in read if not isinstance(line, Divider)] == numbered(1, 300)
    assert len(read) == 300 + len(logs) - 1


def test_a_flood_is_skipped_and_little_is_held(log):
    log.touch()
    reader, scrollback = LogReader(lambda: [log]), Scrollback()
    reader.read()
    append(log, *numbered(1, 400_000))
    scrollback.add(["old", *reader.read()])
    reader.close()
    assert len(scrollback.lines) == MOST_LINES
    assert "skipped" in scrollback.lines[0].text
    assert scrollback.lines[-1].text == "line 400000."
    scrollback.add(["x" * 60_000] * 100)
    assert sum(len(line.text) for line in scrollback.lines) <= MOST_CHARACTERS
