import asyncio
import json
import os
import signal
import time

import pytest

from ds4ctl.daemon.monitoring.alerts import AlertSender
from ds4ctl.daemon.tasks import TaskKeeper
from ds4ctl.daemon.timings import Timings
from tests.support.node import is_alive
from tests.support.waiting import until

APPEND = ["sh", "-c", "cat >> alerts"]


def new_sender(command, folder, **limits):
    return AlertSender(lambda: command, folder, TaskKeeper(print, Timings()), **limits)


def received(folder):
    path = folder / "alerts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


def test_the_message_arrives_as_data(tmp_path):
    message = '$(touch hit) "quoted" é\nsecond line'

    async def trial():
        new_sender(APPEND, tmp_path).send("crash", message)
        return await eventually(lambda: received(tmp_path))

    (alert,) = asyncio.run(trial())
    assert set(alert) == {"time", "host", "alert", "message", "count"}
    assert (alert["alert"], alert["message"], alert["count"]) == ("crash", message, 1)


def test_a_flood_is_merged_and_holds_up_no_other_subject(tmp_path):
    async def trial():
        sender = new_sender(APPEND, tmp_path)
        sender.send("crash", "first")
        await eventually(lambda: received(tmp_path))
        for number in range(1000):
            sender.send("crash", f"again {number}")
            await asyncio.sleep(0)
        sender.send("disk-short", "full")
        await eventually(lambda: len(received(tmp_path)) == 2)
        await sender.close()

    asyncio.run(trial())
    sent = [(alert["message"], alert["count"]) for alert in received(tmp_path)]
    assert sent == [("first", 1), ("full", 1), ("again 999", 1000)]


def test_a_held_alert_goes_out_after_the_quiet_time(tmp_path):
    async def trial():
        sender, began = new_sender(APPEND, tmp_path, quiet=1), time.monotonic()
        for count in (1, 2):
            sender.send("crash", str(count))
            await eventually(lambda count=count: len(received(tmp_path)) == count)
        return time.monotonic() - began

    assert asyncio.run(trial()) >= 1


@pytest.mark.parametrize(
    ("command", "logged"),
    [
        (["./missing"], "No such file or directory: './missing'"),
        (["sh", "-c", "echo no route >&2; exit 7"], "exit code 7: no route"),
        (["sh", "-c", "yes >&2"], "killed after 1 s"),
    ],
)
def test_a_failure_is_logged_and_later_alerts_are_tried(tmp_path, caplog, command, logged):
    async def trial():
        sender = new_sender(command, tmp_path, limit=1)
        sender.send("one", "x")
        sender.send("two", "x")
        await eventually(lambda: caplog.text.count(logged) == 2)

    asyncio.run(trial())


def test_closing_ends_a_hung_command_with_its_children(tmp_path):
    pid = tmp_path / "pid"

    async def trial():
        sender = new_sender(["sh", "-c", "sleep 600 & echo $! > pid; wait"], tmp_path)
        sender.send("crash", "x")
        await eventually(lambda: pid.exists() and pid.read_text())
        await sender.close()

    asyncio.run(trial())
    until(lambda: not is_alive(int(pid.read_text())))


@pytest.mark.slow
def test_the_command_can_be_tried_and_hears_of_a_recovery(node):
    def subjects():
        return [alert["alert"] for alert in received(node.home.config.parent)]

    node.set("alerts.command", ["sh", "-c", "echo broken >&2; exit 3"])
    assert "exit code 3: broken" in node.run("doctor", "--test-alert", expect=1).stderr
    node.set("alerts.command", APPEND)
    node.run("doctor", "--test-alert")
    node.up()
    os.kill(node.call("status")["server"]["pid"], signal.SIGKILL)
    until(lambda: "recovered" in subjects())
    assert subjects()[0] == "test" and subjects().index("recovered") > 1
