"""A config file as text: its encoding, its limits, and the line on which each key stands."""

import json
import os
import re
import stat
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ds4ctl.errors import BadInput, BadValue
from ds4ctl.text import encoding_of, without_passwords
from ds4ctl.units import KIB

MAX_BYTES = 256 * KIB
# tomllib's time and memory grow with the square of the parts in a dotted key.
MAX_DOTS_IN_LINE = 256

Key = tuple[str, ...]

# Strings and comments are matched only so that the punctuation inside them is passed over.
_TOKEN = re.compile(
    r'''"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#.*|[\[\]{}=.,\n]"""
)
_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


@dataclass(frozen=True)
class Document:
    """`text` always has LF line ends; the other fields say how the file was saved."""

    text: str
    encoding: str
    newline: str

    def encode(self, text: str) -> bytes:
        return text.replace("\n", self.newline).encode(self.encoding)


def read_file(path: Path) -> bytes:
    try:
        # A FIFO would block an ordinary open for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise BadInput(f"{path} is not a file.", "Move it away, then run `ds4ctl init`.")
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(MAX_BYTES + 1)
        finally:
            os.close(descriptor)
    except FileNotFoundError:
        if os.path.islink(path):
            raise BadInput(
                f"{path} is a link to {os.readlink(path)}, which does not exist.",
                "Restore that file, or remove the link and run `ds4ctl init`.",
            ) from None
        raise BadInput(f"There is no config at {path}.", "Write one with `ds4ctl init`.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.", "Check the path and its owner.") from None


def decode(data: bytes, path: Path) -> Document:
    if len(data) > MAX_BYTES:
        raise BadInput(
            f"{path} is larger than {MAX_BYTES // KIB} KiB, the limit for a config.",
            "Check that it is the right file.",
        )
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text.", "Save the file as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{path} holds NUL bytes, so it is not UTF-8 text.", "Save the file as UTF-8.")
    first_end = re.search(r"\r\n|\r|\n", text)
    return Document(re.sub(r"\r\n?", "\n", text), encoding, first_end[0] if first_end else "\n")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    lines = text.rstrip("\n").split("\n")
    for number, line in enumerate(lines, start=1):
        if line.count(".") > MAX_DOTS_IN_LINE:
            raise BadInput(
                f"{path}, line {number}: more than {MAX_DOTS_IN_LINE} dots, the limit for one line.",
                "Split the line.",
            )
    try:
        table = tomllib.loads(text)
        repr(table)  # Dotted keys can nest deeper than a later message about the value could print.
        return table
    except RecursionError:
        raise BadInput(f"{path} is nested too deep.", "Check for brackets that are never closed.") from None
    except ValueError as error:
        position = _POSITION.search(str(error))
        number = min(int(position[1]), len(lines)) if position and position[1] else len(lines)
        reason, line_text = _POSITION.sub("", str(error)), lines[number - 1].strip()
        raise BadInput(
            f"{path}, line {number}: not valid TOML ({reason[:120]}): {without_passwords(line_text)[:120]}",
            _syntax_hint(reason, line_text),
        ) from None


def _syntax_hint(reason: str, line: str) -> str:
    if "twice" in reason or "overwrite" in reason:
        return "Each section, and each key in it, may appear only once. Remove or merge one of the two."
    if re.search("[“”„‘’]", line):
        return 'Replace the curly quotes with straight ones: ".'
    if odd := re.search("[\u00a0\u200b\u202f\ufeff]", line):
        return f"Remove the invisible character U+{ord(odd[0]):04X} from that line."
    if "\\" in line:
        return "Put text that holds a backslash in single quotes."
    return 'Write each setting as key = value, with text in quotes: budget = "32 GiB". Comments start with #.'


def parse_value(text: str) -> Any:
    """One TOML list or table, as typed on the command line."""
    try:
        return parse_toml(f"value = {text}", Path())["value"]
    except BadInput:
        raise BadValue(
            f"{without_passwords(text)[:60]!r} is not TOML",
            'write a list like ["a", "b"] and a table like { NAME = "value" }',
        ) from None


def format_value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{format_key((name,))} = {format_value(item)}" for name, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    # JSON spells strings and numbers as TOML does, except that it leaves DEL unescaped.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def format_key(key: Key) -> str:
    return ".".join(part if _BARE_KEY.fullmatch(part) else format_value(part) for part in key)


def _statements(text: str) -> Iterator[tuple[int, str, bool]]:
    """Each header and assignment of valid TOML: its line, its key as a document, and if it is a header."""
    line, start, depth, named = 1, 0, 0, False
    for token in _TOKEN.finditer(text + "\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth and not named and token[0] in "]=":
            named = True
            yield line, text[start : token.end()] + ("0" if token[0] == "=" else ""), token[0] == "]"
        line += token[0].count("\n")
        if not depth and token[0] == "\n":
            start, named = token.end(), False


def key_lines(text: str) -> dict[Key, int]:
    """The line on which each key, and each section that holds it, first appears in valid TOML."""
    lines: dict[Key, int] = {}
    section: Key = ()
    for line, statement, is_header in _statements(text):
        key = () if is_header else section
        table = tomllib.loads(statement)
        while table and isinstance(table, dict):
            name, table = table.popitem()
            key += (name,)
            lines.setdefault(key, line)
        if is_header:
            section = key
    return lines
