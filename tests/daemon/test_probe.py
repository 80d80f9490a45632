import asyncio

import pytest

from ds4ctl.daemon.supervision.probe import request
from ds4ctl.ds4.flags import ServerFlags


def beside_server(serve, trial, folder):
    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            return await trial(ServerFlags.read(["--port", str(port)], folder))

    return asyncio.run(run())


def replying(reply):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(reply)
        writer.close()

    return serve


def test_a_chunked_reply_is_joined(tmp_path):
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n"
    assert beside_server(replying(reply), lambda flags: request(flags, "/"), tmp_path) == (200, b"{}")


@pytest.mark.parametrize("reply", [b"", b"SSH-2.0\r\n"])
def test_what_is_not_http_is_no_reply(reply, tmp_path):
    with pytest.raises(ConnectionError):
        beside_server(replying(reply), lambda flags: request(flags, "/"), tmp_path)


def test_cancelling_hangs_up_on_a_silent_server(tmp_path):
    asked, hung_up = asyncio.Event(), asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"question")
        asked.set()
        await reader.read()
        hung_up.set()
        writer.close()

    async def trial(flags):
        asking = asyncio.create_task(request(flags, "/", b"question"))
        await asked.wait()
        asking.cancel()
        await asyncio.wait_for(hung_up.wait(), 60)
        return asking.cancelled()

    assert beside_server(serve, trial, tmp_path)
