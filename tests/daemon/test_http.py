import asyncio
from types import SimpleNamespace

import pytest

from ds4ctl.daemon.http import MOST_CLIENTS, serving
from ds4ctl.daemon.http_routes import build_app
from ds4ctl.routing.envelope import LONGEST_ENVELOPE
from tests.support.ports import free_port

HEALTHY = b'{"healthy": true, "state": "serving", "reason": null}\n'


class EchoingScorer:
    async def current(self):
        return self

    async def route(self, envelope):
        return envelope.body.decode(), True


def with_listener(trial, client_seconds=30):
    node = SimpleNamespace(server=SimpleNamespace(state="serving"))
    monitor = SimpleNamespace(health=SimpleNamespace(unhealthy_reason=lambda: None))

    async def run():
        address = ("127.0.0.1", free_port())
        async with serving(build_app(node, monitor, EchoingScorer(), None), address, client_seconds):
            return await trial(address)

    return asyncio.run(run())


async def exchange(address, request):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(request)
    answer = await reader.read()
    writer.close()
    return answer


POST = b"POST /route HTTP/1.1\r\nHost: x\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "ending"),
    [
        (b"GET /health?x=1 HTTP/1.1\r\nHost: x\r\n\r\n", 200, HEALTHY),
        (b"GET /health HTTP/1.0\n\n", 200, HEALTHY),
        (b"HEAD /health HTTP/1.0\r\n\r\n", 200, b"\r\n\r\n"),
        (b"GET /health HTTP/1.0\r\nContent-Length: 1\r\n\r\n", 413, b""),
        (POST + b"Content-Length: 2\r\n\r\nhi", 200, b"hi\n"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n", 200, b"hi\n"),
        (POST + b"Content-Length: 0\r\n\r\n", 503, b"No node can take it\n"),
        (POST + b"Content-Length: %d\r\n\r\n" % (LONGEST_ENVELOPE + 1), 413, b""),
        (POST + b"Content-Length: -1\r\n\r\n", 400, b""),
        (POST + b"Content-Length: 1\r\n\r\n\xff", 500, b""),
        (b"DELETE /health HTTP/1.0\r\n\r\n", 405, b""),
        (b"GET / HTTP/1.0\r\n\r\n", 404, b"/health or /metrics\n"),
        (b"GET /health/ HTTP/1.0\r\n\r\n", 404, b"/health or /metrics\n"),
        (b"\x16\x03\x01\xff\n", 400, b""),
        pytest.param(b"GET /" + b"x" * 20_000, 400, b"", id="endless line"),
        pytest.param(b"GET /health HTTP/1.0\r\n" + b"A: b\r\n" * 3000, 400, b"", id="endless head"),
    ],
)
def test_answers(sent, status, ending):
    answer = with_listener(lambda address: exchange(address, sent))
    assert answer.startswith(b"HTTP/1.1 %d " % status) and answer.endswith(ending)


def test_a_slow_client_is_dropped():
    assert with_listener(lambda address: exchange(address, b"GET /health HTT"), client_seconds=0.1) == b""


def test_idle_clients_make_room():
    async def trial(address):
        idle = [await asyncio.open_connection(*address) for _ in range(MOST_CLIENTS)]
        answer = await exchange(address, b"GET /health HTTP/1.0\r\n\r\n")
        assert answer.endswith(HEALTHY) and await idle[0][0].read() == b""
        for _, writer in idle:
            writer.close()

    with_listener(trial, client_seconds=600)


def test_a_body_that_turns_out_malformed_logs_nothing(caplog):
    sent = b"GET /health HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\nnonsense\r\n"
    assert with_listener(lambda address: exchange(address, sent)).startswith(b"HTTP/1.1 400 ")
    assert not caplog.records
