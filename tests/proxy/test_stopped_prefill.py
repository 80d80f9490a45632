import json
import socket
import time

import pytest

from ds4ctl.demo.traffic import filler
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.spare_links import add_spare, drop_spare, files_with_spares, put_back
from ds4ctl.proxy.stopped_prefill import Resumed, resumed_prefills
from tests.support.waiting import until

NAME = "a" * 40 + ".kv"
HIT = f"kv cache hit text tokens=100 text=9 quant=2 key=token-text load=1.0 ms file=/c/{NAME}"
START = "chat ctx=100..9100:9000 prompt start"
DISCARD = f"kv cache discarded reason=prefill-failed file=/c/{NAME}"


def progress(done):
    return f"chat ctx=100..9100:9000 prefill chunk {done}/9000 (1.0%) chunk=1.00 t/s avg=1.00 t/s 1.000s"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([HIT], None),
        ([START], []),
        ([HIT, START], [Resumed(NAME, 9000)]),
        ([HIT, START, progress(0)], [Resumed(NAME, 9000, 2048)]),
        ([HIT, START, progress(4096), progress(8192)], [Resumed(NAME, 808, 4096)]),
        ([HIT, START, DISCARD], [Resumed(NAME, 9000, is_discarded=True)]),
        ([HIT, START, "chat ctx=100..9100:9000 prompt done 1.000s"], []),
        ([HIT.replace(" file=", " consumed file="), START], []),
    ],
)
def test_the_log_tells_which_checkpoint_a_cancellation_would_cost(lines, expected):
    records = LogParser(time.time()).parse(f"0101 00:00:00 ds4-server: {line}" for line in lines)
    assert resumed_prefills(records) == expected


def test_a_spare_link_brings_back_only_a_file_that_is_missing(tmp_path):
    file = tmp_path / NAME
    assert not add_spare(file) and not put_back(file)
    file.write_text("old")
    assert add_spare(file) and add_spare(file)
    assert files_with_spares(tmp_path) == [file] and not files_with_spares(tmp_path, older_than=3600)
    file.unlink()
    assert put_back(file) and file.read_text() == "old" and not files_with_spares(tmp_path)
    add_spare(file)
    file.unlink()
    file.write_text("new")
    assert put_back(file) and file.read_text() == "new"
    drop_spare(file)
    assert not files_with_spares(tmp_path)


def send(node, *texts, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    body = json.dumps({"messages": messages, "max_tokens": 1, **fields}).encode()
    client = socket.create_connection(("127.0.0.1", node.port))
    client.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n")
    client.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
    return client


def answered(client):
    with client, client.makefile("rb") as reply:
        return reply.read().split()[1]


@pytest.mark.slow
def test_a_stopped_turn_keeps_its_checkpoint_and_a_failed_one_does_not(node):
    node.env["DS4_SIM_PREFILL_TPS"] = "40000"
    node.up()
    opening = filler(3000, 1)

    def resume():
        """The server is left in a prefill that has begun from the opening's checkpoint."""
        node.ask(seed=9)
        node.set_faults("hold")
        client = send(node, opening, "Yes.", filler(6000, 2))
        until(lambda: any(r["source"] == "disk" and r["prefilled_tokens"] for r in node.status()["requests"]))
        return client

    assert answered(send(node, opening)) == b"200"
    stopped, cache = resume(), node.home.state / node.status()["cache"]["dir"]
    queued = send(node, opening, "Yes.", "Something else.")
    until(lambda: node.status()["waiting"])
    stopped.close()
    (file,) = until(lambda: files_with_spares(cache))
    node.set_faults()
    assert answered(queued) == b"200"
    assert f"discarded reason=prefill-failed file={file}" in node.logs()[-1]
    assert [hit["file"] for hit in node.events("hit")] == [file.name] * 2
    assert not node.events("discarded", "eviction") and not files_with_spares(cache)

    with resume():
        node.set_faults("prefill-fails")
        until(lambda: node.events("discarded"))
    assert not file.exists()
