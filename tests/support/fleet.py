"""Further nodes that follow the first one's repository."""

import os
from contextlib import closing, contextmanager

from tests.support.node import Node
from tests.support.sshd import running_sshd


@contextmanager
def beside(node, name):
    """A node that `node` reaches by its home."""
    (folder := node.folder / name).mkdir()
    with closing(Node(folder, like=node.like)) as other:
        other.set("source.repo", str(node.repo))
        other.set("server.env.DS4_LOCK_FILE", str(other.lock_file))
        node.set(f"nodes.{name}.home", str(other.home.state))
        yield other


@contextmanager
def over_ssh(node, name, monkeypatch):
    """A node that `node` reaches through a real sshd, which is its `.sshd`."""
    with beside(node, name) as other:
        env = {k: v for k, v in other.env.items() if k.startswith(("DS4", "GIT_")) and k != "DS4CTL_HOME"}
        with running_sshd(other.folder / "ssh", env) as other.sshd:
            node.env["PATH"] = f"{other.sshd.bin}:{os.environ['PATH']}"
            monkeypatch.setenv("PATH", node.env["PATH"])
            (other.sshd.user_home / "it's a home").symlink_to(other.home.state)
            node.set(f"nodes.{name}.ssh", "far")
            node.set(f"nodes.{name}.home", "~/it's a home")
            yield other
