import json
import random

import pytest

from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.messages import Cancel, Mode
from tests.support.proxy import CHAT, STREAM_HEAD, plain_reply, request_bytes, with_rig


@pytest.mark.parametrize(
    ("path", "size"), [(CHAT, 0), ("/v1/messages?beta=true", 400_000), ("/a/route/of/a/fork", 5_000_000)]
)
@with_rig
async def test_bodies_and_replies_pass_byte_for_byte(rig, path, size):
    await rig.start()
    body = random.Random(size).randbytes(size)
    client = await rig.send(body, path, headers="X-Session-ID: 7\r\nConnection: keep-alive\r\n")
    assert await client.rest() == plain_reply(body)
    head = f"POST {path} HTTP/1.1\r\nHost: [::1]\r\nX-Session-ID: 7\r\nContent-Length: {size}\r\n"
    assert rig.server.requests[0].head == f"{head}Connection: close\r\n\r\n".encode()


@with_rig
async def test_each_event_of_a_stream_arrives_before_the_next_is_made(rig):
    await rig.start()
    rig.server.is_scripted = True
    client = await rig.send(headers="User-Agent: claude-cli/2.1.358 (external, cli)\r\n")
    asked = await rig.server.request(0)
    for piece, passed_on in [
        (STREAM_HEAD + b"data: \xe2", STREAM_HEAD),
        (b"\x82\xac\n\ndata: [DO", "data: €\n\n".encode()),
        (b"NE]\n\n", b"data: [DONE]\n\n"),
    ]:
        asked.send(piece)
        assert await client.reader.readexactly(len(passed_on)) == passed_on
    # Clients hang up on the last event, without waiting for the server to close.
    client.close()
    record = await rig.record()
    assert (record.client, record.status, record.error) == ("claude-cli/2.1.358", 200, None)


@with_rig
async def test_keep_alive_comments_are_passed_on_and_count_as_progress(rig):
    await rig.start()
    rig.server.is_scripted = True
    client, last_bytes = await rig.send(), []
    asked = await rig.server.request(0)
    for piece in (STREAM_HEAD + b": prefill\n\n", b": prefill\n\n", b"data: {}\n\n"):
        asked.send(piece)
        assert await client.reader.readexactly(len(piece)) == piece
        last_bytes.append((await rig.order(Mode.FORWARD)).last_byte)
    assert last_bytes[0] < last_bytes[1] < last_bytes[2]


@with_rig
@pytest.mark.parametrize(
    ("status", "wanted"), [(404, (200, b'{"status":"serving"}\n')), (503, (503, b"own"))]
)
async def test_a_health_check_passes_on_a_server_without_that_route(rig, status, wanted):
    await rig.start()
    rig.server.is_scripted = True
    for number, (path, reply) in enumerate([("/health", wanted), ("/other", (status, b"own"))]):
        client = await rig.send(path=path, method="GET")
        (await rig.server.request(number)).send(plain_reply(b"own", status))
        assert await client.reply() == reply


