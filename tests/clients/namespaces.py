"""The network namespaces of `make clients`, from which nothing else can be reached."""

import socket
import subprocess
from contextlib import contextmanager

import pytest

BOX, LAPTOP = "10.77.0.1", "10.77.0.2"


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these with `make clients`."
    ip("link set lo up")


@contextmanager
def second_machine():
    """Another namespace, joined to this one by a cable. Gives the words that run a command there."""
    holder = ["unshare", "--net", "sh", "-c", "echo; read line"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        there = ["nsenter", "--target", str(process.pid), "--net"]
        ip(f"link add box type veth peer name laptop netns {process.pid}")
        try:
            for prefix, name, address in (((), "box", BOX), (there, "laptop", LAPTOP)):
                ip(f"address add {address}/30 dev {name}", prefix)
                ip(f"link set {name} up", prefix)
            ip("link set lo up", there)
            yield there
        finally:
            ip("link delete box")
