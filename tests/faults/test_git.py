"""git against a remote on loopback that hangs, wants a password, or has rewritten its history."""

import shutil
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from ds4ctl.demo.repository import add_commit
from ds4ctl.errors import Failed
from tests.support.repos import git
from tests.support.soak import variants
from tests.support.waiting import until


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        remote = self.server
        if remote.mood == "password":
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="ds4"')
            self.end_headers()
        elif remote.mood == "hang" and "/objects/" in self.path:
            remote.holding.set()
            remote.closing.wait()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def remote(node):
    """The node's repository over git's plain HTTP protocol."""
    git(node.repo, "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=node.repo / ".git")) as server:
        server.mood, server.holding, server.closing = None, threading.Event(), threading.Event()
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        node.set("source.repo", f"http://127.0.0.1:{server.server_port}/")
        node.env["no_proxy"] = "127.0.0.1"
        yield server
        server.closing.set()
        server.shutdown()


def gits(node):
    found = []
    for process in node.processes():
        with suppress(psutil.Error):
            found += [process] * process.name().startswith("git")
    return found


def failure_of(node, operation, **arguments):
    with pytest.raises(Failed) as failure:
        node.call(operation, **arguments)
    return str(failure.value)


@pytest.mark.soak
def test_git_hangs(node, drill, remote):
    drill.customize_python("import ds4ctl.pin.upstream\nds4ctl.pin.upstream.SILENCE_SECONDS = 3")
    pid = drill.up()
    add_commit(node.repo, "Newer")
    git(node.repo, "update-server-info")
    remote.mood = "hang"
    message = failure_of(node, "change", command="update")
    until(lambda: not gits(node), "git to be ended")
    assert node.pin == node.first_commit
    drill.check(message, "git made no progress", pid)


def test_git_asks_for_a_password(node, drill, remote, tmp_path):
    asker = tmp_path / "askpass"
    asker.write_text('#!/bin/sh\ntouch "$0.ran"\n')
    asker.chmod(0o700)
    node.env |= {"GIT_ASKPASS": str(asker), "SSH_ASKPASS": str(asker), "DISPLAY": ":0"}
    git(tmp_path, "config", "--global", "core.askPass", str(asker))
    pid = drill.up()
    remote.mood = "password"
    message = failure_of(node, "change", command="update")
    assert not (tmp_path / "askpass.ran").exists()
    assert "stored credentials" in message
    drill.check(message, "could not read Username", pid)


@pytest.mark.parametrize("victim", variants("daemon", "git"))
def test_a_kill_in_the_middle_of_the_clone(node, drill, remote, victim):
    remote.mood = "hang"
    node.start_daemon()
    until(remote.holding.is_set, "the clone to be under way")
    if victim == "git":
        for process in gits(node):
            with suppress(psutil.Error):
                process.kill()
        message = node.until_state("failed")["reason"]
    else:
        node.kill_daemon()
    until(lambda: not gits(node), "git to be ended")
    assert not node.home.checkout.exists()
    remote.mood = None
    if victim == "git":
        node.call("start")
        drill.check(message, "Killed")
    else:
        node.up()
        drill.check(node.status()["warnings"], None)
    assert not list(node.home.state.glob(".checkout*"))


@pytest.mark.soak
def test_the_pin_is_force_pushed_away(node, drill):
    pin = add_commit(node.repo, "Soon gone")
    drill.up()
    git(node.repo, "reset", "--hard", node.first_commit)
    tip = add_commit(node.repo, "In its place")
    git(node.repo, "reflog", "expire", "--expire=now", "--all")
    git(node.repo, "gc", "--quiet", "--prune=now")
    assert node.call("check_update")["tip"] == tip

    # The checkout holds the pin, so it can even be built again.
    git(node.home.checkout, "gc", "--quiet", "--prune=now")
    node.call("stop")
    shutil.rmtree(node.home.builds)
    assert node.call("start")["server"]["commit"] == pin

    # A new checkout cannot get it, and the build that exists goes on serving.
    node.call("stop")
    aside = node.home.checkout.rename(node.folder / "aside")
    status = node.call("start")
    assert status["server"]["commit"] == node.pin == pin
    (aside / "gguf").rename(node.home.checkout / "gguf")
    drill.check(status["pin"]["reason"], f"has nothing called '{pin}'")
