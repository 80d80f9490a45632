"""The status of a server that someone else runs, as far as its log and its cache directory show it."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ds4ctl.api.status import ContextFill, ServerInfo, Status
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.snapshot import IndexSnapshot
from ds4ctl.cache.target import CacheTarget
from ds4ctl.doctor.pipeline import LogAnalysis
from ds4ctl.ds4.log import records
from ds4ctl.ds4.log.parser import LogParser
from ds4ctl.ds4.log.reader import last_lines

# After its shutdown line the server logs only a save and its evictions, so this many lines reach that line.
_STATE_LINES = 100
_STATES = ((records.ShuttingDown, "stopped"), (records.Loaded, "starting"), (records.Listening, "serving"))


@dataclass(frozen=True, kw_only=True)
class StatusSnapshot(IndexSnapshot):
    """The status is part of the snapshot, so that a change in the status alone is published too."""

    status: Status


class StandaloneIndexer(Indexer):
    def __init__(self, directory: Path | None, log: Path | None) -> None:
        logs = [log] if log else []
        super().__init__(None, logs.copy, CacheTarget(directory), LogAnalysis(), scan=False)
        self._server_log = log
        self._log_version: tuple[int, int, int] | None = None
        self._logged_state: str | None = None

    def snapshot(self) -> StatusSnapshot:
        snapshot = super().snapshot()
        return StatusSnapshot(**vars(snapshot), status=self._status(snapshot))

    def _status(self, snapshot: IndexSnapshot) -> Status:
        cache, log, warnings = snapshot.cache, self._server_log, []
        if error := self.index.error:
            warnings.append(_cannot_read(self.index.directory, error))
        if self.index.directory is None or error:
            cache = replace(cache, entries=None, bytes=None, ignored_files=None, ignored_bytes=None)
        if log is None:
            server = ServerInfo("unknown", "add --log FILE to see it")
            return Status(server=server, cache=replace(cache, excursions=None), warnings=warnings)
        try:
            self._read_state(log)
        except OSError as log_error:
            warnings.append(_cannot_read(log, log_error))
        banner = snapshot.banner
        state = self._logged_state or ("serving" if banner.url else "unknown")
        reason = "its log does not say" if state == "unknown" else "as its log last said"
        return Status(
            server=ServerInfo(state, reason, url=banner.url, backend=banner.backend),
            context=ContextFill(0 if state == "stopped" else snapshot.context_tokens, banner.ctx),
            cache=cache,
            totals=snapshot.totals,
            requests=[] if state == "stopped" else snapshot.requests,
            findings=snapshot.findings,
            warnings=warnings,
        )

    def _read_state(self, log: Path) -> None:
        stat = log.stat()
        version = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        if version == self._log_version:
            return
        self._log_version, state = version, None
        for record in LogParser(stat.st_mtime).parse(last_lines(log, _STATE_LINES)):
            # A server that is shutting down still finishes its requests, so their lines leave it stopped.
            if isinstance(record, records.RequestLine) and state != "stopped":
                state = "serving"
            state = next((name for kind, name in _STATES if isinstance(record, kind)), state)
        self._logged_state = state


def _cannot_read(path: Path | None, error: OSError) -> str:
    return f"Cannot read {path}: {error.strerror}. Still watching for it."
