"""Raw bytes to a node's own sockets."""

import socket
from contextlib import suppress

from ds4ctl.control.client import short_address


def control_socket(home):
    connection = socket.socket(socket.AF_UNIX)
    with short_address(home.socket) as address:
        connection.connect(address)
    return connection


def exchange(connection, data, hang_up=False):
    """Send, and return what comes back until the other side closes. A long silence is an error."""
    reply = b""
    with connection:
        connection.settimeout(30)
        with suppress(ConnectionError):
            connection.sendall(data)
        if hang_up:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
        with suppress(ConnectionError):
            while piece := connection.recv(2**16):
                reply += piece
    return reply
