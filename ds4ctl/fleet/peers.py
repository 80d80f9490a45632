"""Another ds4ctl, and the command line that reaches it: the user's own `ssh`, or a home on this machine."""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ds4ctl.config.settings import NodeSettings
from ds4ctl.errors import BadInput
from ds4ctl.home import Home

# This node's name in the fleet. The config refuses the name for any other node.
LOCAL = "local"
# ssh's exit code for a failure of its own, and a shell's for a program that it cannot run.
SSH_FAILED = 255
NOT_INSTALLED = (126, 127)

# ssh must never ask a question, and must notice a machine that has gone away.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "ServerAliveInterval=5", "ServerAliveCountMax=3")
# A shell that is not interactive seldom has the folders that uv, pipx and Homebrew install into.
# DS4CTL_RELAYED tells the remote ds4ctl to stop when the connection ends. Without a tty it gets no signal.
_LAUNCHER = (
    'PATH="$PATH:$HOME/.local/bin:/opt/homebrew/bin:/usr/local/bin"; program=$1; shift; '
    'case $program in "~/"*) program=$HOME/${program#??};; esac; '
    'export DS4CTL_RELAYED=1; exec "$program" "$@"'
)
_HOME_VARIABLE = re.compile(r"^\$(HOME|\{HOME\})(?=/|$)")


@dataclass(frozen=True)
class Peer:
    name: str
    settings: NodeSettings

    def argv(self, args: Sequence[str], tty: bool = False) -> list[str]:
        """The command line that runs `ds4ctl ARGS` on this node. `tty` gives it a terminal there."""
        ssh, home = self.settings.ssh, self.settings.home
        if not ssh:
            program = self.settings.command or (sys.executable, "-P", "-m", "ds4ctl")
            return [*program, *([f"--home={home}"] if home else []), *args]
        launch, *leading = self.settings.command or ("ds4ctl",)
        # The remote ds4ctl expands the `~` of its home itself.
        where = [f"--home={_with_tilde(home)}"] if home else []
        words = ["sh", "-c", _LAUNCHER, "sh", _with_tilde(launch), *leading, *where, *args]
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        # The user's forwardings are meant for logins, and their ports would clash with an open login's.
        options += ["-o", "ClearAllForwardings=yes", "-o", "RemoteCommand=none"]
        return ["ssh", "-t" if tty else "-T", *options, "--", ssh, " ".join(map(_quoted, words))]


def local_peer(home: Home) -> Peer:
    return Peer(LOCAL, NodeSettings(home=str(home.state) if home.is_one_folder else None))


def ds4_peers(nodes: Mapping[str, NodeSettings]) -> list[Peer]:
    """The nodes that run ds4ctl, in the config's order."""
    return [Peer(name, settings) for name, settings in nodes.items() if not settings.vllm_events]


def find_peer(nodes: Mapping[str, NodeSettings], name: str) -> Peer:
    known = ", ".join([LOCAL, *(peer.name for peer in ds4_peers(nodes))])
    if name not in nodes:
        raise BadInput(
            f"There is no node called {name}.",
            f"The nodes are: {known}. To add one: `ds4ctl config set nodes.NAME.ssh me@host`.",
        )
    if nodes[name].vllm_events:
        raise BadInput(f"{name} is a vLLM node, and runs no ds4ctl.", f"The nodes that do are: {known}.")
    return Peer(name, nodes[name])


def _with_tilde(path: str) -> str:
    return _HOME_VARIABLE.sub("~", path)


def _quoted(word: str) -> str:
    """Quote for any login shell. Inside single quotes, fish still reads `\\` and csh still reads `!`."""
    return "'" + re.sub(r"['\\!]", r"'\\\g<0>'", word) + "'"
