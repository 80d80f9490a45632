import json
import os
import random
import re

import pytest

from ds4ctl.errors import BadInput
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.keys import read_key
from ds4ctl.proxy.limits import Limits
from ds4ctl.proxy.messages import Mode
from tests.support.proxy import CHAT, STREAM_HEAD, request_bytes, with_rig


def head_only(length, headers=""):
    return f"POST {CHAT} HTTP/1.1\r\nHost: [::1]\r\n{headers}Content-Length: {length}\r\n\r\n".encode()


@pytest.mark.parametrize(
    "saved",
    [b"s3cret", b"s3cret\n", b" s3cret \r\n\r\n", b"\xef\xbb\xbfs3cret\n", "s3cret\r\n".encode("utf-16")],
)
def test_a_key_file_is_read_as_people_save_it(tmp_path, saved):
    (tmp_path / "key").write_bytes(saved)
    assert read_key(tmp_path / "key") == "s3cret"


@pytest.mark.parametrize(
    ("saved", "cause"),
    [(b"\n", "empty"), (b"s3cret\ntwo\n", "one word"), (b"s3cret\xe9", "ASCII"), (b"s3cret" * 700, "4 KiB")],
)
def test_an_unusable_key_file_is_explained_and_not_quoted(tmp_path, saved, cause):
    (tmp_path / "key").write_bytes(saved)
    with pytest.raises(BadInput, match=cause) as refusal:
        read_key(tmp_path / "key")
    assert "s3cret" not in str(refusal.value)


def test_a_key_file_that_is_no_file_is_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (tmp_path / "fifo", tmp_path / "missing", tmp_path):
        with pytest.raises(BadInput, match="key file"):
            read_key(path)


@with_rig
async def test_either_header_may_carry_the_key_and_the_server_sees_neither(rig):
    await rig.start(key_file=rig.key_file("s3cret"))
    for headers in (
        "Authorization: Bearer s3cret\r\n",
        "authorization: bearer  s3cret\r\n",
        "Authorization: Bearer placeholder\r\nX-Api-Key: s3cret\r\n",
    ):
        assert await rig.ask(b"in", headers=headers) == (200, b"in")
    assert not any(b"s3cret" in request.head for request in rig.server.requests)


@with_rig
async def test_without_the_key_nothing_is_read_held_or_woken(rig):
    await rig.start(Mode.SLEEPING, key_file=rig.key_file("s3cret"), model_list=b"{}")
    for headers in ("", "x-api-key: s3cre\r\n", "x-api-key:\r\n", "Authorization: Basic s3cret\r\n"):
        client = await rig.send_raw(head_only(1000, f"Expect: 100-continue\r\n{headers}"))
        status, message = await client.error()
        assert (status, "s3cre" in message) == (401, False)
    # A client that sends all its body before it reads must still get the refusal.
    status, body = await rig.ask(b"x" * 8_000_000, "/v1/messages")
    assert (status, json.loads(body)["error"]["type"]) == (401, "authentication_error")
    assert (await rig.get("/v1/models"))[0] == 401
    assert (await rig.record()).error is ErrorKind.BAD_KEY
    report = await rig.order(Mode.SLEEPING)
    assert (report.last_use, report.pending) == (None, ())


@with_rig
async def test_headers_and_bodies_are_taken_up_to_their_limits(rig):
    await rig.start(limits=Limits(head_bytes=200, body_bytes=100))
    padding = 200 - len(head_only(100, "X: \r\n"))
    for extra, status in ((0, 200), (1, 431)):
        client = await rig.send_raw(head_only(100, f"X: {'x' * (padding + extra)}\r\n") + b"b" * 100)
        assert (await client.reply())[0] == status
    assert (await (await rig.send_raw(head_only(101))).reply())[0] == 413
    chunked = f"POST {CHAT} HTTP/1.1\r\nHost: [::1]\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n{'b' * 101}"
    assert (await (await rig.send_raw(chunked.encode())).reply())[0] == 413
    assert len(rig.server.requests) == 1


@pytest.mark.parametrize("limits", [Limits(requests=2), Limits(kept_bytes=250)])
@with_rig
async def test_past_what_can_be_held_a_request_is_refused_until_there_is_room(rig, limits):
    await rig.start(Mode.HOLD, limits)
    clients = [await rig.send(b"b" * 100), await rig.send(b"b" * 100)]
    await rig.until_counts(held=2)
    assert (await (await rig.send_raw(head_only(100))).reply())[0] == 503
    assert (await rig.record()).error is ErrorKind.OVERLOADED
    clients[0].close()
    await rig.until_counts(held=1)
    await rig.order(Mode.FORWARD)
    assert (await clients[1].reply())[0] == 200
    for _ in range(3):
        assert (await rig.ask(b"b" * 250))[0] == 200


@pytest.mark.parametrize("sent", [b"", b"POST /v1/mess", head_only(10) + b"half"])
@with_rig
async def test_a_client_that_falls_silent_is_told_so(rig, sent):
    await rig.start(limits=Limits(head_seconds=0.05, silent_seconds=0.05))
    assert (await (await rig.send_raw(sent)).reply())[0] == 408
    assert rig.server.requests == []


