import asyncio
from types import SimpleNamespace

import pytest

from ds4ctl.config.settings import ProxySettings
from ds4ctl.daemon.listener import MOST_CLIENTS, Listener
from ds4ctl.daemon.supervision.state_machine import State, SupervisorState
from ds4ctl.daemon.tasks import ChangeSignal
from ds4ctl.routing.envelope import LONGEST_ENVELOPE
from tests.support.ports import free_port

HEALTHY = b'{"healthy": true, "state": "serving", "reason": null}\n'


class EchoingScorer:
    async def has_nodes(self):
        return True

    async def route(self, envelope):
        return envelope.body.decode(), True


def with_listener(trial, **allowed):
    address = ("127.0.0.1", free_port())
    config = SimpleNamespace(metrics=SimpleNamespace(listen=address), proxy=ProxySettings(**allowed))

    async def run():
        opened = asyncio.Event()
        node = SimpleNamespace(
            server=SupervisorState(State.SERVING, "", 0), config=config, changes=ChangeSignal()
        )
        node.fault, node.holds, node.hangs = None, {}, SimpleNamespace(is_in_doubt=False)
        node.warn = lambda *_: opened.set()
        serving = asyncio.create_task(Listener(node, None, EchoingScorer(), None).listen_until_changed())
        await opened.wait()
        try:
            return await trial(address)
        finally:
            serving.cancel()

    return asyncio.run(run())


async def exchange(address, request):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(request)
    answer = await reader.read()
    writer.close()
    return answer


POST = b"POST /route HTTP/1.1\r\nHost: localhost\r\n"


@pytest.mark.parametrize(
    ("sent", "status", "ending"),
    [
        (b"GET /health?x=1 HTTP/1.1\r\nHost: localhost\r\n\r\n", 200, HEALTHY),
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


def test_a_slow_client_is_dropped(monkeypatch):
    monkeypatch.setattr("ds4ctl.daemon.listener.CLIENT_SECONDS", 0.1)
    assert with_listener(lambda address: exchange(address, b"GET /health HTT")) == b""


def test_idle_clients_make_room(monkeypatch):
    monkeypatch.setattr("ds4ctl.daemon.listener.CLIENT_SECONDS", 600)

    async def trial(address):
        idle = [await asyncio.open_connection(*address) for _ in range(MOST_CLIENTS)]
        answer = await exchange(address, b"GET /health HTTP/1.0\r\n\r\n")
        assert answer.endswith(HEALTHY) and await idle[0][0].read() == b""
        for _, writer in idle:
            writer.close()

    with_listener(trial)


def test_a_body_that_turns_out_malformed_logs_nothing(caplog):
    sent = b"GET /health HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nnonsense\r\n"
    assert with_listener(lambda address: exchange(address, sent)).startswith(b"HTTP/1.1 400 ")
    assert not caplog.records


@pytest.mark.parametrize("request_line", [b"GET /health", b"GET /metrics", b"POST /route", b"GET /other"])
@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        (b"Host: rebound.example.com", b"proxy.allowed_hosts"),
        (b"Host: localhost\r\nOrigin: https://page.example.com", b"proxy.allowed_origins"),
    ],
)
def test_a_foreign_page_is_refused_on_every_path(request_line, headers, setting):
    sent = request_line + b" HTTP/1.1\r\n" + headers + b"\r\n\r\n"
    answer = with_listener(lambda address: exchange(address, sent))
    assert answer.startswith(b"HTTP/1.1 403 ") and setting in answer


def test_an_allowed_name_and_page_are_answered():
    sent = b"GET /health HTTP/1.1\r\nHost: node.example.com\r\nOrigin: https://page.example.com\r\n\r\n"
    allowed = {"allowed_hosts": ("*.example.com",), "allowed_origins": ("https://page.example.com",)}
    assert with_listener(lambda address: exchange(address, sent), **allowed).endswith(HEALTHY)
