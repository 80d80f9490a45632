"""Text from outside (logs, paths, commit subjects) must never drive the terminal."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters other than tab and newline, bidirectional overrides, and undecodable bytes of a path.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def plain(text: str) -> str:
    """Safe to print: colour codes are dropped and other control characters replaced."""
    return _UNSAFE.sub("\ufffd", without_colour(text))


def one_line(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")
