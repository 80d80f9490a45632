"""`make clients`: the four real clients, through `launch` and the proxy, on the simulated server.

Run as a module, this installs them from npm, and runs its own tests in a network namespace that has only
loopback, with those in real_sessions.py. Each client gets an empty environment, a temporary home and a dummy
key.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ds4ctl.clients.table import CLIENTS
from tests.clients.namespaces import BOX, only_loopback, second_machine  # noqa: F401
from tests.support.command import DS4CTL

ROOT = Path(__file__).parents[2]
KEY = "dummy-key-for-tests"
TOUCH = "echo ran >> calls.txt"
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
# For each client: its shell tool, that tool's argument, and the words for a first and for a later turn.
TURNS = {
    "claude": ("Bash", "command", ["--allowedTools=Bash", "-p"], ["--continue"]),
    "codex": ("exec_command", "cmd", CODEX_EXEC, ["resume", "--last"]),
    "opencode": ("bash", "command", ["run"], ["--continue"]),
    "pi": ("bash", "command", ["-p"], ["--continue"]),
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


def shell_call(name, command):
    """A message to which the simulated server answers with this command."""
    tool, argument, *_ = TURNS[name]
    arguments = {argument: command, **({"description": "Run it"} if name == "opencode" else {})}
    return f"CALL {tool} {json.dumps(arguments)}"


class Session:
    """One conversation of one client."""

    def __init__(self, name, node, launch, **variables):
        self.name, self.node, self.launch, self.variables = name, node, launch, variables
        self.home, self.project = node.folder / "user", node.folder / "project"
        self.project.mkdir()
        self.turns = 0

    def start_turn(self):
        *_, first, later = TURNS[self.name]
        words = [*first, *(later if self.turns else []), *(["-"] if self.name == "codex" else [])]
        self.turns += 1
        process = subprocess.Popen(
            [*self.launch, "--", *words],
            env={"HOME": str(self.home), "PATH": os.environ["PATH"], **self.variables},
            cwd=self.project,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        process.stdin.write(shell_call(self.name, TOUCH))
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
    session = Session(
        name, node, [*DS4CTL, "launch", name, "--home", node.home.state], CLAUDE_CODE_USE_ANTHROPIC_AWS="1"
    )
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


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_works_from_another_machine_with_the_command_that_up_prints(name, node):
    (node.folder / "key").write_text(KEY + "\n")
    node.set("proxy.api_key_file", node.folder / "key")
    node.set("server.host", "0.0.0.0")
    with second_machine() as there:
        node.up()
        url = f"http://{BOX}:{node.port}"
        for command in ("up", "status"):
            assert f"ds4ctl launch claude --url {url} --key-file FILE" in node.run(command).stdout
        session = Session(name, node, [*there, *DS4CTL, "launch", name, "--url", url], DS4CTL_API_KEY=KEY)
        # The user's own files name another server and another key.
        path, text = USERS_FILES[name]
        (session.home / path).parent.mkdir(parents=True)
        (session.home / path).write_text(text)
        first = session.turn()
        session.variables.clear()
        session.launch += ["--key-file", node.folder / "key"]
        assert session.turn()[0]["cached_tokens"] >= first[1]["prompt_tokens"]
    assert not [*session.home.glob(".config/ds4ctl"), *session.home.glob(".local/state/ds4ctl")]


def main(pytest_args):
    """CLIENTS=latest tries the newest releases in place of those that the manual names."""
    for program in ("npm", "node", "unshare", "nsenter", "ip", "tmux"):
        if not shutil.which(program):
            sys.exit(f"`make clients` needs Linux, Node 22.19, iproute2 and tmux. There is no `{program}`.")
    folder = Path(sys.prefix, "clients")
    packages = [f"{c.package}@{os.environ.get('CLIENTS') or c.version_tried}" for c in CLIENTS.values()]
    install = ["npm", "install", "--prefix", folder, "--no-package-lock", "--no-audit", "--no-fund"]
    subprocess.run([*install, *packages], check=True)
    folders = (Path(shutil.which(program)).parent for program in ("node", "ip", "tmux"))
    path = [folder / "node_modules/.bin", *folders, "/usr/bin", "/bin"]
    isolate = [shutil.which("unshare"), "--net", *(["--map-root-user"] if os.getuid() else [])]
    command = [
        *isolate,
        sys.executable,
        "-m",
        "pytest",
        __file__,
        Path(__file__).with_name("real_sessions.py"),
        *pytest_args,
    ]
    return subprocess.run(command, cwd=ROOT, env={"PATH": os.pathsep.join(map(str, path))}).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