@with_rig
async def test_a_chunked_body_reaches_the_server_with_its_length(rig):
    await rig.start()
    head = (
        f"POST {CHAT} HTTP/1.1\r\nHost: [::1]\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    )
    client = await rig.send_raw(head.encode())
    assert await client.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.send(b"3\r\none\r\n4\r\n two\r\n0\r\n\r\n")
    assert await client.reply() == (200, b"one two")
    assert b"chunked" not in rig.server.requests[0].head
    assert b"Expect" not in rig.server.requests[0].head


@with_rig
async def test_a_connection_carries_one_request_even_if_the_server_keeps_its_own_open(rig):
    await rig.start()
    rig.server.is_scripted = True
    client = await rig.send_raw(
        b"POST /v1/completions HTTP/1.0\r\nContent-Length: 1\r\n\r\n1" + request_bytes()
    )
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n"
    (await rig.server.request(0)).send(reply)
    assert await client.reply() == (200, b"ok")
    assert rig.server.bodies == [b"1"]


@pytest.mark.parametrize("sent", [b"", STREAM_HEAD])
@with_rig
async def test_a_client_that_leaves_resets_the_connection_to_the_server(rig, sent):
    await rig.start()
    rig.server.is_scripted = True
    client = await rig.send()
    asked = await rig.server.request(0)
    asked.send(sent)
    await client.reader.readexactly(len(sent))
    client.close()
    with pytest.raises(ConnectionResetError):
        await asked.reader.read()
    assert (await rig.record()).error is ErrorKind.CLIENT_LEFT


@with_rig
async def test_a_request_is_sent_once_more_and_keeps_its_place(rig):
    await rig.start()
    rig.server.is_scripted = True
    first = await rig.send(b"first")
    asked = await rig.server.request(0)
    rig.server.stop()
    second = await rig.send(b"second")
    await rig.until_counts(open=2)
    asked.close()
    await rig.until_counts(held=2)
    rig.server.is_scripted = False
    await rig.server.start()
    assert [await first.reply(), await second.reply()] == [(200, b"first"), (200, b"second")]
    assert rig.server.bodies == [b"first", b"first", b"second"]
    assert len((await rig.record()).sent) == 2


@pytest.mark.parametrize("slots", [1, 4])
@with_rig
async def test_a_request_that_kills_the_server_twice_costs_nobody_else_a_turn(rig, slots):
    await rig.start(Mode.HOLD, slots=slots)
    rig.server.is_scripted = True
    clients = []
    for body in (b"fatal", b"1", b"2"):
        clients.append(await rig.send(body))
        await rig.until_counts(held=len(clients))
    await rig.order(Mode.FORWARD)
    together = min(slots, 3)
    await rig.server.request(together - 1)
    for asked in rig.server.requests:
        asked.close()
    again = await rig.server.request(together)
    rig.server.is_scripted = False
    again.close()
    refusal = await clients[0].rest()
    assert refusal.startswith(b"HTTP/1.1 502") and b"x-should-retry: false" in refusal
    assert b"died twice" in refusal and b"ds4ctl doctor" in refusal
    assert [await client.reply() for client in clients[1:]] == [(200, b"1"), (200, b"2")]
    assert rig.server.bodies[together:] == [b"fatal", b"1", b"2"]


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        (b"H", STREAM_HEAD),
        (plain_reply(b"{}")[:-1], STREAM_HEAD),
        (STREAM_HEAD + b": prefill\n\ndata: {", STREAM_HEAD + b": prefill\n\n"),
    ],
)
@with_rig
async def test_until_the_first_event_a_death_is_not_seen_by_the_client(rig, sent, seen):
    await rig.start()
    rig.server.is_scripted = True
    client, events = await rig.send(b"turn"), b"data: {}\n\ndata: [DONE]\n\n"
    for number, reply in enumerate((sent, STREAM_HEAD + events)):
        (asked := await rig.server.request(number)).send(reply)
        asked.close()
    assert await client.rest() == seen + events
    assert (rig.server.bodies, (await rig.record()).error) == ([b"turn", b"turn"], None)


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
@with_rig
async def test_a_stream_that_breaks_after_its_first_event_ends_with_an_error_event(rig, path):
    await rig.start()
    rig.server.is_scripted = True
    client = await rig.send(path=path)
    (asked := await rig.server.request(0)).send(STREAM_HEAD + b'data: {}\n\ndata: {"half')
    asked.close()
    whole, error, after = (await client.reply())[1].split(b"\n\n")
    document = json.loads(error.removeprefix(b"event: error\ndata: "))
    assert (whole, after) == (b"data: {}", b"") and "before the end" in document["error"]["message"]
    assert document.get("type") == (None if path == CHAT else "error")
    assert ((await rig.record()).error, len(rig.server.requests)) == (ErrorKind.SERVER_DIED, 1)


@with_rig
async def test_a_cancelled_request_gets_an_error_and_the_next_one_runs(rig):
    await rig.start()
    rig.server.is_scripted = True
    clients = []
    for name in ("runs", "waits", "next"):
        clients.append(await rig.send(name.encode(), headers=f"User-Agent: {name}/1\r\n"))
        await rig.until_counts(open=len(clients))
    (await rig.server.request(0)).send(STREAM_HEAD)
    await clients[0].reader.readexactly(len(STREAM_HEAD))
    runs, waits, _ = rig.report.pending
    assert [request.is_sent for request in rig.report.pending] == [True, False, False]
    rig.server.is_scripted = False
    rig.link.send(Cancel(waits.request_id))
    status, message = await clients[1].error()
    assert status == 400 and "ds4ctl cancel" in message
    rig.link.send(Cancel(runs.request_id))
    assert (await clients[0].rest()).startswith(b"event: error\n")
    assert await clients[2].reply() == (200, b"next")
    last = await rig.record(2)
    assert [entry.error for entry in rig.records] == [ErrorKind.CANCELLED, ErrorKind.CANCELLED, None]
    assert (last.behind, rig.server.bodies) == (("runs/1",), [b"runs", b"next"])


@pytest.mark.parametrize(
    ("details", "expected"),
    [
        ({"n_prompt_tokens": 5000, "n_ctx": 4096}, (400, ErrorKind.CONTEXT_FULL, 5000, 4096)),
        ({}, (400, ErrorKind.REJECTED, None, None)),
    ],
)
@with_rig
async def test_errors_that_the_server_never_logs_are_recorded_without_their_text(rig, details, expected):
    await rig.start()
    rig.server.is_scripted = True
    client, error = await rig.send(b"secret"), {"error": {"message": "secret", **details}}
    (await rig.server.request(0)).send(reply := plain_reply(json.dumps(error).encode(), 400))
    assert await client.rest() == reply
    record = await rig.record()
    assert (record.status, record.error, record.prompt_tokens, record.context_tokens) == expected
    assert "secret" not in repr(rig.messages) + (rig.folder / "journal").read_text()


@with_rig
async def test_a_full_context_is_refused_in_words_that_make_claude_code_compact(rig):
    await rig.start()
    rig.server.is_scripted = True
    client, error = await rig.send(path="/v1/messages"), {"message": "Own.", "n_prompt_tokens": 5, "n_ctx": 4}
    (await rig.server.request(0)).send(plain_reply(json.dumps({"error": error}).encode(), 400))
    known = "prompt is too long: 5 tokens > 4 maximum (capability_rejected: prompt_too_long). Own."
    assert await client.error() == (400, known)
