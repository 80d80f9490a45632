"""Mutated requests to a running daemon get an answer or a closed connection, and disturb nothing."""

import json
import random
import re
import socket

import psutil
import pytest

from ds4ctl.units import MIB
from tests.support.listeners import control_socket, exchange
from tests.support.mutation import mutate
from tests.support.ports import free_port
from tests.support.soak import SEED, times

# None of these changes anything, so whatever changes is a fault.
OPERATIONS = [
    {"operation": "ping"},
    {"operation": "status"},
    {"operation": "cache", "by_worth": True},
    {"operation": "delete", "directory": "elsewhere", "reasons": {"a.kv": "operator"}},
]
REQUESTS = [
    b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"HEAD /metrics?a=1 HTTP/1.0\r\nAccept: */*\r\n\r\n",
    b"POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}",
    b"GET /health HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
]


@pytest.mark.timeout(3600)
def test_the_control_socket_and_the_http_listener(node):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    pid, daemon = node.up()["pid"], psutil.Process(node.call("ping"))
    memory, lines = daemon.memory_info().rss, [json.dumps(operation).encode() for operation in OPERATIONS]
    statuses = set()
    for number in range(times(150, 2000)):
        chance = random.Random(f"{SEED}/{number}")
        line = mutate(chance, lines) + b"\n"
        if reply := exchange(control_socket(node.home), line):
            answer = json.loads(reply.splitlines()[-1])
            assert "result" in answer or "The daemon failed" not in answer["error"]["message"], line
        request = mutate(chance, REQUESTS)
        if reply := exchange(socket.create_connection(("127.0.0.1", port)), request, hang_up=True):
            status = re.match(rb"HTTP/1.1 ([24]\d\d) ", reply)
            assert status, request
            statuses.add(status[1])
    assert {b"200", b"400"} <= statuses
    assert node.server()["pid"] == pid
    assert daemon.memory_info().rss - memory < 25 * MIB
    assert "Traceback" not in node.home.daemon_log.read_text()
