"""Prompt text, read from the files only when the operator asks for it. These functions block."""

import re
from collections.abc import Sequence
from pathlib import Path

from textual.content import Content

from ds4ctl.ds4.families import all_families
from ds4ctl.prompt.checkpoint_texts import checkpoint_text, read_text
from ds4ctl.queries.recent_misses import CheckpointDiff, diff_checkpoints
from ds4ctl.text import plain
from ds4ctl.tui.wording import ACCENT, BAD, GOOD, SHORT_NAME, fields, lines, words

_SHOWN_START_BYTES, _SHOWN_END_BYTES = 2000, 4000
_SEARCHED_BYTES, _FIRST_LINE_BYTES = 2**19, 200
# Clients put notes of their own, in tags, before what the user typed.
_CLIENT_NOTE = re.compile(rb"\s*(?:# AGENTS\.md [^\n]*\s*)?<([\w -]+)>.*?</\1>", re.DOTALL)
_MARKER = re.compile(r"<[|｜].*?[|｜]>")


def _as_text(data: bytes) -> Content:
    return Content(plain(data.decode(errors="replace").replace("\x1b", "␛")).expandtabs(4))


def excerpt(path: Path) -> Content:
    """The start says whose conversation it is, and the end how far it got."""
    text = checkpoint_text(path)
    if (left_out := len(text) - _SHOWN_START_BYTES - _SHOWN_END_BYTES) <= 0:
        return _as_text(text)
    start, end = text[:_SHOWN_START_BYTES], text[-_SHOWN_END_BYTES:]
    command = f"ds4ctl cache show {path.name[:SHORT_NAME]} --show-text"
    gap = f"··· {left_out:,} bytes left out; `{command}` has them ···"
    return lines(_as_text(start), words(""), words(gap, f"bold {ACCENT}"), words(""), _as_text(end))


def first_line(text: bytes) -> str:
    """What the user first typed, or else how the prompt starts."""
    markers = {family.markers.user for family in all_families()}
    start, *turns = re.split(b"|".join(map(re.escape, markers)), text)
    for turn in turns:
        at = 0
        while note := _CLIENT_NOTE.match(turn, at):
            at = note.end()
        typed = _MARKER.split(turn[at:].lstrip()[:_FIRST_LINE_BYTES].decode(errors="replace"))[0]
        if typed:
            return typed.splitlines()[0]
    return " ".join(_MARKER.sub(" ", start[:_FIRST_LINE_BYTES].decode(errors="replace")).split())


def first_lines(folder: Path, names: Sequence[str]) -> dict[str, str]:
    return {name: first_line(read_text(folder, name)[:_SEARCHED_BYTES]) or "n/a" for name in names}


def difference(a: Path, b: Path) -> Content:
    return describe_diff(diff_checkpoints(a, b))


def describe_diff(diff: CheckpointDiff) -> Content:
    styles = {"Then A": BAD, "Then B": GOOD, "Result": "bold"}
    rows = [(label, words(text, styles.get(label, ""))) for label, text in diff.fields()]
    command = f"ds4ctl cache diff {diff.a[:SHORT_NAME]} {diff.b[:SHORT_NAME]}"
    return fields([*rows, ("Command", words(command, ACCENT))])
