"""Asking the Hugging Face hub about files, and reading them from any offset.

huggingface_hub's own download throws a half file away, and a model takes hours. So that library supplies the
addresses, the token, the checksums and the HTTP client, and the ranges are asked for here.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ds4ctl.errors import BadInput, Failed
from ds4ctl.text import one_line
from ds4ctl.units import GIB, format_duration

MOST_PARTS = 99
_SHARD = re.compile(r"(.*)-\d{5}-of-(000\d\d)\.gguf")
# The hub does not serve a very large file in one reply.
_RANGE_BYTES = GIB
_LISTED_FILES = 50
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# Storage answers 403 to an address that has gone stale. Each range asks the hub for a new address.
_GONE_STATUSES = (401, 404)
PATIENCE_SECONDS = 3600
_LONGEST_PAUSE_SECONDS = 30


class LinkBroken(Failed):
    """Trying again may help."""

    def __init__(self, message: str, hint: str, asked_wait: int | None = None) -> None:
        super().__init__(message, hint)
        self.asked_wait = asked_wait
        """The seconds that the hub asked for, 0 if it named none, and None if it did not answer."""


class Patience:
    """Pauses between tries, for longer each time, until an outage has lasted too long."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._waited = 0.0

    def note_progress(self) -> None:
        self._waited = 0

    def pause_after(self, error: LinkBroken) -> None:
        """Raises the error if the time is up."""
        if self._waited >= PATIENCE_SECONDS:
            raise error
        seconds = min(max(self._waited, 1), _LONGEST_PAUSE_SECONDS)
        seconds = min(max(seconds, error.asked_wait or 0), PATIENCE_SECONDS)
        self._report(f"{error.message} Trying again in {format_duration(seconds)}.")
        time.sleep(seconds)
        self._waited += seconds


@dataclass(frozen=True)
class Part:
    """One file on the hub."""

    url: str
    size: int
    checksum: str
    """A SHA-256 for a large file, and git's hash for a small one."""


@dataclass(frozen=True)
class HubFile:
    """One file on this machine, once its parts are joined."""

    name: str
    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def find_files(repo: str, path: str, least_parts: int, patience: Patience) -> list[HubFile]:
    """The file, or all the shards that it is one of. The first comes last, as it stands for them all."""
    _check_environment()
    paths = [path]
    if shard := _SHARD.fullmatch(path):
        paths = [f"{shard[1]}-{n:05}-of-{shard[2]}.gguf" for n in range(int(shard[2]), 0, -1)] or paths
    files: list[HubFile] = []
    while len(files) < len(paths):
        each = paths[len(files)]
        try:
            with _explained(repo):
                files.append(HubFile(PurePosixPath(each).name, _find_parts(repo, each, least_parts)))
        except LinkBroken as error:
            # Somebody is still watching, and is better told at once that the machine is offline.
            if error.asked_wait is None:
                raise
            patience.pause_after(error)
    return files


def _check_environment() -> None:
    if not (hub.get_token() or "").isascii():
        raise BadInput(
            "The hub's token holds a character that is not ASCII, such as a curly quote.",
            "Correct HF_TOKEN, or log in again.",
        )
    try:
        hub.get_session()
    except (ImportError, ValueError, httpx2.InvalidURL):
        # The library's message can quote the proxy's address, which may hold a password.
        raise BadInput(
            "The web proxy in ALL_PROXY, HTTPS_PROXY or HTTP_PROXY cannot be used.",
            "Give an http:// address. For socks5://, install the package socksio beside ds4ctl.",
        ) from None


def _find_parts(repo: str, path: str, least_parts: int) -> tuple[Part, ...]:
    if whole := _find_part(repo, path):
        return (whole,)
    parts: list[Part] = []
    while part := _find_part(repo, f"{path}.part{len(parts) + 1}"):
        parts.append(part)
        if len(parts) > MOST_PARTS:
            raise BadInput(f"{path} has over {MOST_PARTS} parts.", "Download it with the `hf` command.")
    if len(parts) < max(least_parts, 2):
        missing = f"{path}.part{len(parts) + 1}" if parts else path
        raise Failed(f"{repo} has no file {missing}.", _what_is_there(repo))
    return tuple(parts)


