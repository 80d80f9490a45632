"""`make clients`: the four real clients, through `launch` and the proxy, on the simulated server.

Run as a module, this installs them from npm, and runs its own tests in a network namespace that has only
loopback. Each client gets an empty environment, a temporary home and a dummy key.
"""

import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from ds4ctl.clients.table import CLIENTS
from tests.support.command import DS4CTL

ROOT = Path(__file__).parents[2]
KEY = "dummy-key-for-tests"
TOUCH = "echo ran >> calls.txt"
# For each client: its shell tool, that tool's arguments, and the words for a first and for a later turn.
CODEX_EXEC = [
    "exec",
    "--skip-git-repo-check",
    "--sandbox",
    "danger-full-access",
    "-c",
    "model_provider=other",
    "--profile",
    "other",
]
TURNS = {
    "claude": ("Bash", {"command": TOUCH}, ["--allowedTools=Bash", "-p"], ["--continue"]),
    "codex": ("exec_command", {"cmd": TOUCH}, CODEX_EXEC, ["resume", "--last"]),
    "opencode": ("bash", {"command": TOUCH, "description": "Note the call"}, ["run"], ["--continue"]),
    "pi": ("bash", {"command": TOUCH}, ["-p"], ["--continue"]),
}
USERS_FILES = {
    "claude": (
        ".claude/settings.json",
        '{"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "ANTHROPIC_AUTH_TOKEN": "other", '
        '"CLAUDE_CODE_USE_MANTLE": "1"}}',
    ),
    "codex": (
        ".codex/other.config.toml",
        'model = "other"\nmodel_provider = "other"\n'
        'model_providers.other = {name = "other", base_url = "http://127.0.0.1:9"}\n',
    ),
    "opencode": (
        ".config/opencode/opencode.json",
        '{"$schema": "any", "model": "other/other", "enabled_providers": ["other"], '
        '"agent": {"build": {"model": "other/other"}}}',
    ),
    "pi": (".pi/agent/settings.json", '{"defaultProvider": "other", "defaultModel": "other"}'),
}
_SET_FLAGS, _UP = 0x8914, 1


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run these with `make clients`."
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


class Session:
    """One conversation of one client."""

    def __init__(self, name, node):
        self.name, self.node = name, node
        self.home, self.project = node.folder / "user", node.folder / "project"
        self.project.mkdir()
        self.turns = 0

    def start_turn(self):
        tool, arguments, first, later = TURNS[self.name]
        words = [*first, *(later if self.turns else []), *(["-"] if self.name == "codex" else [])]
        self.turns += 1
        process = subprocess.Popen(
            [*DS4CTL, "launch", self.name, "--home", self.node.home.state, "--", *words],
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], "CLAUDE_CODE_USE_ANTHROPIC_AWS": "1"},
            cwd=self.project,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        process.stdin.write(f"CALL {tool} {json.dumps(arguments)}")
        process.stdin.close()
        return process

    def turn(self):
        """Returns the turn's two requests: the one that got the call, and the one with its result."""
        before = len(self.node.events("request"))
        with self.start_turn() as process:
            try:
                output = process.stdout.read()
                process.wait()
            finally:
                process.kill()
        assert process.returncode == 0, output
        assert KEY not in output
        requests = self.node.events("request")[before:]
        assert [request["outcome"] for request in requests] == ["tool_calls", "stop"], output
        assert (self.project / "calls.txt").read_text() == "ran\n" * self.turns
        assert requests[1]["cached_tokens"] >= requests[0]["prompt_tokens"]
        return requests


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_calls_a_tool_hits_the_cache_and_survives_a_restart(name, node):
    (node.folder / "key").write_text(KEY + "\n")
    node.set("proxy.enabled", True)
    node.set("proxy.api_key_file", node.folder / "key")
    node.up()
    session = Session(name, node)
    path, text = USERS_FILES[name]
    (session.home / path).parent.mkdir(parents=True)
    (session.home / path).write_text(text)

    first = session.turn()
    second = session.turn()
    assert second[0]["source"] == "live"
    assert second[0]["cached_tokens"] >= first[1]["prompt_tokens"]

    node.call("restart")
    third = session.turn()
    assert third[0]["source"] == "disk"
    assert third[0]["cached_tokens"] >= second[1]["prompt_tokens"]
    assert (session.home / path).read_text() == text


def main(pytest_args):
    """CLIENTS=latest tries the newest releases in place of those that the manual names."""
    for program in ("npm", "node", "unshare"):
        if not shutil.which(program):
            sys.exit(f"`make clients` needs Linux, Node 22.19 or newer, and npm. There is no `{program}`.")
    folder = Path(sys.prefix, "clients")
    packages = [f"{c.package}@{os.environ.get('CLIENTS') or c.version_tried}" for c in CLIENTS.values()]
    install = ["npm", "install", "--prefix", folder, "--no-package-lock", "--no-audit", "--no-fund"]
    subprocess.run([*install, *packages], check=True)
    path = [folder / "node_modules/.bin", Path(shutil.which("node")).parent, "/usr/bin", "/bin"]
    isolate = [shutil.which("unshare"), "--net", *(["--map-root-user"] if os.getuid() else [])]
    command = [*isolate, sys.executable, "-m", "pytest", __file__, *pytest_args]
    return subprocess.run(command, cwd=ROOT, env={"PATH": os.pathsep.join(map(str, path))}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
