"""A whole node on the simulated server, in a temporary home."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from ds4ctl.config.edit import set_setting, set_settings
from ds4ctl.config.load import load_config
from ds4ctl.control import client
from ds4ctl.control.spawn import daemon_command, start_daemon
from ds4ctl.demo.repository import create_repository, write_model
from ds4ctl.demo.traffic import Conversation, filler
from ds4ctl.errors import NotRunning
from ds4ctl.home import Home
from ds4ctl.ledger.reader import open_ledger
from ds4ctl.server.launch import private_address
from ds4ctl.server.logs import run_logs
from tests.support.command import DS4CTL, ds4ctl
from tests.support.ports import free_port, reserve
from tests.support.waiting import until

TIMINGS = {"stop_timeout": 20, "hung_timeout": 0.5, "idle": 0.2, "second_signal": 0.05}
# Every process that the node starts inherits this, which is how teardown knows them.
_MARK = "DS4CTL_TEST_NODE"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Node:
    """`run` and `json` go through the real command. `up`, `call` and `status` skip its start-up time."""

    def __init__(self, folder, home=None, era="upstream", like=None):
        """`like` is a node that has built its first commit. Copying from it spares this one that work."""
        self.folder, self.like = folder, like
        self.home = home or Home(folder / "home")
        self.repo, self.model = folder / "origin", folder / "model.gguf"
        self.lock_file, self._faults = folder / "ds4.lock", folder / "faults"
        self.port = free_port()
        self._private_port = reserve(private_address(self.home))
        self.url = f"http://127.0.0.1:{self.port}"
        if like:
            shutil.copytree(like.repo, self.repo)
        self.first_commit = like.first_commit if like else create_repository(self.repo, era)
        write_model(self.model)
        self.env = {
            **os.environ,
            _MARK: str(folder),
            "DS4CTL_HOME": str(self.home.state) if self.home.is_one_folder else "",
            "DS4_LOCK_FILE": str(self.lock_file),
            "DS4_SIM_FAULTS": str(self._faults),
        }
        self.set_timings()
        self.home.create()
        self.home.config.write_text(
            f'[source]\nrepo = "{self.repo}"\n[build]\nbackend = "cpu"\n'
            f'[server]\nmodel = "{self.model}"\nport = {self.port}\n'
        )
        self._children, self._older_pids = [], set(psutil.pids())

    def set(self, key, value):
        """Edit the config, without telling the daemon."""
        set_setting(self.home.config, key, value)

    def set_timings(self, **timings):
        """For the next daemon."""
        self.env["DS4CTL_TIMINGS"] = json.dumps(TIMINGS | timings)

    def set_faults(self, *words):
        self._faults.write_text(" ".join(words))

    def run(self, *args, expect=0):
        return ds4ctl(*args, expect=expect, env=self.env)

    def json(self, *args):
        return json.loads(self.run(*args, "--json").stdout)

    def spawn(self, *args):
        """Start a command without waiting for it."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return self._own(subprocess.Popen([*DS4CTL, *args], env=self.env, text=True, **pipes))

    def spawn_daemon(self):
        """Start the daemon without waiting for it."""
        return self._own(subprocess.Popen([*daemon_command(self.home), "--quiet"], env=self.env))

    def start_daemon(self):
        """Returns once it answers."""
        return self._own(start_daemon(self.home, self.env))

    def up(self):
        """Start a daemon, and return `status.server` once it is serving."""
        if self.like and self._would_build_first_commit():
            self._copy_first_build()
        self.start_daemon()
        return self.call("start", retry=False)["server"]

    def _copy_first_build(self):
        """Leaves the home as `ds4ctl build` would."""
        theirs, ours = self.like.home, self.home
        shutil.copytree(theirs.builds, ours.builds)
        shutil.copytree(theirs.checkout, ours.checkout, ignore=shutil.ignore_patterns("*.sample"))
        shutil.copy(theirs.build_history, ours.build_history)
        repo = tomllib.loads(ours.config.read_text())["source"]["repo"]
        git_config = ours.checkout / ".git/config"
        git_config.write_text(git_config.read_text().replace(str(self.like.repo), repo))
        pin = tomllib.loads(theirs.config.read_text())["source"]
        set_settings(ours.config, {f"source.{key}": pin[key] for key in ("pin", "pinned_by")})

    def _would_build_first_commit(self):
        if any(map(os.path.lexists, (self.home.builds, self.home.checkout, self.home.build_history))):
            return False
        if any(name.startswith("DS4_SUPPORT") for name in self.env):
            return False
        config = tomllib.loads(self.home.config.read_text())
        source = config.get("source", {})
        tip = Path(source.get("repo", ""), ".git/refs/heads/main")
        is_plain = source.keys() == {"repo"} and config.get("build") == {"backend": "cpu"}
        is_plain = is_plain and "binary" not in config.get("server", {})
        return is_plain and tip.exists() and tip.read_text().strip() == self.first_commit

    def call(self, operation, **arguments):
        return client.exchange(self.home, {"operation": operation, **arguments}, lambda line: None)

    def status(self):
        return client.exchange(self.home, {"operation": "status"})

    def server(self):
        return self.status()["server"]

    def until_state(self, state, other_than=None):
        """Wait for the state, of a process other than the pid `other_than`, and return `status.server`."""

        def reached():
            with suppress(NotRunning):
                server = self.server()
                is_new = other_than is None or server["pid"] != other_than
                return server["state"] == state and is_new and server

        return until(reached, f"the server to be {state}")

    def ask(self, tokens=600, seed=0, max_tokens=5):
        """One request, in a conversation of its own."""
        return Conversation(self.url).say(filler(tokens, seed), max_tokens=max_tokens)

    def ask_in_background(self, tokens=600, seed=0):
        """Returns once the server has begun on it. The future holds the reply or the error."""
        before, pool = self.status()["totals"]["requests"], ThreadPoolExecutor(1)
        future = pool.submit(self.ask, tokens, seed)
        pool.shutdown(wait=False)
        until(lambda: self.status()["totals"]["requests"] > before, "the request to start")
        return future

    def events(self, *kinds):
        self.status()
        with open_ledger(self.home.database) as history:
            return [event.to_json() for event in history.events(kinds=kinds)]

    def kill(self, pid):
        os.kill(pid, signal.SIGKILL)
        until(lambda: not is_alive(pid), f"pid {pid} to end")

    def kill_daemon(self):
        self.kill(self.call("ping"))

    @property
    def pin(self):
        return load_config(self.home.config).source.pin

    def logs(self):
        """The text of each run's log, oldest first."""
        return [path.read_text() for path in run_logs(self.home.logs)]

    def processes(self):
        found, pids = [], set(psutil.pids())
        self._older_pids &= pids
        for pid in sorted(pids - self._older_pids):
            # On macOS psutil also raises SystemError and RuntimeError for a process that is ending.
            with suppress(Exception):
                if self._started(process := psutil.Process(pid)):
                    found.append(process)
        return found

    def _started(self, process):
        environment = process.environ()
        if environment or sys.platform != "darwin":
            return environment.get(_MARK) == str(self.folder)
        # macOS hides the environment of its own programs, such as sh and make.
        return Path(process.cwd()).is_relative_to(self.folder.resolve())

    def server_pids(self):
        """From the system, whatever the daemon believes."""
        pids = []
        for process in self.processes():
            with suppress(psutil.Error, SystemError):
                command = process.cmdline()
                # With --help, a build is only being asked about its flags.
                pids += [process.pid] * ("--kv-disk-space-mb" in command and "--help" not in command)
        return pids

    def close(self):
        def all_gone():
            processes = self.processes()
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            return not processes

        for child in self._children:
            child.kill()
        until(all_gone, "the node's processes to end")
        for child in self._children:
            with child:
                pass
        self._private_port.close()

    def _own(self, child):
        self._children.append(child)
        return child