def _find_part(repo: str, path: str) -> Part | None:
    try:
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repo, path))
    except errors.HfHubHTTPError as error:
        if error.response.status_code == 404 and not isinstance(error, errors.RepositoryNotFoundError):
            return None
        raise
    # A network's login page answers every address, and must not be saved as the model.
    if found.size is None or not found.commit_hash:
        raise Failed(
            f"What answers at {constants.ENDPOINT} is not a hub: it gave no size or commit for {path}.",
            "Check HF_ENDPOINT, and whether the network wants you to log in.",
        )
    # With the commit in the address, an upload during the download changes nothing.
    return Part(hub.hf_hub_url(repo, path, revision=found.commit_hash), found.size, found.etag or "")


def _what_is_there(repo: str) -> str:
    try:
        files = sorted(hub.HfApi().list_repo_files(repo))
    except (httpx2.HTTPError, OSError, ValueError, LookupError, TypeError):
        return f"The hub did not list its files. Look at {constants.ENDPOINT}/{repo}."
    models = [file for file in files if ".gguf" in file] or files
    lines = [f"  {repo}/{one_line(file)}" for file in models[:_LISTED_FILES]]
    if len(models) > _LISTED_FILES:
        lines.append(f"  and {len(models) - _LISTED_FILES} more")
    return "\n".join(["Give one of these to `ds4ctl model pull`:", *lines]) if lines else "It has no files."


def read_range(part: Part, start: int) -> Iterator[bytes]:
    """Some of the bytes from `start` on, and never more than the file has."""
    end = min(start + _RANGE_BYTES, part.size)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _explained(part.url, is_found=True),
        hub.get_session().stream(
            "GET", part.url, headers=headers, timeout=timeout, follow_redirects=True
        ) as reply,
    ):
        hub.hf_raise_for_status(reply)
        position = _start_of(reply, part, start)
        for chunk in reply.iter_bytes():
            yield chunk[max(start - position, 0) : part.size - position]
            position += len(chunk)
            if position >= part.size:
                return


def _start_of(reply: httpx2.Response, part: Part, asked: int) -> int:
    """Where in the file the reply begins. A network's login page must not be taken for a piece of it."""
    headers = reply.headers
    if "html" not in headers.get("Content-Type", "") or part.url.endswith(".html"):
        # A mirror may ignore the range, and send the whole file.
        if reply.status_code == 200 and headers.get("Content-Length") == str(part.size):
            return 0
        span = headers.get("Content-Range")
        if reply.status_code == 206 and (
            not span or re.fullmatch(rf"bytes {asked}-\d+/({part.size}|\*)", span)
        ):
            return asked
    raise LinkBroken("Something other than the file came, as when a network wants you to log in.", "")


def _asked_wait(headers: httpx2.Headers) -> int:
    """The hub's own header is `RateLimit: "api";r=0;t=55`, and other hosts send `Retry-After`."""
    found = re.search(r"\br=0\s*;\s*t=(\d{1,9})", headers.get("RateLimit", ""))
    found = found or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return int(found[1]) if found else 0


@contextmanager
def _explained(subject: str, is_found: bool = False) -> Iterator[None]:
    log_in = "If it is private or gated, accept its terms on the hub, and set HF_TOKEN."
    try:
        yield
    except errors.HFValidationError:
        raise BadInput(f"{subject} is not a repository's name.", "Write it as OWNER/NAME/FILE.") from None
    except errors.OfflineModeIsEnabled:
        raise Failed("HF_HUB_OFFLINE is set, so nothing can be downloaded.", "Unset it.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in _BUSY_STATUSES or (is_found and status not in _GONE_STATUSES):
            wait = _asked_wait(error.response.headers)
            raise LinkBroken(f"The hub answered HTTP {status}.", "Try again later.", wait) from None
        raise Failed(
            f"The hub does not offer {subject} (HTTP {status}).", f"Check the name. {log_in}"
        ) from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        cause = one_line(str(error)).rstrip(".") or type(error).__name__
        raise LinkBroken(f"The link to {constants.ENDPOINT} failed: {cause}.", "Check the network.") from None
