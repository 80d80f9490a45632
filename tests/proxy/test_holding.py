import asyncio
import json
import random
import signal
import sys

import pytest

from ds4ctl.proxy import daemon_watch
from ds4ctl.proxy.journal import ErrorKind
from ds4ctl.proxy.messages import Mode, Report, Retire
from tests.support.proxy import CHAT, MODELS, STREAM_HEAD, plain_reply, until, with_rig


@with_rig
async def test_held_requests_go_in_order_and_one_whose_client_left_never_goes(rig):
    await rig.start(Mode.HOLD)
    bodies, clients = [b"0" * 1_000_000, b"1", b"left", b"3" * 300_000, b"4"], []
    for body in bodies:
        clients.append(await rig.send(body))
        await rig.until_counts(held=len(clients))
    clients.pop(2).close()
    await rig.until_counts(held=4)
    assert rig.server.requests == []
    await rig.order(Mode.FORWARD)
    bodies.remove(b"left")
    assert [await client.reply() for client in clients] == [(200, body) for body in bodies]
    assert rig.server.bodies == bodies
    left, served = await rig.record(0), await rig.record(1)
    assert (left.error, left.status, left.sent) == (ErrorKind.CLIENT_LEFT, None, ())
    assert 0 < served.held_seconds <= served.ended - served.arrived + 0.001


@with_rig
async def test_a_hold_lets_open_replies_finish_and_use_is_counted_from_their_end(rig):
    await rig.start()
    rig.server.is_scripted = True
    client = await rig.send()
    asked = await rig.server.request(0)
    report = await rig.order(Mode.HOLD)
    assert report.open == 1
    await rig.send()
    await rig.until_counts(held=1, open=1)
    before = rig.report.last_use
    asked.send(plain_reply(b"whole"))
    assert await client.reply() == (200, b"whole")
    await rig.until_counts(held=1)
    assert rig.report.last_use > before
    assert len(rig.server.requests) == 1


