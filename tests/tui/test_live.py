"""The dashboard on real daemons, logs and terminals."""

import asyncio
import gzip
import json
import os
import signal
from asyncio import to_thread

import pytest
from msgspec import to_builtins

from ds4ctl.control.client import daemon_pid
from ds4ctl.demo.traffic import ChatFailed, Conversation, filler
from ds4ctl.home import Home
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.standalone import StandaloneFeed
from ds4ctl.tui.session import Session
from tests.support.captures import capture_log, restore_cache
from tests.support.command import ds4ctl, ds4ctl_json
from tests.support.repos import git
from tests.support.soak import variants
from tests.support.waiting import until
from tests.tui.driving import drive, eventually, screen, sees
from tests.tui.terminals import LEAVE_ALTERNATE_SCREEN, on_terminal


@pytest.mark.soak
def test_it_waits_for_a_daemon_and_outlasts_one_without_repeating_events(node):
    home, commit, url = node.home, node.first_commit, node.url
    talk = Conversation(url)

    async def scenario(pilot):
        listed = pilot.app.session

        def requests():
            return sum(event.kind == "request" for event in listed.events)

        await sees(pilot, "disconnected", "ds4ctl up")
        await to_thread(node.run, "up")
        await to_thread(talk.say, filler(2996))
        await sees(pilot, "● serving", commit[:10], "3,000")
        os.kill(daemon_pid(home), signal.SIGKILL)
        await sees(pilot, "disconnected", "last seen serving")
        await to_thread(talk.say, "While nobody watches")
        await to_thread(node.run, "up")
        await to_thread(talk.say, "And after")
        await sees(pilot, "● serving", "2 of 3")
        await eventually(pilot, lambda: requests() >= 3, "all the requests")
        ids = [event.id for event in listed.events]
        assert requests() == 3
        assert ids == list(range(1, len(ids) + 1))
        await to_thread(node.run, "stop")
        await sees(pilot, "○ stopped", "ds4ctl start")

    drive(Dashboard(Session(DaemonFeed(home, "test"))), scenario, (200, 60))


def test_the_server_is_started_restarted_and_stopped_by_key_after_asking(node, monkeypatch):
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)

    async def answer(pilot, key, command, reply):
        await pilot.press(key)
        await sees(pilot, f"Runs: ds4ctl {command}")
        await pilot.press(reply)

    async def scenario(pilot):
        await sees(pilot, "disconnected")
        await pilot.press("U")
        await sees(pilot, "● serving")
        first = node.server()["pid"]
        await answer(pilot, "S", "stop", "n")
        await pilot.pause()
        assert node.server()["pid"] == first
        await answer(pilot, "R", "restart", "y")
        await to_thread(node.until_state, "serving", first)
        await answer(pilot, "S", "stop", "y")
        await sees(pilot, "○ stopped")
        assert node.server_pids() == []

    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), scenario)


@pytest.mark.slow
def test_a_waiting_request_is_shown_and_cancelled_and_a_refused_one_has_a_row(node):
    node.set("server.ctx", "4096")
    node.up()

    def ask(client, tokens):
        return asyncio.create_task(to_thread(Conversation(node.url, client=client).say, filler(tokens)))

    async def scenario(pilot):
        node.set_faults("hold")
        running = ask("codex/1", 600)
        try:
            await sees(pilot, "▸ prefilling")
            waiting = ask("pi/2", 700)
            await sees(pilot, "‖ queued behind codex ", "1 waiting for")
            await pilot.press("j", "x")
            await sees(pilot, "Cancel the request from pi?")
            await pilot.press("y")
            with pytest.raises(ChatFailed):
                await waiting
        finally:
            node.set_faults()
            await running
        with pytest.raises(ChatFailed):
            await ask("pi/2", 5000)
        await pilot.press("2")
        await sees(pilot, "✖ cancelled", "tokens do not fit", "3 listed")

    drive(Dashboard(Session(DaemonFeed(node.home, "test"))), scenario)


