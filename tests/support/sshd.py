"""OpenSSH's server on loopback, with keys, configs and a login folder of its own."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.ports import free_port
from tests.support.waiting import until


def _script(path, *words):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    path.chmod(0o755)


class Sshd:
    """The host `far` is this server. `refusing` and `silent` are ports of ours that do just that.

    `bin` holds an `ssh` that reads only our config. On `far`, ds4ctl is in ~/.local/bin, off the PATH.
    """

    def __init__(self, folder, server, client, env):
        self.folder, self.bin, self.user_home = folder, folder / "bin", folder / "far"
        self.ds4ctl = self.user_home / ".local/bin/ds4ctl"
        _script(self.bin / "ssh", client, "-F", folder / "ssh_config")
        _script(self.ds4ctl, sys.executable, "-m", "ds4ctl")
        for key in ("host_key", "user_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        self._refusing, self._silent = socket.socket(), socket.create_server(("127.0.0.1", 0))
        self._refusing.bind(("127.0.0.1", 0))
        port = free_port()
        self._write_client_config(
            far=port, refusing=self._refusing.getsockname()[1], silent=self._silent.getsockname()[1]
        )
        self._write_server_config(port, {**env, "HOME": self.user_home, "PATH": "/usr/bin:/bin"})
        if os.getuid() == 0:
            # Run by root, sshd insists on this, which its service would have made.
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
        log = folder / "sshd.log"
        log.touch()
        self._process = subprocess.Popen([server, "-D", "-f", folder / "sshd_config", "-E", log])
        until(lambda: "listening" in log.read_text() or self._process.poll() is not None, "sshd")
        assert self._process.poll() is None, log.read_text()

    def _write_client_config(self, **ports):
        folder = self.folder
        (folder / "known_hosts").write_text(f"far {(folder / 'host_key.pub').read_text()}")
        (folder / "ssh_config").write_text(
            "".join(f"Host {host}\nPort {port}\n" for host, port in ports.items())
            + f"Host *\nHostName 127.0.0.1\nHostKeyAlias far\nUser {getpass.getuser()}\n"
            f"IdentityFile {folder}/user_key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
            "StrictHostKeyChecking yes\nKexAlgorithms curve25519-sha256\n"
        )

    def _write_server_config(self, port, env):
        variables = " ".join(
            '"{}={}"'.format(name, str(value).replace('"', '\\"')) for name, value in env.items()
        )
        (self.folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {self.folder}/host_key\nPidFile none\n"
            f"AuthorizedKeysFile {self.folder}/user_key.pub\nStrictModes no\nUsePAM no\nPermitUserRC no\n"
            f"AuthenticationMethods publickey\nDisableForwarding yes\nSetEnv {variables}\n"
        )

    def close(self):
        for process in [*psutil.Process(self._process.pid).children(recursive=True), self._process]:
            with suppress(psutil.Error):
                process.kill()
        self._process.wait()
        self._refusing.close()
        self._silent.close()


@contextmanager
def running_sshd(folder, env=None):
    """`env` is given to every login. Put `.bin` first on the PATH of whatever runs `ssh`."""
    server, client = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin"), shutil.which("ssh")
    if not (server and client):
        pytest.skip("needs OpenSSH's server and client (Debian: openssh-server)")
    folder.mkdir()
    sshd = Sshd(folder, server, client, env or {})
    try:
        yield sshd
    finally:
        sshd.close()
