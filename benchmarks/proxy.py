"""The time that the proxy adds beside HAProxy's, and its memory.

A 400 KB request is timed to the first event of its reply. It goes in turns to a stand-in server directly,
through HAProxy and through the proxy with a key and default settings, 1,000 times each. So do four requests
of coding agents that the proxy has to read first. Each of those has a new last message, and one is new from
its first message on. For memory, 100,000 requests follow with late system messages, every twentieth of
400 KB, and then more reasoning and more messages than the proxy remembers.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from targets import load, report, run_parts

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ds4ctl.proxy.history import MOST_HISTORIES
from ds4ctl.proxy.messages import Mode
from ds4ctl.proxy.reasoning import MOST_BYTES
from ds4ctl.units import MIB
from tests.support.gateway import HAPROXY, NO_HAPROXY, haproxy
from tests.support.ports import free_port
from tests.support.proxy import STREAM_HEAD, Rig, request_bytes

BODY_BYTES, ROUNDS, WARM_UP = 400_000, 1000, 50
MOST_TIMES_HAPROXY, MOST_MEMORY, MOST_GROWTH = 6, 40 * MIB, MIB
MOST_REWRITE_MS, MOST_HELD_UP_MS = 5, 250
KEY = "benchmark"
CODE = '    if name == "caf\u00e9":\n        return {"size": size, "items": [1, 2]}\n'
THOUGHT = "The test fails, so I read the file first. " * 20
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
    """Reads each request whole, and answers with a short stream. With tools, that reasons and calls one."""
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile("rb") as reader:
            length = 0
            while (line := reader.readline().lower()).strip():
                if line.startswith(b"content-length:"):
                    length = int(line.split(b":")[1])
            body, event = reader.read(length), {}
            if body.startswith(b'{"tools"'):
                event = {"choices": [{"delta": reply(THOUGHT)}]}
            connection.sendall(STREAM_HEAD + b"data: %s\n\ndata: [DONE]\n\n" % json.dumps(event).encode())


def request_of(body, client="script/1"):
    headers = f"x-api-key: {KEY}\r\nUser-Agent: {client}\r\nConnection: close\r\n"
    return request_bytes(json.dumps(body, ensure_ascii=False).encode(), headers=headers)


def conversation(size, client="script/1"):
    """It ends in a late system message."""
    turn = [{"role": "user", "content": "x" * 1000}, {"role": "assistant", "content": "y" * 930}]
    notice = {"role": "system", "content": "Only make plans."}
    return request_of({"messages": [*turn * (size // 2000), notice]}, client)


def reply(thought):
    call = {"id": "call", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    return {
        "role": "assistant",
        "content": "I will look.",
        "reasoning_content": thought,
        "tool_calls": [call],
    }


def agent_requests(client, thought="", task="Mend the test.", notices=()):
    """Each turn of a tool loop, until its request has 400 KB. `thought` is what the agent sends back."""
    messages, request = [{"role": "user", "content": task}], b""
    while len(request) < BODY_BYTES:
        body = {"tools": [{"name": "read"}], "messages": [*messages, *notices]}
        yield (request := request_of(body, client))
        messages += [reply(thought), {"role": "tool", "tool_call_id": "call", "content": CODE * 45}]


def with_new_end(request, number):
    return (b"%04d" % number).join(request.rsplit(b"size", 1))


def with_new_start(request, number):
    return request.replace(b"Mend", b"%04d" % number, 1)


def played(address, requests):
    """The last of the requests, once all have been sent."""
    for request in requests:
        seconds_to_first_event(address, request)
    return request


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
        ours = stack.enter_context(proxy(direct[1]))[0]
        agents = stack.enter_context(proxy(direct[1]))[0]
        plain, notice = conversation(BODY_BYTES), {"role": "system", "content": "Only make plans."}
        late = played(direct, agent_requests("codex/1", THOUGHT, notices=[notice]))
        # It gets no reasoning. The end of such a reply waits for the digest, which a real prefill hides.
        unseen = late.replace(b'{"tools"', b'{"other"', 1)
        drops = played(agents, agent_requests("drops/1"))
        keeps = played(agents, agent_requests("keeps/1", THOUGHT))
        read_first = {
            "inlining a late message": (agents, partial(with_new_end, late)),
            "restoring the reasoning of every turn": (agents, partial(with_new_end, drops)),
            "finding that no reasoning is missing": (agents, partial(with_new_end, keeps)),
        }
        plain_ways = {"direct": direct, "haproxy": ("127.0.0.1", port), "proxy": ours}
        ways = {name: (address, lambda _: plain) for name, address in plain_ways.items()} | read_first
        ways["unseen"] = ours, partial(with_new_start, unseen)
        times = {name: [] for name in ways}
        # They take turns, so that a busy moment slows them all alike.
        for number in range(WARM_UP + ROUNDS):
            for name, (address, make_request) in ways.items():
                times[name].append(seconds_to_first_event(address, make_request(number)))
            # This reply waits until the last request has been digested, so that work slows no other.
            seconds_to_first_event(ours, next(agent_requests("waits/1")))
    medians = {name: median(taken[WARM_UP:]) * 1000 for name, taken in times.items()}
    added = {name: taken - medians["direct"] for name, taken in medians.items()}
    ours, theirs = added["proxy"], added["haproxy"]
    yield (
        f"the proxy adds at most {MOST_TIMES_HAPROXY} times HAProxy's time to a 400 KB request",
        f"{ours:.2f} ms against {theirs:.2f} ms, {ours / theirs:.1f} times; "
        f"direct takes {medians['direct']:.2f} ms; {load()}",
        ours <= MOST_TIMES_HAPROXY * theirs,
    )
    report("inlining in a conversation never seen adds", f"{added['unseen'] - ours:.2f} ms to that")
    for name in read_first:
        more = added[name] - ours
        yield (
            f"{name} adds at most {MOST_REWRITE_MS} ms to that",
            f"{more:.2f} ms, so {added[name]:.2f} ms in all",
            more <= MOST_REWRITE_MS,
        )


def huge_body(_options):
    """Another client asks for the list of models all the while, since a completion would wait its turn."""
    turn = [{"role": "user", "content": "x" * 112}, {"role": "assistant", "content": "y" * 112}]
    notice = {"role": "system", "content": "Only make plans."}
    long_turn = [{**message, "content": CODE * 10} for message in turn]
    bodies = {"270,000 messages": turn * 135_000, "48,000 messages": long_turn * 24_000}
    small = request_bytes(path="/v1/models", method="GET", headers=f"x-api-key: {KEY}\r\n")
    with server() as direct, proxy(direct[1]) as (address, _), ProcessPoolExecutor(1) as pool:
        for name, messages in bodies.items():
            huge = request_of({"messages": [*messages, notice]}, "codex/1")
            sending, waits = pool.submit(seconds_to_first_event, address, huge), []
            while not sending.done():
                waits.append(seconds_to_first_event(address, small) * 1000)
                time.sleep(0.005)
            yield (
                f"{len(huge) / MIB:.0f} MiB in {name} hold up no other client for {MOST_HELD_UP_MS} ms",
                f"{max(waits):.0f} ms at most, median {median(waits):.1f} ms; "
                f"the body itself took {sending.result():.1f} s",
                max(waits) <= MOST_HELD_UP_MS,
            )


def memory(options):
    with server() as direct, proxy(direct[1], inline_late_system_messages=True) as (address, process):
        small, large, readings = conversation(2000), conversation(BODY_BYTES), []
        for number in range(1, options.requests + 1):
            seconds_to_first_event(address, small if number % 20 else large)
            if number % (options.requests // 100) == 0:
                readings.append(process.memory_info().rss)
        for number in range(MOST_BYTES // len(THOUGHT)):
            seconds_to_first_event(address, next(agent_requests("drops/1", task=f"Task {number}")))
        turn = played(address, agent_requests("drops/1"))
        for number in range(MOST_HISTORIES):
            seconds_to_first_event(address, with_new_start(turn, number))
        full = process.memory_info().rss
    early, late = median(readings[5:15]), median(readings[-10:])
    yield (
        f"the proxy takes at most {MOST_MEMORY // MIB} MiB",
        f"{max(readings) / MIB:.1f} MiB, and {full / MIB:.1f} MiB with all that it remembers",
        max(*readings, full) <= MOST_MEMORY,
    )
    yield (
        f"its memory is flat over {options.requests:,} requests",
        f"{early / MIB:.1f} MiB after a tenth of them, {late / MIB:.1f} MiB at the end",
        late - early <= MOST_GROWTH,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=100_000, help="for the memory part; at least 100")
    run_parts(__doc__, [added_time, huge_body, memory], parser)
