"""Keeps from a server the checkpoints that it should not see. Each function blocks.

Those are the operator's during an answer check, those of a build that failed, and those in a newer payload
format than the build reads. ds4 would pick one of the last kind, fail to load it, and never replace it.
"""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from ds4ctl.build.history import BuildHistory, edit_history
from ds4ctl.ds4 import kv
from ds4ctl.ds4.payload import payload_version
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import CacheOwnership, asides, bring_back, checkpoints, set_aside
from ds4ctl.server.cache_record import CacheRecord, read_record
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.state_file import SavedState

CHECK_MARK = "[ds4ctl answer check]"
"""Every long prompt of the check begins with this, which proves that a checkpoint is the check's own."""
LONGEST_GREETING = 32
"""In tokens. A greeting has no mark, and is saved only if `--kv-cache-min-tokens` is very low."""
_LONGEST_OPENING = 200
_LONGEST_OWN_TEXT = 8192
_VERSION = "payload version"


def begin_check(launch: LaunchSpec) -> None:
    if (directory := launch.flags.cache_dir) and (record := read_record(directory)):
        set_aside(directory, record)


def is_in_check(launch: LaunchSpec) -> bool:
    """Whether the directory's own checkpoints are set aside."""
    directory = launch.flags.cache_dir
    record = directory and read_record(directory)
    return bool(directory and record and record in map(read_record, asides(directory)))


def end_check(home: Home, launch: LaunchSpec) -> None:
    """It can be repeated, so it also clears up after a daemon that died during a check."""
    if (directory := launch.flags.cache_dir) and (record := read_record(directory)):
        contents = launch.cache_contents
        if (
            not contents
            or record.contents.difference(contents)
            or not CacheOwnership(home).is_own(directory, record)
        ):
            return
        _note_version(home, launch, directory)
        had_no_client = launch.is_proxied and is_in_check(launch)
        for name, file in checkpoints(directory).items():
            is_greeting = had_no_client and file.header and file.header.tokens <= LONGEST_GREETING
            if is_greeting or _is_of_a_check(directory / name, file):
                (directory / name).unlink(missing_ok=True)
        bring_back(directory, record)


def _is_of_a_check(path: Path, file: kv.CacheFile) -> bool:
    """Only the template's markers may come before the mark, or the template's text about tools."""
    with suppress(OSError, ValueError), kv.opened(path) as descriptor:
        assert file.header
        text = next(kv.text_blocks(descriptor, file.header, _LONGEST_OWN_TEXT), b"")
        before, mark, _ = text.partition(CHECK_MARK.encode())
        is_about_the_tool = b"get_weather" in before and file.header.text_bytes < _LONGEST_OWN_TEXT
        return bool(mark) and (len(before) < _LONGEST_OPENING or is_about_the_tool)
    return False


def set_aside_written_by(launch: LaunchSpec, since: float) -> None:
    """Only a server without the proxy can have saved a client's conversation during its trial."""
    if (directory := launch.flags.cache_dir) and (record := read_record(directory)):
        files = checkpoints(directory).values()
        # A hit changes a file's time too, and the header's time is in whole seconds.
        written = {
            file.name
            for file in files
            if file.header and file.header.created_at >= int(since) and file.modified_ns > since * 1e9
        }
        if written:
            set_aside(directory, _tagged(record, "build", launch.build.id), written)


def sort_for(home: Home, launch: LaunchSpec) -> None:
    """Just before a launch, once the directory is claimed."""
    if not ((directory := launch.flags.cache_dir) and (record := read_record(directory))):
        return
    with suppress(OSError):
        if last := SavedState.load(home.record).launch:
            end_check(home, last)
        readable = BuildHistory.read(home.build_history).payload_versions.get(_key(launch))
        for aside in map(read_record, asides(directory)):
            version = ((aside and aside.contents.settings) or {}).get(_VERSION, "")
            if version.isdecimal() and (readable is None or int(version) <= readable):
                bring_back(directory, _tagged(record, _VERSION, version))
        versions = _versions(directory) if readable else {}
        for newer in {version for version in versions.values() if readable and version > readable}:
            names = {name for name in versions if versions[name] == newer}
            set_aside(directory, _tagged(record, _VERSION, str(newer)), names)


def _note_version(home: Home, launch: LaunchSpec, directory: Path) -> None:
    """The newest checkpoint shows which format the build writes, which no header or log line says."""
    files = checkpoints(directory).values()
    newest = max(
        files, key=lambda file: (file.header and file.header.created_at, file.modified_ns), default=None
    )
    if newest and launch.build.is_kept and (version := payload_version(directory, newest)):
        with edit_history(home.build_history) as history:
            history.note_payload_version(_key(launch), version)


def _versions(directory: Path) -> dict[str, int]:
    return {name: payload_version(directory, file) or 0 for name, file in checkpoints(directory).items()}


def _key(launch: LaunchSpec) -> str:
    return f"{launch.build.id} {(launch.weights or '')[:16]}"


def _tagged(record: CacheRecord, name: str, value: str) -> CacheRecord:
    """No launch has such a setting, so only this module brings the files back."""
    contents = replace(record.contents, settings={**(record.contents.settings or {}), name: value})
    return replace(record, contents=contents)
