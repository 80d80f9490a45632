"""Undoes what editors, terminals and mail programs do to a patch, where that can be done exactly."""

import email.policy
import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from ds4ctl.errors import BadInput
from ds4ctl.host.system import require_tool
from ds4ctl.text import encoding_of, one_line, without_colour

MOST_MAILS = 200
_GIT_SECONDS = 5
_HEADER_END = re.compile(r"(?:^|\r)(?:diff --git |\+\+\+ )[^\r\n]*(\r\n|\r|\n)", re.MULTILINE)
_ENCODED_MAIL = re.compile(
    r"^Content-(?:Transfer-Encoding: *(?:quoted-printable|base64)|Type: *multipart/)", re.M | re.I
)
# git would take the copy of a diff in a mail's HTML part for a second patch.
_HTML_PART = re.compile(r"^Content-Type: *text/html.*\n(?:(?!--[^-\s]|---+[^-\s]).*\n)*+", re.M | re.I)
_SUBJECT = re.compile(r"^Subject: (.*(?:\n[ \t].*)*)", re.MULTILINE)
_LONGEST_SUBJECT = 2000


def restore_text(data: bytes) -> str:
    """The patch as git wrote it. Empty for what is not text."""
    try:
        text = data.decode(encoding_of(data), "surrogateescape")
        if _ENCODED_MAIL.search(text):
            text = _decode_mails(text)
    except (UnicodeError, subprocess.SubprocessError):
        return ""
    if re.search(r"^\x1b\[[0-9;]*m(?:diff|---) ", text, re.MULTILINE):
        text = without_colour(text)
    return _with_gits_line_ends(text)


def subject_of(text: str) -> str:
    """The first mail's subject, without its `[PATCH 1/2]`."""
    if not (found := _SUBJECT.search(text)):
        return ""
    subject = found[1][:_LONGEST_SUBJECT].replace("\n", "")
    with suppress(ValueError):
        subject = str(email.policy.default.header_factory("Subject", subject))
    return one_line(re.sub(r"^\[[^\]]*\] *", "", subject)).strip()


def _decode_mails(text: str) -> str:
    """Each mail's subject and patch. The bytes stay in their character set, as with `git am`."""
    require_tool("git", os.environ)
    decoded: list[bytes] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        box = _HTML_PART.sub("Content-Type: text/plain\n\n\n", text).encode(errors="surrogateescape")
        _git(folder, box, "mailsplit", "-b", "-o.")
        if len(mails := sorted(folder.iterdir())) > MOST_MAILS:
            raise BadInput(f"That is more than {MOST_MAILS} mails, the limit for a patch file.", "Split it.")
        for mail in mails:
            headers = _git(folder, mail.read_bytes(), "mailinfo", "-n", "message", "patch")
            decoded += [headers, (folder / "patch").read_bytes()]
    parts = (_with_gits_line_ends(part.decode(errors="surrogateescape")) for part in decoded)
    return "".join(part.removesuffix("\n") + "\n" for part in parts)


def _git(folder: Path, data: bytes, *arguments: str) -> bytes:
    command = ["git", *arguments]
    return subprocess.check_output(
        command, cwd=folder, input=data, stderr=subprocess.DEVNULL, timeout=_GIT_SECONDS
    )


def _with_gits_line_ends(text: str) -> str:
    # git ends a header with LF, so any other ending there was put on every line by whatever saved the file.
    ending = _HEADER_END.search(text)
    return text.replace(ending[1], "\n") if ending else text
