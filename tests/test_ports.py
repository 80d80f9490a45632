import socket
import subprocess
import sys
from pathlib import Path

from ds4ctl.server.launch import PRIVATE_PORTS
from tests.support.ports import free_port

PRINT_PORTS = "from tests.support.ports import free_port; print(*(free_port() for _ in range(200)))"


def test_two_test_processes_are_never_given_the_same_port():
    ours = {free_port() for _ in range(200)}
    printed = subprocess.check_output([sys.executable, "-c", PRINT_PORTS], cwd=Path(__file__).parent.parent)
    theirs = set(map(int, printed.split()))
    assert theirs and not ours & theirs


def test_a_port_is_neither_in_use_nor_one_that_the_system_or_a_proxy_would_choose():
    with socket.create_server(("127.0.0.1", free_port())) as used, socket.socket() as chosen:
        chosen.bind(("127.0.0.1", 0))
        ports = {free_port() for _ in range(200)}
        assert used.getsockname()[1] not in ports
        assert max(PRIVATE_PORTS) < min(ports) and max(ports) < chosen.getsockname()[1]
