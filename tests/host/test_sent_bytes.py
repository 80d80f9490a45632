import socket

from ds4ctl.host.sent_bytes import nettop_rows, sent_bytes
from ds4ctl.server.stall import has_sent_more
from tests.support.waiting import until


def test_only_bytes_to_a_client_that_stays_are_progress():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)) as client, listener.accept()[0] as served:
            before = until(lambda: sent_bytes(port))
            client.sendall(b"a request")
            with socket.create_connection(("127.0.0.1", port)) as check, listener.accept()[0] as checked:
                checked.sendall(b"healthy")
                check.recv(7)
                assert not has_sent_more(before, sent_bytes(port))
            served.sendall(b": prefill\n\n")
            until(lambda: has_sent_more(before, sent_bytes(port)))


def test_nettop():
    output = (
        ",bytes_out,\nds4-server.41,90,\ntcp4 *:8000<->*:*,,\ntcp4 127.0.0.1:8000<->127.0.0.1:50211,90,\n"
    )
    assert list(nettop_rows(output)) == [(8000, 50211, 90)]
