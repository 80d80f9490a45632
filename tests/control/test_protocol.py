"""The control socket's messages, and its two clients."""

import asyncio
import inspect
import json
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from ds4ctl.control import async_client, client
from ds4ctl.control import messages as m
from ds4ctl.control.protocol import decode_result, encode_line, encode_request
from ds4ctl.daemon.control_server import ControlServer
from ds4ctl.daemon.operations import Operations
from ds4ctl.errors import Failed, NotRunning, Refused, error_line, read_error
from ds4ctl.home import Home

FIRST_RELEASE = json.loads((Path(__file__).parent.parent / "data/control-0.1.0.json").read_text())
RECORDED = {
    "status": m.GetStatus(),
    "readings": m.GetReadings(),
    "cache": m.ListCache(),
    "reload": m.Reload(),
    "check_update": m.CheckUpdate(),
    "change": m.Change("build"),
}


def assert_kept(old, new, path="result"):
    """Each old field has the same JSON text, so that 1 has not become 1.0. There may be new fields."""
    if isinstance(old, dict):
        for key in old:
            assert_kept(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_kept(*pair, path)
    else:
        assert json.dumps(new) == json.dumps(old), path


def with_unknown_fields(value):
    if isinstance(value, dict):
        return {key: with_unknown_fields(item) for key, item in value.items()} | {"from_the_future": [1]}
    return [with_unknown_fields(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("name", RECORDED)
def test_results_of_the_first_release_and_of_a_later_one_are_read(name):
    operation, recorded = RECORDED[name], FIRST_RELEASE[name]
    assert json.loads(encode_line(operation))["operation"] == name
    result = decode_result(operation, recorded)
    if name == "cache":
        # These three are the status's. No `cache` command prints them, so the listing leaves them out.
        recorded = {k: v for k, v in recorded.items() if k not in ("over_budget", "excursions", "excursion")}
    assert_kept(recorded, msgspec.to_builtins(result))
    assert decode_result(operation, with_unknown_fields(recorded)) == result


@pytest.mark.parametrize("kind", m.Operation.__subclasses__())
def test_every_operation_has_a_method_that_takes_its_fields(kind):
    _self, *arguments = inspect.signature(getattr(Operations, kind.__struct_config__.tag)).parameters
    expected = sorted([*kind.__struct_fields__, *(["send"] if kind.streams else [])])
    assert sorted(arguments) == (["fields"] if kind is m.Change else expected)


def test_a_daemon_of_another_version_serves_only_ping_and_detach(tmp_path, monkeypatch):
    home = Home(tmp_path)
    monkeypatch.setattr("ds4ctl.daemon.control_server.__version__", "9.0.0")
    assert encode_request(m.Ping()) == b'{"operation": "ping"}\n'
    assert encode_request(m.Detach()) == b'{"operation": "detach"}\n'

    async def scenario():
        server = ControlServer(home.socket, SimpleNamespace(ping=lambda: asyncio.sleep(0, 7)), set())
        await server.open()
        assert await async_client.call(home, m.Ping()) == 7
        with pytest.raises(Failed, match=r"(?s)is ds4ctl 9\.0\.0.*restart --daemon"):
            await async_client.call(home, m.Stop())
        await server.close()

    asyncio.run(scenario())


def call_async(home, operation):
    return asyncio.run(async_client.call(home, operation))


@pytest.fixture(params=[client.call, call_async], ids=["blocking", "async"])
def call_with_reply(request, tmp_path):
    """Calls a socket that answers with the given bytes and hangs up."""

    def call(operation, reply):
        home = Home(tmp_path)

        def answer():
            with listener.accept()[0] as connection, connection.makefile("rb") as lines:
                lines.readline()
                connection.sendall(reply)

        with socket.socket(socket.AF_UNIX) as listener:
            with client.short_address(home.socket) as address:
                listener.bind(address)
            listener.listen()
            threading.Thread(target=answer).start()
            return request.param(home, operation)

    return call


def test_a_result_follows_progress_and_may_hold_a_path_that_is_not_utf8(call_with_reply):
    reply = b'{"progress": "one"}\n{"progress": null}\n{"result": ["\\udcff.kv"]}\n'
    assert call_with_reply(m.DeleteFiles("/caf\udce9", {}), reply) == ["\udcff.kv"]


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        (b'{"error": {"code": 4, "message": "No.", "hint": "Add --yes."}}\n', Refused, "No.\nAdd --yes."),
        (b'{"progress": "one"}\n{"resu', NotRunning, "went away"),
        (b"hello\n", Failed, "no usable answer"),
        (b"[1]\n", Failed, "no usable answer"),
        (b"{}\n", Failed, "restart --daemon"),
        (b'{"result": "seven"}\n', Failed, "restart --daemon"),
    ],
)
def test_a_reply_without_a_usable_result_is_an_error(call_with_reply, reply, error, words):
    with pytest.raises(Failed, match=words) as raised:
        call_with_reply(m.Ping(), reply)
    assert raised.type is error


@pytest.mark.parametrize(
    ("operation", "outcome"),
    [(m.Down(), "finished"), (m.Detach(), "finished"), (m.Change("pin"), "cancelled")],
)
def test_hanging_up_cancels_an_operation_unless_it_ends_the_daemon(tmp_path, operation, outcome):
    home = Home(tmp_path)

    async def scenario():
        began, may_finish, ended = asyncio.Event(), asyncio.Event(), asyncio.Future()

        async def slow(**_arguments):
            began.set()
            try:
                await may_finish.wait()
                ended.set_result("finished")
            except asyncio.CancelledError:
                ended.set_result("cancelled")
                raise

        operations = SimpleNamespace(down=slow, detach=slow, change=slow, ping=lambda: asyncio.sleep(0, 1))
        server = ControlServer(home.socket, operations, set())
        await server.open()
        with client.connect(home, operation):
            await began.wait()
        # The server has seen the hang-up by the time it answers a later client.
        await async_client.call(home, m.Ping())
        may_finish.set()
        await ended
        await server.close()
        return ended.result()

    assert asyncio.run(scenario()) == outcome


def test_an_error_is_read_back_from_a_commands_output():
    printed = "Fetching\n" + error_line(Failed("It broke.", "Try this.\nOr that."))
    assert read_error(printed.splitlines()) == ("It broke.", "Try this.\nOr that.")
    assert read_error(["Fetching"]) is None
