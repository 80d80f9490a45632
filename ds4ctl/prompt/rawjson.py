"""JSON that remembers where each value stood, since the server copies some of a request's bytes verbatim."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ds4ctl.errors import BadInput
from ds4ctl.proxy.reading import MOST_PUNCTUATION, is_too_intricate
from ds4ctl.units import MIB

# The first limit is the server's own. A request that fills a million tokens stays far below the second.
MAX_BYTES = 64 * MIB
MAX_ENTRIES = 100_000


_SPACE = re.compile(r"[ \t-\r]*")
_COLON = re.compile(r"[ \t-\r]*:[ \t-\r]*")
_COMMA = re.compile(r"[ \t-\r]*,?[ \t-\r]*")
_NOT_SPACE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^" \t-\r]++', re.DOTALL)


class NotARequest(BadInput):
    """Malformed JSON, or JSON of another kind."""


@dataclass(slots=True)
class Entry:
    key: str
    """The key is empty for an item of an array."""
    value: Any
    start: int
    end: int


# A number is read as the bytes that spell it.
_decode = json.JSONDecoder(strict=False, parse_int=str.encode, parse_float=str.encode).raw_decode


def check_size(body: bytes) -> None:
    if len(body) > MAX_BYTES:
        raise _too_much(f"is over {MAX_BYTES // MIB} MiB")
    if is_too_intricate(body):
        raise _too_much(f"has over {MOST_PUNCTUATION:,} commas and brackets")


def minified(source: str) -> str:
    return "".join(_NOT_SPACE.findall(source))


class Reader:
    def __init__(self, text: str) -> None:
        self.text = text

    def source(self, entry: Entry) -> str:
        return self.text[entry.start : entry.end]

    def after_space(self, at: int) -> int:
        return space.end() if (space := _SPACE.match(self.text, at)) else at

    def value(self, at: int) -> tuple[Any, int]:
        """The value that starts here, and its end."""
        try:
            return _decode(self.text, at)
        except RecursionError:
            raise _too_much("is nested too deeply") from None
        except json.JSONDecodeError as error:
            raise self._malformed(error.pos) from None

    def entries(
        self, at: int, read: Callable[[str, int], tuple[Any, int]] | None = None
    ) -> tuple[list[Entry], int]:
        """What the object or array that starts here holds, and its end. `read` takes a key and a position.

        Like the server, it does not mind a missing or spare comma.
        """
        text, found = self.text, list[Entry]()
        closer = "}" if text[at] == "{" else "]"
        at = self.after_space(at + 1)
        while at < len(text) and text[at] != closer:
            key = ""
            if closer == "}":
                if text[at] != '"':
                    break
                key, at = self.value(at)
                if not (colon := _COLON.match(text, at)):
                    break
                at = colon.end()
            value, end = read(key, at) if read else self.value(at)
            found.append(Entry(key, value, at, end))
            if len(found) > MAX_ENTRIES:
                raise _too_much(f"has a list of over {MAX_ENTRIES:,} entries")
            at = comma.end() if (comma := _COMMA.match(text, end)) else end
        else:
            if at < len(text):
                return found, at + 1
        raise self._malformed(at)

    def member(self, at: int, key: str) -> Entry:
        """The last member with this key. The object must have one."""
        return [entry for entry in self.entries(at)[0] if entry.key == key][-1]

    def inside(self, entry: Entry, key: str) -> list[Entry]:
        """What that member of an object holds. The member must be an array or an object."""
        return self.entries(self.member(entry.start, key).start)[0]

    def _malformed(self, at: int) -> NotARequest:
        line, column = self.text.count("\n", 0, at) + 1, at - self.text.rfind("\n", 0, at)
        return NotARequest(
            f"The request is not valid JSON at line {line}, column {column}.",
            "Save the whole body, as the client sends it.",
        )


def _too_much(what: str) -> BadInput:
    return BadInput(f"The request {what}.", "Check that this is the right file.")
