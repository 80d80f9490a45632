"""The time that the proxy adds beside HAProxy's, and its memory.

A 400 KB request is timed to the first event of its reply. It goes in turns to a stand-in server directly,
through HAProxy and through the proxy with a key, 1,000 times each. For memory, 100,000 requests follow with
the rewrite on, and every twentieth has 400 KB.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
from targets import load, run_parts

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ds4ctl.proxy.messages import Mode
from ds4ctl.units import MIB
from tests.support.gateway import HAPROXY, NO_HAPROXY, haproxy
from tests.support.ports import free_port
from tests.support.proxy import STREAM_HEAD, Rig, request_bytes

BODY_BYTES, ROUNDS, WARM_UP = 400_000, 1000, 50
MOST_TIMES_HAPROXY, MOST_MEMORY, MOST_GROWTH = 6, 40 * MIB, MIB
KEY = "benchmark"
HAPROXY_CONFIG = """\
defaults
    mode http
    timeout connect 1s
    timeout client 1m
    timeout server 1m
    retries 300
    option abortonclose
    option http-no-delay
listen plain
    bind 127.0.0.1:{port}
    server only 127.0.0.1:{server_port}
"""


def serve(listener):
    """Reads each request whole, and answers with a short stream."""
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as reader:
            length = 0
            while (line := reader.readline().lower()).strip():
                if line.startswith(b"content-length:"):
                    length = int(line.split(b":")[1])
            reader.read(length)
            connection.sendall(STREAM_HEAD + b"data: {}\n\ndata: [DONE]\n\n")


def conversation(size):
    """It ends in a late system message."""
    turn = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "y" * 930}]
    body = {"messages": [*turn * (size // 2000), {"role": "system", "content": "Only make plans."}]}
    return request_bytes(json.dumps(body).encode(), headers=f"x-api-key: {KEY}\r\nConnection: close\r\n")


def seconds_to_first_event(address, request):
    began, reply = time.perf_counter(), b""
    with socket.create_connection(address) as connection:
        connection.sendall(request)
        while b"data:" not in reply:
            piece = connection.recv(4096)
            assert piece, reply
            reply += piece
        took = time.perf_counter() - began
        while connection.recv(4096):
            pass
    return took


def run_daemon(folder, server_port, orders, answers):
    """Starts a proxy, and reads its reports in a process of its own, as the daemon does."""

    async def main():
        rig = Rig(folder)
        rig.server.port = server_port
        try:
            process = await rig.spawn(Mode.FORWARD, key_file=rig.key_file(KEY), **orders)
            answers.send((rig.address, process.pid))
            while not answers.poll():
                rig.messages.clear()
                await asyncio.sleep(0.2)
        finally:
            rig.close()

    asyncio.run(main())


@contextmanager
def proxy(server_port, **orders):
    """Yields its address and its process."""
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        daemon = multiprocessing.Process(target=run_daemon, args=(Path(folder), server_port, orders, theirs))
        daemon.start()
        theirs.close()
        try:
            address, pid = ours.recv()
            yield address, psutil.Process(pid)
        finally:
            ours.send("stop")
            daemon.join()


@contextmanager
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener,))
        process.start()
        try:
            yield listener.getsockname()
        finally:
            process.kill()
            process.join()


def added_time(_options):
    if not HAPROXY:
        sys.exit(NO_HAPROXY)
    with ExitStack() as stack:
        direct, port = stack.enter_context(server()), free_port()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(haproxy(folder, HAPROXY_CONFIG.format(port=port, server_port=direct[1]), port))
        addresses = {
            "direct": direct,
            "haproxy": ("127.0.0.1", port),
            "proxy": stack.enter_context(proxy(direct[1]))[0],
            "rewriting": stack.enter_context(proxy(direct[1], inline_late_system_messages=True))[0],
        }
        request, times = conversation(BODY_BYTES), {name: [] for name in addresses}
        # They take turns, so that a busy moment slows them all alike.
        for _ in range(WARM_UP + ROUNDS):
            for name, address in addresses.items():
                times[name].append(seconds_to_first_event(address, request))
    medians = {name: median(taken[WARM_UP:]) * 1000 for name, taken in times.items()}
    ours, theirs, rewriting = (
        medians[name] - medians["direct"] for name in ("proxy", "haproxy", "rewriting")
    )
    yield (
        f"the proxy adds at most {MOST_TIMES_HAPROXY} times HAProxy's time to a 400 KB request",
        f"{ours:.2f} ms against {theirs:.2f} ms, {ours / theirs:.1f} times; "
        f"direct takes {medians['direct']:.2f} ms; {load()}",
        ours <= MOST_TIMES_HAPROXY * theirs,
    )
    yield "with inline_late_system_messages it adds", f"{rewriting:.2f} ms, {rewriting / theirs:.1f} times"


def memory(options):
    with server() as direct, proxy(direct[1], inline_late_system_messages=True) as (address, process):
        small, large, readings = conversation(2000), conversation(BODY_BYTES), []
        for number in range(1, options.requests + 1):
            seconds_to_first_event(address, small if number % 20 else large)
            if number % (options.requests // 100) == 0:
                readings.append(process.memory_info().rss)
    early, late = median(readings[5:15]), median(readings[-10:])
    yield (
        f"the proxy takes at most {MOST_MEMORY // MIB} MiB",
        f"{max(readings) / MIB:.1f} MiB",
        max(readings) <= MOST_MEMORY,
    )
    yield (
        f"its memory is flat over {options.requests:,} requests",
        f"{early / MIB:.1f} MiB after a tenth of them, {late / MIB:.1f} MiB at the end",
        late - early <= MOST_GROWTH,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=100_000, help="for the memory part; at least 100")
    run_parts(__doc__, [added_time, memory], parser)
