"""What ds4ctl needs from a service manager, and the parts that systemd and launchd share."""

import hashlib
import os
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically
from ds4ctl.home import Home
from ds4ctl.service.definition import Definition, service_name


class NoManager(Failed):
    """The service manager is absent, or cannot be reached from here."""


@dataclass(frozen=True)
class ServiceStatus:
    """The service, as its manager sees it."""

    active: bool
    """The daemon runs, or the manager is going to start it."""
    pid: int | None = None
    failure: str | None = None
    """How the latest daemon ended, if it has and that was not cleanly."""
    run: str = ""
    """Changes with each daemon, so that a new failure can be told from an old one."""


class Service(ABC):
    kind: str
    name: str
    """As the manager's own commands take it."""
    file: Path
    render: Callable[[Definition], str]
    cuts_stops_short = False
    """Whether the manager may kill a daemon that is still waiting for its server to save."""

    def __init__(self, home: Home, system: bool) -> None:
        self.home, self.system = home, system
        self.base_name = service_name(home, system)

    @abstractmethod
    def status(self) -> ServiceStatus:
        """Raises NoManager."""

    @abstractmethod
    def register(self, changed: bool) -> None:
        """Have the manager read the file, and start it at boot or login. A running server is kept."""

    @abstractmethod
    def unregister(self) -> None:
        """Undo `register`, and remove the file."""

    @abstractmethod
    def start(self) -> None:
        """Ask for a start, without waiting for the daemon."""

    @abstractmethod
    def stop(self) -> None:
        """Returns once the daemon has gone and will not be started again."""

    @abstractmethod
    def advice(self) -> str | None:
        """What would keep the service from running unattended, if anything."""

    @abstractmethod
    def log_hint(self) -> str: ...

    def write(self, text: str) -> bool:
        """Whether that changed the file."""
        if self.file.exists() and self.file.read_bytes() == text.encode():
            return False
        self._keep_copy(self.file)
        if self._needs_sudo:
            draft = self.home.state / "service.draft"
            write_atomically(draft, text.encode())
            try:
                self.change("install", "-m", "644", str(draft), str(self.file))
            finally:
                draft.unlink()
        else:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.file, text.encode())
            self.file.chmod(0o644 if self.system else 0o600)
        return True

    def _keep_copy(self, path: Path) -> None:
        """The operator may have written or edited the file, and nothing shows whether they have."""
        if path == self.file and path.is_file() and os.access(path, os.R_OK):
            data, folder = path.read_bytes(), self.home.state / "old-services"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(folder / f"{hashlib.sha256(data).hexdigest()[:8]}-{path.name}", data)

    def remove(self, path: Path) -> None:
        self._keep_copy(path)
        if self._needs_sudo:
            self.change("rm", "-f", str(path))
        else:
            path.unlink(missing_ok=True)

    def change(self, *command: str) -> None:
        """Run a command that alters the service."""
        result = self.attempt(*command)
        if result.returncode:
            raise command_failed(result)

    def attempt(self, *command: str) -> subprocess.CompletedProcess[str]:
        if not self._needs_sudo:
            return run_command(*command)
        if not shutil.which("sudo"):
            raise Failed(
                "Changing a system service needs root, and there is no sudo here.",
                "Use a user service, or put the output of `ds4ctl service print --system` in place as root.",
            )
        return run_command("sudo", *command)

    @property
    def _needs_sudo(self) -> bool:
        return self.system and os.geteuid() != 0


def run_command(*command: str) -> subprocess.CompletedProcess[str]:
    """A missing program is reported as a shell would."""
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        return subprocess.CompletedProcess(command, 127, "", f"{command[0]} is not on PATH")


def error_text(result: subprocess.CompletedProcess[str]) -> str:
    return (result.stderr.strip() or f"exit code {result.returncode}").removesuffix(".")


def command_failed(result: subprocess.CompletedProcess[str]) -> Failed:
    return Failed(f"`{' '.join(result.args)}` failed: {error_text(result)}.")