def files_under(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_it_follows_the_files_of_another_server_and_changes_nothing(tmp_path):
    directory, log = restore_cache("may-mixed", tmp_path / "kv"), tmp_path / "server.log"
    whole = capture_log("may-mixed")
    log.write_bytes(whole)
    totals = ds4ctl_json("report", log)["totals"]
    cut = whole.index(b"\n", whole.index(b"listening on")) + 1
    log.write_bytes(whole[:cut])
    before = {}

    async def scenario(pilot):
        await sees(pilot, "read-only", "● serving", "not run by ds4ctl", "0 of 0")
        with log.open("ab") as file:
            file.write(whole[cut:])
        before.update(files_under(tmp_path))
        await sees(pilot, "○ stopped", f" of {totals['requests']} ", f" {totals['evictions']} ")

    drive(Dashboard(Session(StandaloneFeed.checked(directory, log))), scenario)
    assert files_under(tmp_path) == before
    assert not Home.find().state.exists()


def test_a_log_has_the_findings_of_report_and_its_requests_have_causes(tmp_path):
    log = tmp_path / "server.log"
    log.write_bytes(capture_log("original-pr159"))
    report = ds4ctl_json("report", log)
    assert "early-eviction" in [finding["id"] for finding in report["findings"]]

    async def scenario(pilot):
        session = pilot.app.session
        await eventually(
            pilot,
            lambda: session.status and to_builtins(session.status.totals) == report["totals"],
            "the whole log",
        )
        assert json.loads(json.dumps(to_builtins(session.status.findings))) == report["findings"]
        await sees(pilot, "Needs attention", report["findings"][0]["summary"][:20])
        await pilot.press("2", "f")
        await sees(pilot, "[Slow]", "▲ early-eviction")

    drive(Dashboard(Session(StandaloneFeed.checked(None, log))), scenario, (120, 40))


def test_a_directory_alone_has_no_totals(tmp_path):
    directory = restore_cache("may-mixed", tmp_path / "kv")
    entries = sum(file["valid"] for file in ds4ctl_json("cache", "ls", "--dir", directory))

    async def scenario(pilot):
        await pilot.press("c")
        await sees(pilot, f"{entries} checkpoints", "○ unknown", "needs --log", "budget is not known")
        directory.rename(tmp_path / "moved")
        await sees(pilot, "Cannot read")
        await eventually(pilot, lambda: "checkpoints" not in screen(pilot.app), "the count to go")

    drive(Dashboard(Session(StandaloneFeed.checked(directory, None))), scenario)


def test_a_log_alone_has_no_cache_size(tmp_path):
    log = tmp_path / "server.log"
    log.write_bytes(capture_log("may-mixed"))
    drive(
        Dashboard(Session(StandaloneFeed.checked(None, log))),
        lambda pilot: sees(pilot, "n/a of", "stopped"),
    )


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--dir", "missing", "No such file"),
        ("--dir", "log.gz", "Not a directory"),
        ("--log", "missing", "No such file"),
        ("--log", "pipe", "not a regular file"),
        ("--log", "log.gz", "ds4ctl report"),
    ],
)
def test_a_bad_path_is_named(tmp_path, flag, name, cause):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"text"))
    errors = ds4ctl("tui", flag, tmp_path / name, expect=2).stderr
    assert name in errors and cause in errors


def test_without_a_terminal_it_says_so():
    assert "needs a terminal" in ds4ctl("tui", expect=2).stderr


@pytest.mark.parametrize(("ending", "code"), variants(("q", 0), ("\x03", 0), (signal.SIGTERM, 143)))
def test_it_hands_the_terminal_back(ending, code):
    with on_terminal("tui") as terminal:
        terminal.shows("disconnected", "ds4ctl init")
        (terminal.type if isinstance(ending, str) else terminal.process.send_signal)(ending)
        assert terminal.exit_code() == code
        assert LEAVE_ALTERNATE_SCREEN in terminal.output


@pytest.mark.soak
@pytest.mark.parametrize(("has_daemon", "hangs_up"), [(False, False), (False, True), (True, False)])
def test_quitting_during_a_build_ends_it_quietly_and_keeps_the_pin(node, has_daemon, hangs_up, monkeypatch):
    for name, value in node.env.items():
        monkeypatch.setenv(name, value)
    node.run(*["up"] if has_daemon else ["pin", node.first_commit])
    before, building = set(node.processes()), node.folder / "building"
    (node.repo / "Makefile").write_text(f"cpu:\n\ttouch {building}\n\tsleep 600\n")
    git(node.repo, "commit", "-am", "Build for ever")
    with on_terminal("tui") as terminal:
        terminal.shows("context" if has_daemon else "disconnected")
        terminal.type("5")
        terminal.shows("current" if has_daemon else "No daemon")
        terminal.type("u")
        terminal.shows("newest upstream commit")
        terminal.type("y")
        until(lambda: terminal.output and building.exists(), "the build")
        if hangs_up:
            terminal.hang_up()
        else:
            terminal.type("q")
        assert terminal.exit_code() == (128 + signal.SIGHUP if hangs_up else 0)
        assert "Traceback" not in terminal.output
    until(lambda: set(node.processes()) <= before, "the build to end")
    assert node.pin == node.first_commit
    assert len(node.json("builds")) == 1
