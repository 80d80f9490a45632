"""A report to paste in public. Log lines are rebuilt from their numbers, and free text is scrubbed."""

import getpass
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from ds4ctl import __version__
from ds4ctl.api.findings import Finding
from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import BINARY, Build
from ds4ctl.text import one_line
from ds4ctl.units import format_duration

_HIDDEN = "[hidden]"
_URL = re.compile(r"\b[a-z][a-z0-9+.-]*://\S+|\S+@\S+")
# A folder's name may hold spaces, so a path runs on to the next field or the reason.
_PATH = re.compile(r"(?:(?<![\w/])[~.]*/|\b[A-Z]:\\|(?<!\S)(?!t/s\b|\d+/\d+\b)[^\s/]+/).*?(?=: | \w+=| \(|$)")
_PUBLIC_FILE_NAME = re.compile(r"(?<=[/\\])(?:[0-9a-f]{40}\.kv\S*|ds4-session-payload\S*)$")
_SECRET = re.compile(r"(?i)\b(\w*(?:key|secret|password|token(?!s))\w*[=:] ?|bearer )\S+")
_BARE_SECRET = re.compile(r"\b(?:sk-|hf_|gh[a-z]_|github_pat_|xox[a-z]-|AKIA|eyJ)[\w.-]{12,}")
_ADDRESS = re.compile(
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b|(?i:[\da-f:]*::[\da-f:]+|\b(?:[\da-f]{1,4}:){7}[\da-f]{1,4}\b)"
    r"|\b[A-Za-z][\w.-]*(?:\.(?:local|lan|home|internal|com|net|org|io)\b|(?=:\d{4,5}(?![\w:])))"
)
# A relative path has no slash, so it is recognized by the words before it.
_NAMED_PLACE = re.compile(r"(KV cache directory |kv cache load failed (?![0-9a-f]{12}: )).*(?=: )")
_FLAG = re.compile(r"--?[a-z][a-z-]{0,60}")
_SECRET_FLAG = re.compile(r"key|secret|pass|auth|token(?!s)")
_HARMLESS_VALUE = re.compile(
    r"\d{1,9}(?:[.:,]\d{1,9})?[A-Za-z]{0,3}|metal|cuda|rocm|cpu|worker|coordinator|auto"
    r"|127\.0\.0\.1|0\.0\.0\.0|localhost"
)
# A user or host with one of these names identifies nobody, and a report needs these words.
_COMMON_NAMES = {"root", "user", "ds4", "server", "localhost", "cache", "metal", "cuda", "spark"}


def scrub(text: str) -> str:
    def path(match: re.Match[str]) -> str:
        name = _PUBLIC_FILE_NAME.search(match[0])
        return f"[path]/{name[0]}" if name else "[path]"

    text = _PATH.sub(path, _URL.sub(_HIDDEN, _NAMED_PLACE.sub(r"\1[path]", one_line(text))))
    text = _BARE_SECRET.sub(_HIDDEN, _ADDRESS.sub(_HIDDEN, text))
    return _without_names(_SECRET.sub(rf"\1{_HIDDEN}", text))


def _without_names(text: str) -> str:
    names = {socket.gethostname().partition(".")[0]}
    with suppress(KeyError, OSError):
        names.add(getpass.getuser())
    for name in names - _COMMON_NAMES - {""}:
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", _HIDDEN, text)
    return text


def public_flags(args: Sequence[str]) -> str:
    """Keeps the flags, and hides their values except for numbers, known words and a model's file name."""
    words, flag = [], ""
    for arg in args:
        if _FLAG.fullmatch(arg):
            words.append(flag := arg)
        elif _HARMLESS_VALUE.fullmatch(arg) and not _SECRET_FLAG.search(flag):
            words.append(arg)
        elif arg.endswith(".gguf") and flag in ("-m", "--model", "--mtp", "--mtp-model"):
            words.append(_without_names(arg.rpartition("/")[2]))
        else:
            words.append(_HIDDEN)
    return " ".join(words)


def code_facts(build: Build, history: BuildHistory) -> list[tuple[str, str | None]]:
    """What the code is besides its commit. Upstream cannot judge a report without that."""
    if build.is_packaged:
        return [("Program", f"{_without_names(build.program)}, from a package")]
    patches = (f"{_without_names(patch.name)}@{patch.id} ({patch.state})" for patch in build.patches)
    edits = f"yes ({build.edits})" if build.edits else "none"
    facts: list[tuple[str, str | None]] = [
        ("Pinned by", _without_names(history.pinned_by.get(build.commit or "", ""))),
        ("Patches", ", ".join(patches) or "none"),
        ("Local edits", f"{edits}, in a dev tree" if build.is_dev else edits),
    ]
    if build.program != BINARY:
        facts.append(("Program", _without_names(build.program)))
    return facts


def as_markdown(facts: Sequence[tuple[str, str | None]], findings: Sequence[Finding], verdict: str) -> str:
    """The caller must have scrubbed `facts`. `verdict` is printed if there are no findings."""
    lines = ["## ds4-server report", "", "| | |", "|---|---|"]
    for label, value in (*facts, ("ds4ctl", __version__)):
        cell = one_line(value or "n/a").replace("`", "'").replace("|", "\\|")
        lines.append(f"| {label} | `{cell}` |")
    for finding in findings:
        cost = f" ({format_duration(finding.seconds_lost)} lost)" if finding.seconds_lost else ""
        evidence = [scrub(line).replace("`", "'") for line in finding.evidence]
        # A summary may quote the server's message.
        summary = scrub(finding.summary)
        lines += ["", f"### {finding.id}{cost}", "", summary, "", "```text", *evidence, "```"]
        lines += ["", f"Remedy: {finding.remedy}"]
    return "\n".join(lines if findings else [*lines, "", verdict])
