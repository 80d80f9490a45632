"""How much a server has sent on each of its open connections, as the kernel counts it."""

import re
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator

from ds4ctl.host.system import command_output

# These numbers and layouts are those of Linux's sock_diag(7).
_AF_NETLINK, _NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP = 16, 4, 20, 0x301
_TCP_INFO, _ESTABLISHED = 2, 1
_HEADER = struct.Struct("=IHHII")
_SOCKET_BYTES, _PORTS_OFFSET, _BYTES_ACKED_OFFSET = 72, 4, 120
_NETTOP = ("/usr/bin/nettop", "-L", "1", "-x", "-n", "-m", "tcp", "-J", "bytes_out")
_NETTOP_ROW = re.compile(r"tcp4 \S+:(\d+)<->\S+:(\d+),(\d+)")
_TIMEOUT_SECONDS = 5


def sent_bytes(port: int) -> dict[int, int]:
    """Bytes by the port of the client, for IPv4 connections to `port`. Empty if the system will not say."""
    try:
        rows = nettop_rows(command_output(*_NETTOP)) if sys.platform == "darwin" else _linux_rows()
        return {client: sent for local, client, sent in rows if local == port}
    except (OSError, struct.error, subprocess.SubprocessError):
        return {}


def nettop_rows(output: str) -> Iterator[tuple[int, int, int]]:
    return ((int(row[1]), int(row[2]), int(row[3])) for row in _NETTOP_ROW.finditer(output))


def _linux_rows() -> Iterator[tuple[int, int, int]]:
    """psutil has no counters for one connection, and /proc does not count what `send` writes."""
    question = struct.pack("=BBBxI48x", socket.AF_INET, socket.IPPROTO_TCP, _TCP_INFO, 1 << _ESTABLISHED)
    with socket.socket(_AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_TIMEOUT_SECONDS)
        size = _HEADER.size + len(question)
        kernel.send(_HEADER.pack(size, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 0, 0) + question)
        while True:
            for kind, message in _records(kernel.recv(65536), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                local, client = struct.unpack_from("!HH", message, _PORTS_OFFSET)
                attributes = dict(_records(message[_SOCKET_BYTES:], struct.Struct("=HH")))
                if info := attributes.get(_TCP_INFO):
                    yield local, client, struct.unpack_from("=Q", info, _BYTES_ACKED_OFFSET)[0]


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and their attributes alike start with a length and a type, and are padded to four bytes."""
    at = 0
    while at < len(data):
        length, kind = header.unpack_from(data, at)[:2]
        yield kind, data[at + header.size : at + length]
        at += max(length + -length % 4, header.size)
