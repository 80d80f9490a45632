import asyncio
import json
import sys

import pytest

from ds4ctl.config.settings import NodeSettings
from ds4ctl.fleet.peers import Peer
from ds4ctl.prompt.matching import Checkpoint
from ds4ctl.prompt.template import Template
from ds4ctl.routing.node_report import NodeReport, awaited_calls, call_digest, encode_report, read_report
from ds4ctl.routing.report_stream import ask, follow

CALLS = "1225 08:46:02 ds4-server: tool calls ctx=0..53:53 n=2 raw_dsml=1 ids=[call_1,call_2] names=[a,b]"
START = "1225 08:46:03 ds4-server: chat ctx=0..90:90 TOOLS prompt start"


def test_a_stream_carries_the_whole_report():
    first = NodeReport(
        listen=("::1", 9), checkpoints=(Checkpoint("ab.kv", 9, 3),), template=Template("tools")
    )
    assert read_report(json.dumps(encode_report(first)).encode()) == first


@pytest.mark.parametrize(
    "line",
    [
        b"Welcome!",
        b"[]",
        b'{"warmth": 1}',
        b'{"warmth": {"open": -1}}',
        b'{"warmth": {"template": 1}}',
        b'{"warmth": {"open": "1"}}',
        b'{"warmth": {"checkpoints": [[1]]}}',
    ],
)
def test_other_lines_are_no_message(line):
    assert read_report(line) is None


def test_a_nodes_words_cannot_drive_the_terminal():
    report = read_report(json.dumps({"warmth": {"unfit": "\x1b]0;" + "x" * 900}}).encode())
    assert report.unfit.isprintable() and len(report.unfit) == 500


def test_calls_are_awaited_until_another_request_takes_the_slot():
    both = (call_digest(b"call_1"), call_digest(b"call_2"))
    assert awaited_calls([START, CALLS], slots=1) == both
    assert awaited_calls([CALLS, START], slots=1) == ()
    assert awaited_calls([CALLS, START], slots=2) == both
    assert awaited_calls([f"the model said: {CALLS}"], slots=1) == ()


def scripted(script):
    return Peer("far", NodeSettings(home="unused", command=(sys.executable, "-uc", script)))


def test_a_failure_is_told_in_the_nodes_words():
    report = asyncio.run(ask(scripted("raise SystemExit('Error: There is no config.\\nRun init.')")))
    assert report.unknown == "unreachable: There is no config."


def test_a_silent_node_goes_stale_and_is_asked_again():
    peer = scripted("""import time; print('Welcome'); print('{"warmth": {"ctx": 7}}'); time.sleep(60)""")

    async def first_three():
        heard = asyncio.Queue()
        following = asyncio.create_task(follow(peer, heard.put_nowait, timeout=0.1))
        reports = [await heard.get() for _ in range(3)]
        following.cancel()
        await asyncio.wait([following])
        return [(report.ctx, report.unknown) for report in reports]

    assert asyncio.run(first_three()) == [(7, None), (7, "unreachable: no word for 0.1 s"), (7, None)]
