"""Keeps other weights, payload formats, settings and homes out of a cache directory.

Each gets a folder of its own in the home. In a directory that the user named, the operator must agree to the
change. The old files then move to a subfolder, where the server does not look, until their owner is back.
"""

import os
import stat
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil

from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.cache.index import RECORD_FILE, DirectoryIndex
from ds4ctl.cache.kept import KEPT_FOLDER, Kept
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.ds4.flags import flag_value, working_directory
from ds4ctl.ds4.kv import CHECKPOINT_NAME, TEMPORARY_NAME, CacheFile
from ds4ctl.ds4.spare_links import files_with_spares, put_back
from ds4ctl.errors import Refused
from ds4ctl.home import Home
from ds4ctl.host.system import attempt
from ds4ctl.privacy import make_private
from ds4ctl.server.cache_mounts import remember_mount, unmounted_failure
from ds4ctl.server.cache_record import CacheRecord, Contents, read_record, write_record
from ds4ctl.server.home_identity import HomeIdentity, is_same_folder, is_still_at
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.state_file import SavedState
from ds4ctl.units import counted

_OWN_PREFIX = ".ds4ctl-"
_ASIDE = f"{_OWN_PREFIX}aside-"
_FROM_HOME = " from "
_HOW_TO_CONFIRM = (
    "Repeat the command with --yes (after a config edit: `ds4ctl restart --yes`), and its checkpoints are "
    "set aside until their owner returns. Or unset cache.dir, and each gets its own folder."
)
_HOW_TO_PART = "Give this node a cache.dir of its own, or unset it."
_locks: dict[str, threading.Lock] = {}


@dataclass(frozen=True)
class _Conflict:
    failure: Failure
    consents: tuple[str, ...] = ()
    """What --yes puts on record, of which the first clears this conflict. Empty if nothing does."""
    is_empty: bool = False
    """Whether the directory is this home's, and has nothing to set aside yet."""


class CacheOwnership:
    """One home's view of whose a cache directory is. Each method blocks."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._saved = SavedState.load(home.record)
        self._history = BuildHistory.read(home.build_history)

    def new_record(self, contents: Contents) -> CacheRecord:
        return CacheRecord(os.path.realpath(self._home.state), self._saved.home_id, contents)

    def record_of(self, directory: Path) -> CacheRecord | None:
        """The directory's own record, or else what the home knows of it, which is all that 0.1.0 kept."""
        if record := read_record(directory):
            return record
        is_aside = directory.name.startswith(_ASIDE) and self._named_as(directory.parent)
        if is_aside or is_same_folder(directory.parent, self._home.caches):
            contents = Contents.from_base_name(directory.name.removeprefix(_ASIDE))
        else:
            contents = Contents.from_base_name(self._named_as(directory))
        return self.new_record(contents) if contents else None

    def _named_as(self, directory: Path) -> str:
        owners = self._history.cache_owners
        return next((name for path, name in owners.items() if is_same_folder(path, directory)), "")

    def is_own(self, directory: Path, record: CacheRecord) -> bool:
        if is_same_folder(record.home, self._home.state):
            return True
        # A folder in the home was moved or copied with it. One that a link leads to was not.
        if Path(os.path.realpath(directory)).is_relative_to(os.path.realpath(self._home.state)):
            return True
        was_here = HomeIdentity(record.home_id, record.home)
        return record.home_id == self._saved.home_id and not is_still_at(was_here)

    def other_home(self, directory: Path) -> str | None:
        """The home that owns the directory, unless that is this one or has gone."""
        record = read_record(directory)
        if record and not self.is_own(directory, record) and is_still_at(HomeIdentity(None, record.home)):
            return record.home
        return None

    def named_directories(self) -> set[Path]:
        """Each `cache.dir` that this home has used."""
        return {Path(os.path.realpath(path)) for path in self._history.cache_owners}

    def folders(self) -> list[tuple[Path, CacheRecord]]:
        """This home's default folders, and its checkpoints that are set aside."""
        defaults = set(self._home.caches.glob("*-abi*"))
        found = [*defaults, *(a for path in self.named_directories() | defaults for a in asides(path))]
        records = [(path, self.record_of(path)) for path in sorted(set(found)) if _is_folder(path)]
        return [(path, record) for path, record in records if record and self.is_own(path, record)]

    def conflict(self, directory: Path, wanted: Contents) -> _Conflict | None:
        record, other = self.record_of(directory), self.other_home(directory)
        is_claimed = record and record == read_record(directory) and record.home_id == self._saved.home_id
        if (other or not is_claimed) and (pid := self._other_server(directory)):
            whose = f"the server of the home {other}" if other else "another server"
            reason = f"the cache in {directory} is in use by {whose} (pid {pid})"
            return _Conflict(Failure(Cause.CACHE_IN_USE, reason, _HOW_TO_PART, may_clear=True))
        if not record or not (other or record.contents.difference(wanted)):
            return None
        count = len(checkpoints(directory))
        held = f"the cache in {directory} ({counted(count, 'checkpoint')})"
        if other:
            failure = Failure(Cause.CACHE_IN_USE, f"{held} belongs to the home {other}", _HOW_TO_CONFIRM)
            return _Conflict(failure, (f"{wanted.name}{_FROM_HOME}{record.home_id}",))
        reason = f"{held} was written for {record.contents.difference(wanted)}, and mixing would poison it"
        # The old contents may take the directory back if the new ones fail.
        consents = wanted.name, record.contents.name
        is_empty = not count and not _is_folder(directory / KEPT_FOLDER)
        return _Conflict(Failure(Cause.CACHE_IN_USE, reason, _HOW_TO_CONFIRM), consents, is_empty)

    def has_consent(self, conflict: _Conflict) -> bool:
        return bool(conflict.consents) and conflict.consents[0] in self._history.confirmed

    def _other_server(self, directory: Path) -> int | None:
        if not os.path.isdir(directory):
            return None
        own = self._saved.run.identity.pid if self._saved.run else None
        for pid in attempt(psutil.pids) or ():
            if attempt(partial(_is_server_of, directory, pid, own)):
                return pid
        return None