@pytest.mark.slow
@with_rig
async def test_a_request_at_any_moment_of_a_stop_is_served_and_none_reaches_a_drained_server(rig):
    await rig.start()
    chance, asks = random.Random(1), []

    async def ask(body, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        assert await rig.ask(body) == (200, body)

    for number in range(60):
        asks = [asyncio.create_task(ask(b"%d.%d" % (number, n), chance.randrange(20))) for n in range(3)]
        for _ in range(chance.randrange(30)):
            await asyncio.sleep(0)
        await rig.order(Mode.HOLD)
        await until(lambda: not rig.report.open)
        seen = len(rig.server.requests)
        await rig.order(Mode.SLEEPING)
        await until(lambda asks=asks: rig.report.held == sum(not task.done() for task in asks))
        assert len(rig.server.requests) == seen
        await rig.order(Mode.FORWARD)
        await asyncio.gather(*asks)
    assert len(rig.server.bodies) == len(set(rig.server.bodies)) == 180


@pytest.mark.parametrize("path", [CHAT, "/v1/messages?beta=true", "/v1/responses"])
@with_rig
async def test_a_refusal_has_the_shape_of_its_api_and_reaches_held_requests(rig, path):
    await rig.start(Mode.SLEEPING)
    held = await rig.send(path=path)
    await rig.until_counts(held=1)
    await rig.order(Mode.REFUSE, cause='The "model" no longer fits.', next_step="Free some memory.")
    message = 'ds4ctl: The "model" no longer fits. Free some memory.'
    expected = {"error": {"message": message, "type": "server_error", "param": None, "code": "refused"}}
    if "messages" in path:
        expected = {"type": "error", "error": {"type": "api_error", "message": message}}
    for status, body in (await held.reply(), await rig.ask(path=path)):
        assert (status, json.loads(body)) == (503, expected)
    assert (await rig.get("/v1/models"))[0] == 503


@pytest.mark.parametrize(("mode", "seconds"), [(Mode.HOLD, 0.05), (Mode.FORWARD, 0.05), (Mode.FORWARD, 0)])
@with_rig
async def test_a_wait_that_runs_out_names_the_setting_and_the_cause(rig, mode, seconds):
    await rig.start(hold_seconds=seconds)
    assert (await rig.ask())[0] == 200
    rig.server.stop()
    await rig.order(mode, cause="The server is loading.")
    for client in [await rig.send(), await rig.send()]:
        status, message = await client.error()
        assert status == 503
        assert "proxy.hold_seconds" in message and "is loading" in message and "ds4ctl status" in message
    record = await rig.record(2)
    assert record.error is ErrorKind.WAIT_RAN_OUT
    assert record.held_seconds >= seconds


@with_rig
async def test_a_sleeping_server_keeps_its_models_and_only_a_completion_counts_as_use(rig):
    await rig.start()
    assert await until(lambda: rig.report.model_list) == MODELS
    assert await rig.get("/v1/models") == (200, MODELS)
    rig.server.stop()
    await rig.order(Mode.SLEEPING)
    listed = await (await rig.send(path="/v1/models?limit=9", method="GET")).rest()
    assert listed.endswith(b"\r\n\r\n" + MODELS)
    assert json.loads((await rig.get("/v1/models/deepseek-v4-flash"))[1])["context_length"] == 4096
    assert (await rig.get("/v1/models/other"))[0] == 404
    assert await rig.get("/health") == (200, b'{"status":"sleeping"}\n')
    assert await rig.ask(path=CHAT, method="OPTIONS") == (204, b"")
    status, message = await (await rig.send(path="/chat/completions")).error()
    assert status == 404 and CHAT in message
    assert await rig.ask(path="/api/hello", method="HEAD") == (404, b"")
    assert (await rig.ask(path="/v1/messages/count_tokens"))[0] == 404
    report = await rig.order(Mode.SLEEPING)
    assert (report.last_use, report.pending, rig.records) == (None, (), [])


@with_rig
async def test_a_new_proxy_takes_the_model_list_from_the_daemon(rig):
    await rig.start(Mode.SLEEPING, model_list=b"as it was")
    assert await rig.get("/v1/models") == (200, b"as it was")


@with_rig
async def test_a_hold_ends_with_the_daemon_and_the_journal_goes_on(rig):
    await rig.start(Mode.HOLD)
    held = await rig.send(b"held")
    await rig.until_counts(held=1)
    rig.link.close()
    assert await held.reply() == (200, b"held")
    assert await rig.ask(b"later") == (200, b"later")
    assert (await rig.record(1)).status == 200
    await rig.connect_daemon()
    await until(lambda: (rig.report.serial, rig.report.mode) == (None, Mode.FORWARD))


@with_rig
async def test_a_completion_starts_a_daemon_when_none_is_left_to_wake_the_server(rig, monkeypatch):
    monkeypatch.setattr(daemon_watch, "_RETURN_SECONDS", 0)
    started = rig.folder / "started"
    command = (sys.executable, "-Sc", "import os; open(os.environ['LAST_CHOSEN'], 'w')")
    monkeypatch.setenv("LAST_CHOSEN", str(rig.folder / "by an earlier daemon"))
    await rig.start(
        Mode.SLEEPING, daemon_command=command, daemon_environment={b"LAST_CHOSEN": bytes(started)}
    )
    rig.link.close()
    client = await rig.send(b"wake")
    await until(started.exists)
    await rig.connect_daemon()
    assert (await rig.order(Mode.FORWARD)).pending
    assert await client.reply() == (200, b"wake")


@pytest.mark.slow
@with_rig
async def test_the_port_outlasts_a_killed_proxy_and_a_replaced_one_finishes_its_reply(rig):
    await rig.server.start()
    killed = await rig.spawn()
    killed.kill()
    killed.wait()
    queued = await rig.send(b"secret prompt")
    old = await rig.spawn()
    assert await queued.reply() == (200, b"secret prompt")

    rig.server.is_scripted = True
    streaming, old_link = await rig.send(), rig.link
    asked = await rig.server.request(1)
    rig.server.is_scripted = False
    new = await rig.spawn()
    old_link.send(Retire())
    # Both proxies report, so the latest report may be the new one's.
    await until(lambda: any(report.is_retiring for report in rig.received(Report)))
    old.send_signal(signal.SIGHUP)
    assert await rig.ask(b"to the new one") == (200, b"to the new one")
    assert old.poll() is None
    asked.send(stream := STREAM_HEAD + b"data: [DONE]\n\n")
    asked.close()
    assert await streaming.rest() == stream
    new.terminate()
    await until(lambda: old.poll() == new.poll() == 0)
    assert (rig.folder / "proxy.log").read_bytes() == b""


@with_rig
async def test_presets_are_listed_and_a_request_that_names_one_waits_for_it(rig):
    await rig.start(presets={"small": 512, "broken": 1}, failed_presets={"broken": "It does not fit."})
    listed = json.loads((await rig.get("/v1/models"))[1])["data"]
    assert [model["id"] for model in listed] == ["deepseek-v4-flash", "small", "broken"]
    assert json.loads((await rig.get("/v1/models/small"))[1])["context_length"] == 512
    assert (await rig.ask(b'{"model": "Small"}'))[0] == 200
    assert await (await rig.send(b'{"model": "broken"}')).error() == (503, "ds4ctl: It does not fit.")
    client = await rig.send(b'{"model": "small"}')
    await until(lambda: rig.report.wanted_preset == "small")
    assert (await rig.order(Mode.FORWARD, preset="small")).wanted_preset is None
    assert (await client.reply())[0] == 200
