"""node.json: what a new daemon needs to take over. It is outside the database, which can then be lost."""

import errno
import json
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from pathlib import Path

import msgspec

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.errors import Failed
from ds4ctl.files import read_json, write_atomically
from ds4ctl.home import Home
from ds4ctl.host.system import attempt
from ds4ctl.server.home_identity import (
    HomeIdentity,
    folder_of_open_log,
    identity_in,
    is_same_folder,
    is_still_at,
    new_home_id,
)
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.process import Identity, ServerProcess
from ds4ctl.server.setup import Trials

# Format 2 adds the proxy, sleep and the home's identity, and format 3 the trials and the time of a load.
# Each has a default, so an earlier format reads as it is.
_FORMAT = 3


@dataclass(frozen=True)
class ProxyRecord:
    current: Identity | None = None
    address: tuple[str, int] | None = None
    python: str = ""
    """The interpreter that runs the current proxy. An upgrade may install ds4ctl under another."""
    retiring: tuple[Identity, ...] = ()
    """Earlier proxies that are finishing their requests."""
    model_list: bytes | None = None
    """The server's answer to /v1/models, which a proxy gives while the server sleeps."""

    @property
    def identities(self) -> tuple[Identity, ...]:
        return (self.current, *self.retiring) if self.current else self.retiring


@dataclass(frozen=True)
class RunningServer:
    """A server process that has not been seen to exit."""

    identity: Identity
    log: str
    started_at: float
    answered: bool = False
    stopping: bool = False
    log_inode: int | None = None


class _Format(msgspec.Struct):
    format: int


@dataclass(kw_only=True)
class _Stored:
    """The file's fields, besides its format and its home."""

    wanted: bool = True
    """False after an operator's `stop`."""
    restarts: int = 0
    run: RunningServer | None = None
    launch: LaunchSpec | None = None
    """How the running server was started, or else the last one."""
    last_log: str = ""
    """The newest log's name. The ledger reads only later logs, so no number may be used twice."""
    asleep: bool = False
    """Whether the server was unloaded for being idle, so that only a request or `start` brings it back."""
    proxy: ProxyRecord = field(default_factory=ProxyRecord)
    trials: Trials = field(default_factory=Trials)
    load_seconds: float | None = None
    """How long the last server that a daemon saw load took, from its launch until it answered."""


def _nothing_to_store() -> Future[None]:
    done: Future[None] = Future()
    done.set_result(None)
    return done


@dataclass
class SavedState(_Stored):
    path: Path
    problem: str | None = None
    home_id: str = field(default_factory=new_home_id)
    copied_from: str | None = None
    """The home that wrote this file, if this home is a copy of it. Nothing of its processes is loaded."""
    stored: Future[None] = field(default_factory=_nothing_to_store, compare=False)
    """Done once the latest change has been written, or has failed to be."""
    _writer: ThreadPoolExecutor = field(
        default_factory=lambda: ThreadPoolExecutor(1, "node.json"), compare=False
    )

    @classmethod
    def load(cls, path: Path) -> "SavedState":
        try:
            document = read_json(path)
            if msgspec.convert(document, _Format).format > _FORMAT:
                raise Failed(f"{path} is from a newer ds4ctl.", "Upgrade ds4ctl.")
            stored = msgspec.convert(document, _Stored, dec_hook=lambda _path_type, text: Path(text))
            home = identity_in(document)
            if missing := {"wanted", "restarts", "run", "launch"} - document.keys():
                raise ValueError(f"it has no {min(missing)}")
            if stored.launch and "server.args" not in stored.launch.settings:
                raise ValueError("the launch has no server.args")
        except (FileNotFoundError, NotADirectoryError):
            return cls(path)
        except (ValueError, msgspec.ValidationError) as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            return cls(path, problem=f"{path} was damaged ({cause}), so a running server cannot be adopted.")
        here, origin = Home(path.parent), home or _origin(stored, path.parent)
        if _is_copy(here, origin, stored.run):
            return cls(path, last_log=stored.last_log, copied_from=origin.path)
        if stored.launch and not is_same_folder(origin.path, here.state):
            is_running = bool(stored.run and _is_running(stored.run))
            stored.launch = stored.launch.moved(Path(origin.path), here.state, is_running)
        return cls(path, home_id=origin.id or new_home_id(), **vars(stored))

    @property
    def identities(self) -> tuple[Identity, ...]:
        """Those of the proxies and the server."""
        return (*self.proxy.identities, self.run.identity) if self.run else self.proxy.identities

    def change(self, **values: object) -> None:
        """Sets these fields, and writes the file if that changes any."""
        if any(getattr(self, name) != value for name, value in values.items()):
            vars(self).update(values)
            self.save()

    def note_log(self, name: str) -> None:
        self.last_log = max(self.last_log, name)

    def save(self) -> Future[None]:
        """One thread writes the changes in order, so that a hung disk holds up only those who wait for it."""
        stored = {each.name: getattr(self, each.name) for each in fields(_Stored)}
        document = {"format": _FORMAT, **stored, "home": HomeIdentity(self.home_id, str(self.path.parent))}
        # Unlike msgspec's encoder, this one takes a path that is not UTF-8.
        data = json.dumps(msgspec.to_builtins(document, enc_hook=os.fspath), indent=1).encode()
        self.stored = self._writer.submit(self._store, data)
        return self.stored

    def _store(self, data: bytes) -> None:
        """A full disk must not stop the server, so a failure is only noted."""
        try:
            _write(self.path, data)
            self.problem = None
        except OSError as error:
            self.problem = (
                f"Cannot write {self.path} ({error.strerror}), so a new daemon may not find the server."
            )


def _origin(stored: _Stored, here: Path) -> HomeIdentity:
    """Format 1 does not say where its home is, but its builds lie in the home."""
    build = stored.launch.build if stored.launch else None
    return HomeIdentity(None, str(build.dir.parent.parent if build and not build.is_dev else here))


def _is_copy(here: Home, origin: HomeIdentity, run: RunningServer | None) -> bool:
    is_elsewhere = not is_same_folder(origin.path, here.state)
    # The server's open log settles it, even if the original has been moved to make room for the copy.
    is_in_doubt = run and (is_elsewhere or _inode(here.logs / run.log) != run.log_inode)
    if run and is_in_doubt and _is_running(run) and (logs := folder_of_open_log(run.identity.pid, run.log)):
        return not is_same_folder(logs, here.logs)
    return is_elsewhere and is_still_at(origin)


def _inode(path: Path) -> int | None:
    return attempt(lambda: path.stat().st_ino)


def _is_running(run: RunningServer) -> bool:
    return bool(attempt(lambda: ServerProcess.find(run.identity)))


def _write(path: Path, data: bytes) -> None:
    try:
        write_atomically(path, data)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not path.exists():
            raise
        # There is no room for a copy, but the file has its blocks. A kill cannot tear one small write.
        with open(path, "r+b", buffering=0) as file:
            if (file.write(data.ljust(path.stat().st_size)) or 0) < len(data):
                raise


def last_good_build(home: Home) -> Build | None:
    """The build that last proved itself, and that a failed update goes back to."""
    return BuildStore(home.builds).get(BuildHistory.read(home.build_history).current or "")


def build_that_would_run(home: Home, saved: SavedState) -> Build | None:
    """The running build, or else the last good one, the last one launched or the newest, in that order."""
    last_launched = saved.launch.build if saved.launch else None
    if last_launched and saved.run and ServerProcess.find(saved.run.identity):
        return last_launched
    return last_good_build(home) or last_launched or next(iter(BuildStore(home.builds).all()), None)