def _is_server_of(directory: Path, pid: int, own_session: int | None) -> bool:
    process = psutil.Process(pid)
    command = process.cmdline()
    named = dict(pairwise(command)).get("--kv-disk-dir")
    # With --help, a build is only being asked about its flags.
    if not named or "--help" in command or os.getsid(pid) == own_session:
        return False
    return is_same_folder(os.path.join(process.cwd(), named), directory)


def check_takeover(home: Home, launch: LaunchSpec, confirmed: bool, is_imminent: bool = False) -> None:
    """Raises `Refused` if this launch would need the operator's consent, and does not have it.

    Another server in the directory counts only if the launch `is_imminent`, since it may stop before then.
    """
    directory, wanted, ownership = launch.flags.cache_dir, launch.cache_contents, CacheOwnership(home)
    if not (directory and wanted and (conflict := ownership.conflict(directory, wanted))):
        return
    # An empty directory needs consent too, since a running server saves a checkpoint as it stops.
    if ownership.has_consent(conflict) or not (conflict.consents or is_imminent):
        return
    if not (confirmed and conflict.consents):
        raise Refused(f"Refused: {conflict.failure.reason}.", conflict.failure.hint)
    with edit_history(home.build_history) as history:
        history.confirmed = list(conflict.consents)


@contextmanager
def alone_in(directory: Path) -> Iterator[bool]:
    """False while a call that timed out on a slow disk still works there.

    Nobody waits for the lock, since a caller that has given up would then move files under a later server.
    """
    lock = _locks.setdefault(str(directory), threading.Lock())
    is_alone = lock.acquire(blocking=False)
    try:
        yield is_alone
    finally:
        if is_alone:
            lock.release()


def claim_cache_dir(home: Home, launch: LaunchSpec) -> Failure | None:
    """Just before a launch, with no server running. Each step can be repeated after a crash."""
    hide_trace(launch)
    directory = launch.flags.cache_dir
    if not directory or launch.flags.is_worker:
        return None
    with alone_in(directory) as is_alone:
        if is_alone:
            return _claim(home, launch, directory)
    reason = f"an earlier start is still waiting for the disk of the cache directory {directory}"
    return Failure(Cause.CACHE_UNUSABLE, reason, "The server starts as soon as that disk answers.")


def _claim(home: Home, launch: LaunchSpec, directory: Path) -> Failure | None:
    wanted, ownership = launch.cache_contents, CacheOwnership(home)
    if not wanted:
        return None
    if failure := unmounted_failure(home, directory):
        return failure
    conflict, new = ownership.conflict(directory, wanted), ownership.new_record(wanted)
    if conflict and not conflict.is_empty and not ownership.has_consent(conflict):
        return conflict.failure
    # Later on, these would come back among the checkpoints of another model.
    for file in files_with_spares(directory):
        put_back(file)
    try:
        if conflict and not conflict.is_empty and (old := ownership.record_of(directory)):
            set_aside(directory, old)
        _record(directory, new)
        _note_claim(home, directory, wanted)
        bring_back(directory, new, ownership.record_of)
        hide_checkpoints(directory)
    except OSError as error:
        return Failure(Cause.CACHE_IN_USE, f"cannot move files in {directory}: {error.strerror}")
    return None


