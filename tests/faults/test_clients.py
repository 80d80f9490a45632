"""Clients of the control socket and the HTTP listener that do not play along."""

import json
import socket
from contextlib import ExitStack, suppress
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from ds4ctl.control import client
from ds4ctl.control.messages import Watch
from ds4ctl.daemon.control_server import LONGEST_REQUEST, MOST_SILENT_CLIENTS
from ds4ctl.daemon.listener import MOST_CLIENTS
from ds4ctl.units import MIB
from tests.support.listeners import control_socket, exchange
from tests.support.ports import free_port
from tests.support.waiting import until


@pytest.mark.soak
def test_a_client_that_stops_reading_holds_up_nobody(node, drill):
    old = drill.up()
    with client.connect(node.home, Watch()) as watcher:

        def waiting():
            with suppress(BlockingIOError):
                return len(watcher.recv(4 * MIB, socket.MSG_PEEK))

        watcher.setblocking(False)
        # Until the socket is full, and takes no more.
        held = []
        while len(held) < 10 or held[-10] != held[-1]:
            drill.ask()
            node.status()
            held.append(waiting())
        node.kill(old)
        node.until_state("serving", other_than=old)
        drill.check(node.status()["warnings"], None)
        node.call("down")
        until(lambda: not node.processes(), "the daemon to end beside its stuck client")


def test_clients_that_send_too_much_or_nothing(node, drill):
    port = free_port()
    node.set("metrics.listen", f"127.0.0.1:{port}")
    pid = drill.up()
    daemon = psutil.Process(node.call("ping"))
    descriptors, memory = daemon.num_fds(), daemon.memory_info().rss
    with ExitStack() as idle:
        for _ in range(2 * MOST_SILENT_CLIENTS):
            idle.enter_context(control_socket(node.home))
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
            node.call("ping")
        assert daemon.num_fds() - descriptors < MOST_SILENT_CLIENTS + MOST_CLIENTS + 10
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health") as health:
            assert health.status == 200
    endless = b"x" * (64 * MIB)
    exchange(socket.create_connection(("127.0.0.1", port)), endless)
    reply = json.loads(exchange(control_socket(node.home), endless))
    assert daemon.memory_info().rss - memory < 25 * MIB
    drill.check(reply["error"]["message"], f"at most {LONGEST_REQUEST} bytes", pid)
