"""Undoes what editors, terminals and mail programs do to a patch, where that can be done exactly."""

import email
import email.policy
import re
from contextlib import suppress

from ds4ctl.text import encoding_of, one_line, without_colour

_HEADER_END = re.compile(r"(?:^|\r)(?:diff --git |\+\+\+ )[^\r\n]*(\r\n|\r|\n)", re.MULTILINE)
_ENCODED_MAIL = re.compile(
    r"^Content-(?:Transfer-Encoding: *(?:quoted-printable|base64)|Type: *multipart/)", re.M | re.I
)
_NEXT_MAIL = re.compile(r"^From \S+ .*[0-9]:[0-9]{2}.* [0-9]{4}\r?\n", re.MULTILINE)
_SUBJECT = re.compile(r"^Subject: (.*(?:\n[ \t].*)*)", re.MULTILINE)
_LONGEST_SUBJECT = 2000


def restore_text(data: bytes) -> str:
    """The patch as git wrote it. Empty for what is not text."""
    try:
        text = data.decode(encoding_of(data), "surrogateescape")
        if _ENCODED_MAIL.search(text):
            text = "".join(map(_decode_mail, _NEXT_MAIL.split(text)))
    except (UnicodeError, RecursionError):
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


def _decode_mail(text: str) -> str:
    """Its subject, body and attachments. The bytes stay in their character set, as with `git am`."""
    mail = email.message_from_bytes(text.replace("\r\n", "\n").encode(errors="surrogateescape"))
    parts = [part.get_payload(decode=True) for part in mail.walk() if part.get_content_type() != "text/html"]
    texts = [part.decode(errors="surrogateescape") for part in parts if isinstance(part, bytes)]
    subject = [found[0]] if (found := _SUBJECT.search(text.replace("\r\n", "\n"))) else []
    return "".join(_with_gits_line_ends(each).removesuffix("\n") + "\n" for each in (*subject, *texts))


def _with_gits_line_ends(text: str) -> str:
    # git ends a header with LF, so any other ending there was put on every line by whatever saved the file.
    ending = _HEADER_END.search(text)
    return text.replace(ending[1], "\n") if ending else text