def set_aside(directory: Path, record: CacheRecord, names: Collection[str] | None = None) -> None:
    """Moves these checkpoints, or else all, to the subfolder that has this record."""
    aside = directory / f"{_ASIDE}{record.contents.name}-{record.home_id}"
    aside.mkdir(mode=0o700, exist_ok=True)
    write_record(aside, record)
    _move_checkpoints(directory, aside, names)


def bring_back(
    directory: Path, wanted: CacheRecord, record_of: Callable[[Path], CacheRecord | None] = read_record
) -> None:
    for aside in asides(directory):
        record = record_of(aside)
        if record and not record.contents.difference(wanted.contents) and _is_same_home(record, wanted):
            _move_checkpoints(aside, directory)
            remove_if_empty(aside)


def hide_checkpoints(directory: Path) -> None:
    """A server that was started by hand, or by an older ds4ctl, wrote files that anyone could read."""
    with suppress(OSError):
        names = {name for name in os.listdir(directory) if not name.startswith(_OWN_PREFIX)}
        written = {n for n in names if CHECKPOINT_NAME.fullmatch(n) or TEMPORARY_NAME.fullmatch(n)}
        for name in written:
            make_private(directory / name)
        # A folder with other things in it is the user's, as is one for all users, such as /tmp.
        if names == written and not directory.stat().st_mode & stat.S_ISVTX:
            make_private(directory.resolve())


def hide_trace(launch: LaunchSpec) -> None:
    """The server keeps the mode of a trace file that is there already."""
    if name := flag_value(launch.args, "--trace"):
        trace = os.path.realpath(working_directory(launch.args, launch.build.dir) / name)
        if os.path.isfile(trace):
            make_private(Path(trace))


def _is_same_home(one: CacheRecord, other: CacheRecord) -> bool:
    return one.home_id == other.home_id or is_same_folder(one.home, other.home)


def _record(directory: Path, record: CacheRecord) -> None:
    """A full or lost disk must not stop the server, unless it leaves a record that is wrong."""
    try:
        for folder in reversed([path for path in (directory, *directory.parents) if not path.exists()]):
            folder.mkdir(mode=0o700, exist_ok=True)
        write_record(directory, record)
    except OSError:
        if (old := read_record(directory)) and old.contents.difference(record.contents):
            raise


def _note_claim(home: Home, directory: Path, contents: Contents) -> None:
    remember_mount(home, directory)
    with edit_history(home.build_history) as history:
        if directory.parent != home.caches:
            history.cache_owners[str(directory)] = contents.base_name
        # Consent to take a directory from another home is for one time only.
        history.confirmed = [consent for consent in history.confirmed if _FROM_HOME not in consent]


def restore_cache_dir(home: Home, launch: LaunchSpec) -> bool:
    """Makes the directory again after a wipe. Returns whether it was gone."""
    directory, contents = launch.flags.cache_dir, launch.cache_contents
    if not directory or os.path.exists(directory / RECORD_FILE) or unmounted_failure(home, directory):
        return False
    was_gone = not os.path.lexists(directory)
    directory.mkdir(mode=0o700, exist_ok=True)
    if contents:
        write_record(directory, CacheOwnership(home).new_record(contents))
    return was_gone


def remove_if_empty(folder: Path) -> None:
    """The record stays for as long as anything else does."""
    with suppress(OSError):
        if set(os.listdir(folder)) <= {RECORD_FILE}:
            (folder / RECORD_FILE).unlink(missing_ok=True)
            folder.rmdir()


def _is_folder(path: Path) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def asides(directory: Path) -> list[Path]:
    return [path for path in directory.glob(f"{_ASIDE}*") if _is_folder(path)]


def checkpoints(directory: Path) -> dict[str, CacheFile]:
    index = DirectoryIndex(directory)
    index.rescan()
    return {name: file for name, file in index.files.items() if file.valid and not file.is_agents}


def _move_checkpoints(source: Path, target: Path, names: Collection[str] | None = None) -> None:
    """The kept ones go along. A file of the same name is replaced only if it is a checkpoint too."""
    for folder in (Path(KEPT_FOLDER), Path()):
        if folder.name and not Kept(source).files():
            continue
        (target / folder).mkdir(mode=0o700, exist_ok=True)
        taken = set(os.listdir(target / folder)) - set(checkpoints(target / folder))
        for name in set(checkpoints(source / folder)) - taken:
            if names is None or name in names:
                os.replace(source / folder / name, target / folder / name)
    with suppress(OSError):
        (source / KEPT_FOLDER).rmdir()
