"""node.json: what a new daemon needs to take over. It is outside the database, which can then be lost."""

import errno
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ds4ctl.errors import Failed
from ds4ctl.files import write_atomically
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.process import Identity
from ds4ctl.shapes import fits, read_json

_FORMAT = 1


@dataclass(frozen=True)
class RunningServer:
    """A server process that has not been seen to exit."""

    identity: Identity
    log: str
    started_at: float
    answered: bool = False
    stopping: bool = False
    log_inode: int | None = None


@dataclass
class SavedState:
    path: Path
    wanted: bool = True
    """False after an operator's `stop`."""
    restarts: int = 0
    run: RunningServer | None = None
    launch: LaunchSpec | None = None
    """Of the current run, or else the last."""
    last_log: str = ""
    """Its number is never used again, even if the logs are deleted: the ledger reads only later ones."""
    problem: str | None = None

    @classmethod
    def load(cls, path: Path) -> "SavedState":
        try:
            saved = read_json(path)
            if saved["format"] > _FORMAT:
                raise Failed(f"{path} is from a newer ds4ctl.", "Upgrade ds4ctl.")
            record = cls._from_json(path, saved)
            if not fits(record, cls) or (record.launch and "server.args" not in record.launch.settings):
                raise ValueError("a field is missing or of the wrong type")
            return record
        except (FileNotFoundError, NotADirectoryError):
            return cls(path)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            return cls(path, problem=f"{path} was damaged ({cause}), so a running server cannot be adopted.")

    @classmethod
    def _from_json(cls, path: Path, saved: dict[str, Any]) -> "SavedState":
        run = saved["run"]
        return cls(
            path,
            wanted=saved["wanted"],
            restarts=saved["restarts"],
            run=run and RunningServer(**{**run, "identity": Identity(**run["identity"])}),
            launch=saved["launch"] and LaunchSpec.from_json(saved["launch"]),
            last_log=saved.get("last_log", ""),
        )

    def set_wanted(self, wanted: bool) -> None:
        self.wanted = wanted
        self.save()

    def set_restarts(self, restarts: int) -> None:
        """The count is written with the next change."""
        self.restarts = restarts

    def note_log(self, name: str) -> None:
        self.last_log = max(self.last_log, name)

    def begin_run(self, run: RunningServer, launch: LaunchSpec) -> None:
        self.run, self.launch = run, launch
        self.note_log(run.log)
        self.save()

    def mark_answered(self, command: list[str] | None) -> None:
        assert self.run
        self.run = replace(self.run, answered=True, identity=replace(self.run.identity, command=command))
        self.save()

    def mark_stopping(self) -> None:
        assert self.run
        self.run = replace(self.run, stopping=True)
        self.save()

    def end_run(self) -> None:
        self.run = None
        self.save()

    def save(self) -> None:
        """A full disk must not stop the server, so a failure is only noted."""
        saved = {
            "format": _FORMAT,
            "wanted": self.wanted,
            "restarts": self.restarts,
            "run": self.run and asdict(self.run),
            "launch": self.launch and self.launch.to_json(),
            "last_log": self.last_log,
        }
        try:
            _write(self.path, json.dumps(saved, indent=1).encode())
            self.problem = None
        except OSError as error:
            self.problem = (
                f"Cannot write {self.path} ({error.strerror}), so a new daemon may not find the server."
            )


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