@with_rig
async def test_silent_clients_make_room_for_others_and_never_push_out_a_held_request(rig):
    await rig.start(Mode.HOLD, Limits(arriving=3))
    held = await rig.send(b"held")
    await rig.until_counts(held=1)
    silent = [await rig.send_raw(b"") for _ in range(10)]
    assert await silent[0].rest() == b""
    await rig.order(Mode.FORWARD)
    assert [await held.reply(), await rig.ask(b"new")] == [(200, b"held"), (200, b"new")]


@pytest.mark.slow
@with_rig
async def test_a_client_that_stops_reading_is_dropped_so_that_the_server_can_drain(rig):
    await rig.start(limits=Limits(silent_seconds=0.5))
    rig.server.is_scripted = True
    await rig.send()
    (await rig.server.request(0)).send(STREAM_HEAD + b"data: %s\n\n" % (b"x" * 4000) * 10_000)
    assert (await rig.record()).error is ErrorKind.CLIENT_STALLED
    await rig.until_counts(open=0)


@with_rig
async def test_a_damaged_request_gets_a_status_or_a_close_and_harms_no_other(rig, capfd):
    await rig.start()
    chance, whole = random.Random(0), request_bytes(b"0123456789", headers="Transfer-Encoding: chunked\r\n")
    for sent in (b"\x16\x03\x01\x02\x00", head_only("9" * 5000), head_only(-1), b"GET /\r\n\r\n"):
        assert (await (await rig.send_raw(sent)).reply())[0] == 400
    for number in range(200):
        damaged = bytearray(whole if number % 2 else request_bytes())
        for _ in range(chance.randrange(1, 4)):
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        client = await rig.send_raw(bytes(damaged))
        client.writer.write_eof()
        assert (await client.rest())[:9] in (b"", b"HTTP/1.1 ")
        client.close()
    assert await rig.ask(b"fine") == (200, b"fine")
    assert capfd.readouterr().err == ""


@with_rig
async def test_a_key_applies_as_soon_as_the_config_names_it_with_no_daemon(rig):
    config = rig.folder / "config.toml"
    await rig.start(config_file=str(config))
    rig.link.close()

    async def status_with(key):
        return (await rig.ask(headers=f"x-api-key: {key}\r\n"))[0]

    assert await status_with("any") == 200
    config.write_text('[server\n[proxy]\napi_key_file = "key"\n')
    assert await status_with("any") == 503
    rig.key_file("old")
    assert [await status_with("any"), await status_with("old")] == [401, 200]
    rig.key_file("new")
    assert [await status_with("old"), await status_with("new")] == [401, 200]
    for gone in (rig.folder / "key", config):
        gone.unlink()
        assert [await status_with("any"), await status_with("new")] == [401, 200]


@with_rig
async def test_a_foreign_page_or_name_wakes_nothing(rig):
    await rig.start(Mode.SLEEPING)
    rebound = await rig.send_raw(request_bytes().replace(b"[::1]", b"page.example"))
    foreign = await rig.send(headers="Origin: https://page.example\r\n")
    for client, setting in ((rebound, "proxy.allowed_hosts"), (foreign, "proxy.allowed_origins")):
        status, message = await client.error()
        assert status == 403 and setting in message
    assert (await rig.order(Mode.SLEEPING)).last_use is None


@with_rig
async def test_only_an_allowed_page_gets_its_preflight_answered_and_may_read_replies(rig):
    await rig.start(key_file=rig.key_file("s3cret"), allowed_origins=("https://ours.example",))
    for page, is_allowed in (("https://ours.example", True), ("https://other.example", False)):
        asks = f"Origin: {page}\r\nAccess-Control-Request-Headers: authorization\r\n"
        preflight = await (await rig.send(method="OPTIONS", headers=asks)).rest()
        headers = f"Origin: {page}\r\nx-api-key: s3cret\r\n"
        reply = await (await rig.send(path="/v1/models", method="GET", headers=headers)).rest()
        assert preflight.startswith(b"HTTP/1.1 204" if is_allowed else b"HTTP/1.1 403")
        assert (b"Allow-Headers: authorization" in preflight) == is_allowed
        origins = re.findall(rb"Allow-Origin: (\S+)", preflight + reply)
        assert origins == [page.encode()] * 2 * is_allowed


@with_rig
async def test_a_flood_of_refusals_leaves_one_entry_and_every_served_request_its_own(rig):
    await rig.start(key_file=rig.key_file("s3cret"))
    for key in ("wrong", "wrong", "s3cret", "wrong", "s3cret"):
        await rig.ask(headers=f"x-api-key: {key}\r\n")
    await rig.record(2)
    assert [entry.status for entry in rig.records] == [401, 200, 200]


@with_rig
async def test_a_request_that_waits_while_a_key_is_set_is_not_served(rig):
    await rig.start(Mode.HOLD)
    client = await rig.send()
    await rig.until_counts(held=1)
    await rig.order(Mode.FORWARD, key_file=rig.key_file("s3cret"))
    assert ((await client.reply())[0], rig.server.requests) == (401, [])
