"""Downloading a file so that it can be resumed, and has its final name only once it is whole and checked."""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

from ds4ctl.ds4.gguf import TruncatedModel, find_model_problem
from ds4ctl.errors import Failed, Refused
from ds4ctl.files import flush_to_disk, take_lock
from ds4ctl.models.hub import HubFile, LinkBroken, Part, Patience, read_range
from ds4ctl.models.ownership import mark_as_download
from ds4ctl.units import MIB, format_size

Progress = Callable[[int], None]
"""Is told of each stretch of bytes that has been downloaded, or checked on the disk."""

_RESUME = "Run the same command again, and the download goes on from there."


def partial_path(file: HubFile, folder: Path) -> Path:
    """The name holds the checksums, so that a download never goes on with other weights."""
    version = hashlib.sha256(repr([(part.size, part.checksum) for part in file.parts]).encode())
    return folder / f"{file.name}.{version.hexdigest()[:8]}.partial"


def can_verify(file: HubFile) -> bool:
    return all(_new_hash(part) for part in file.parts)


def check_space(files: Sequence[HubFile], folder: Path) -> None:
    missing = [file for file in files if not os.path.lexists(folder / file.name)]
    partials = [partial_path(file, folder) for file in missing]
    needed = sum(file.size for file in missing) - sum(p.stat().st_size for p in partials if p.exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise Refused(
            f"The download needs {format_size(needed)} of disk space, and {folder} has {format_size(free)}.",
            "Make room, or name another disk with `ds4ctl model pull --dir` or DS4_GGUF_DIR.",
        )


def verify_existing(file: HubFile, path: Path, progress: Progress) -> None:
    with path.open("rb") as stream:
        is_same = os.fstat(stream.fileno()).st_size == file.size
        if is_same and all(_has_checksum(part, stream, progress) for part in file.parts):
            return
    raise Refused(
        f"{path} exists, and is not the file that the hub has under that name.",
        "ds4ctl never replaces a model. Move it away, or name another folder with --dir.",
    )


def download(file: HubFile, folder: Path, progress: Progress, patience: Patience) -> None:
    """The parts go one after another into one file, so that joining them takes no more disk."""
    partial, final = partial_path(file, folder), folder / file.name
    with partial.open("a+b") as stream:
        if not take_lock(stream.fileno()):
            raise Refused(f"Another ds4ctl is downloading {file.name}.", "Wait for it to finish.")
        mark_as_download(partial, is_whole=False)
        stream.seek(0)
        try:
            for part in file.parts:
                start = stream.tell()
                if not _has_checksum(part, stream, progress, patience):
                    stream.truncate(start)
                    raise Failed(
                        f"What was downloaded of {file.name} does not have the hub's checksum.",
                        "The damaged part has been dropped. Run the same command again.",
                    )
            stream.truncate(file.size)
            flush_to_disk(stream.fileno())
        except OSError as error:
            raise Failed(f"Cannot write {partial}: {error.strerror}.", _RESUME) from None
        if len(file.parts) > 1 and isinstance(find_model_problem(partial), TruncatedModel):
            raise Failed(
                f"The hub lacks a part of {file.name}.", "It may still be uploading. Try again later."
            )
        if os.path.lexists(final):
            raise Refused(f"{final} appeared during the download, and stays.", f"The download is {partial}.")
        mark_as_download(partial, is_whole=True)
        partial.rename(final)


def _new_hash(part: Part) -> "hashlib._Hash | None":
    if len(part.checksum) == 40:
        return hashlib.sha1(b"blob %d\0" % part.size)
    return hashlib.sha256() if len(part.checksum) == 64 else None


def _has_checksum(part: Part, stream: BinaryIO, progress: Progress, patience: Patience | None = None) -> bool:
    """Reads the part at the stream's position. With `patience`, what is missing of it is downloaded."""
    digest, done = _new_hash(part), 0

    def count(chunk: bytes) -> None:
        nonlocal done
        if digest:
            digest.update(chunk)
        done += len(chunk)
        progress(len(chunk))

    while chunk := stream.read(min(4 * MIB, part.size - done)):
        count(chunk)
    while patience and done < part.size:
        before, failure = done, LinkBroken("The hub sent nothing.", "")
        try:
            for chunk in read_range(part, done):
                stream.write(chunk)
                count(chunk)
        except LinkBroken as error:
            failure = error
        if done > before:
            patience.note_progress()
            continue
        try:
            patience.pause_after(failure)
        except LinkBroken:
            raise Failed(f"{failure.message} {format_size(stream.tell())} is kept.", _RESUME) from None
    return not digest or digest.hexdigest() == part.checksum.lower()
