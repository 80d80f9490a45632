"""Text from outside (logs, paths, commit subjects): decoding it, and keeping it from driving the terminal."""

import codecs
import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters other than tab and newline, bidirectional overrides, and undecodable bytes of a path.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def encoding_of(data: bytes) -> str:
    """The codec that a byte order mark names, which drops the mark as it decodes. With no mark, UTF-8."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


def plain(text: str) -> str:
    """Safe to print: colour codes are dropped and other control characters replaced."""
    return _UNSAFE.sub("\ufffd", without_colour(text))


def one_line(text: str) -> str:
    return plain(text).replace("\n", " ").replace("\t", " ")
