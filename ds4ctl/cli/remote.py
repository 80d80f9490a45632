"""`--node`: the same command line, run on another node. This is loaded only when one is named."""

import os
import select
import signal
import subprocess
import threading
from collections.abc import Container, Sequence
from dataclasses import dataclass

from ds4ctl.errors import BadInput
from ds4ctl.home import Home

# ssh reads ahead and would eat the input of a script's loop, so only these commands get stdin.
_READ_STDIN = ("cache", "tui")
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class NodeCommand:
    node: str | None
    home: str | None
    """The home on this machine, whose config names the node."""
    words: list[str]
    """The other arguments. The named node parses them, since its version may know other flags."""

    @property
    def command(self) -> str | None:
        return next((word for word in self.words if not word.startswith("-")), None)


def split_node_options(arguments: Sequence[str]) -> NodeCommand:
    found: dict[str, str] = {}
    words: list[str] = []
    remaining = iter(arguments)
    for word in remaining:
        flag, joined, value = word.partition("=")
        if word == "--":
            words += [word, *remaining]
        elif flag in ("--node", "--home"):
            value = value if joined else next(remaining, "")
            # An empty variable in a script must not send `down` to this node instead.
            if flag == "--node" and (not value or found.get(flag, value) != value):
                raise BadInput("--node takes the name of one node.", "`ds4ctl fleet` lists them.")
            found[flag] = value
        else:
            words.append(word)
    return NodeCommand(found.get("--node"), found.get("--home"), words)


def relay(arguments: Sequence[str], commands: Container[str]) -> int | None:
    """The exit code from the node named, or None if the command is for this one."""
    from ds4ctl.cli.dashboard import has_terminal
    from ds4ctl.config.load import load_nodes
    from ds4ctl.fleet.peers import LOCAL, find_peer
    from ds4ctl.fleet.remote import not_reached, not_started

    split = split_node_options(arguments)
    command, words = split.command, split.words
    if split.node in (None, LOCAL) or command is None:
        return None
    if command not in commands:
        hint = (
            "Give the node's address with --url." if command == "launch" else "Run that on the node itself."
        )
        raise BadInput(f"--node does not work with `{command}`.", hint)
    peer = find_peer(load_nodes(Home.find(split.home).config)[0], split.node or "")
    argv = peer.argv(words, tty=command == "tui" and has_terminal())
    try:
        if not peer.settings.ssh:
            os.execvp(argv[0], argv)
        ssh = subprocess.Popen(argv, stdin=None if command in _READ_STDIN else subprocess.DEVNULL)
    except OSError as error:
        raise not_started(peer, argv[0], error) from error
    code, caught = _wait(ssh)
    if caught:
        return 128 + caught
    if failure := not_reached(peer, code):
        raise failure
    return code if code >= 0 else 128 - code


def _wait(ssh: "subprocess.Popen[bytes]") -> tuple[int, int | None]:
    caught: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        caught.append(number)
        ssh.terminate()

    for number in _ENDING_SIGNALS:
        # Under nohup, a hang-up is meant to change nothing.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    return ssh.wait(), caught[0] if caught else None


def interrupt_on_hangup() -> None:
    """Runs on the named node. Without a terminal, sshd sends no signal at a hang-up; it closes our pipes."""
    if os.isatty(2):
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.get_ident()

    def watch() -> None:
        poll = select.poll()
        poll.register(2, select.POLLHUP)
        if any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll()):
            signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=watch, daemon=True).start()
