"""From log lines, as the server writes them or as people paste them, to records."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ds4ctl.ds4.log import records as r
from ds4ctl.ds4.log.grammar import parse_body
from ds4ctl.ds4.log.timestamps import StampClock
from ds4ctl.text import without_colour

_SERVER_TAG, _ENGINE_TAG = "ds4-server: ", "ds4: "
_STAMP = r"(?:([01]\d[0-3]\d) )?([0-2]\d:[0-5]\d:[0-6]\d)"
_STAMP_AND_TAG = re.compile(rf"{_STAMP} {_SERVER_TAG}", re.ASCII)
_STAMP_AT_END = re.compile(rf"{_STAMP} +$", re.ASCII)
_LEADING_STAMP = re.compile(rf"(?:\[?{_STAMP}(?:[.,]\d+)?\]? +)?", re.ASCII)
_TAG = re.compile(r"ds4(?:-server)?: ")
_NEXT_TAG = re.compile(rf"(?:\d{{4}} \d\d:\d\d:\d\d )*{_TAG.pattern}", re.ASCII)
# What journald, syslog, docker, Markdown and grep -n put in front of a line.
_PREFIXES = re.compile(
    r"""(?:
        [\s>`*+\ufeff-]+
      | (?:<\d{1,3}>)?(?:[A-Z][a-z]{2}\ +\d+\ [\d:.]+|\d{4}-\d\d-\d\d[T\ ][\d:.]+(?:Z|[+-][\d:]+)?)
        (?:\ \S+\ [^\s:\[]+(?:\[\d+\])?:(?=\ ))?\ +
      | [\w.-]{1,80}\ +\|\ +
      | \d{1,9}[:-](?=\d{4}\ |\d\d:\d\d:\d\d\ |ds4)
    ){0,8}""",
    re.VERBOSE,
)
_QUOTES_MODEL = re.compile(r"(chat ctx=\S+(?: [A-Z_]+)* invalid tool call).{0,200}?(\w*)snippet: ")
_LONGEST_TEXT_SNIPPET = 300
_LONGEST_QUOTE = 2000
_DAY = 86400


@dataclass
class Quote:
    """Model output that the server is quoting. Its lines can look just like the server's own."""

    since: float
    """When the quote began."""
    length: int
    """The characters quoted so far."""
    bracketed: bool
    """Whether the server ends it with `]`."""
    may_end: bool
    """Whether the last line could have been the end of the quote."""

    def ends_before(self, line: str) -> bool:
        """Whether this line is the server's own again. If it is not, it is counted into the quote."""
        self.length += len(line)
        if self.length > _LONGEST_QUOTE:
            return True
        stamp = _STAMP_AND_TAG.search(line)
        # A stamp ends the quote only if it falls in the day after the quote began. Log lines that the
        # model repeats are older than that, and lines that it invents can have any date.
        if (
            stamp
            and (self.may_end or self.length > _LONGEST_TEXT_SNIPPET + 1)
            and 0 <= StampClock(self.since, started=True).read(*stamp.groups()) - self.since < _DAY
        ):
            return True
        self.may_end = not self.bracketed or line.endswith("]")
        return False


class LogParser:
    def __init__(self, reference: float, quote: Quote | None = None) -> None:
        """`reference` is when the log was last written. It supplies the year, which stamps lack."""
        self._clock = StampClock(reference)
        self.quote = quote

    @property
    def stamp_format(self) -> str:
        return self._clock.format

    def parse(self, lines: Iterable[str]) -> Iterator[r.Record]:
        for line in lines:
            stamp = _STAMP_AND_TAG.match(line)
            if stamp and self.quote is None and line.isprintable():
                # The line is as the server wrote it, so there is nothing to clean away.
                yield from self._tagged(self._clock.read(*stamp.groups()), line[stamp.end(2) + 1 :], True)
            elif line.startswith('{"log":'):
                for inner in _from_docker_json(line):
                    yield from self._pasted(inner)
            else:
                yield from self._pasted(line)

    def _pasted(self, line: str) -> Iterator[r.Record]:
        line = without_colour(line).replace("\xa0", " ").rstrip(" \t`")
        prefix = _PREFIXES.match(line)
        line = line[prefix.end() if prefix else 0 :]
        if not line:
            return
        if self.quote and not self.quote.ends_before(line):
            yield r.NonServerLine(self._clock.now, "")
            return
        self.quote = None
        tag = _TAG.search(line)
        if tag is None:
            yield self._untagged(line)
            return
        stamp = _STAMP_AT_END.search(line, max(tag.start() - 24, 0), tag.start())
        time = self._clock.read(*stamp.groups()) if stamp else self._clock.now
        yield from self._tagged(time, line[tag.start() :], stamped=stamp is not None)

    def _tagged(self, time: float, text: str, stamped: bool) -> Iterator[r.Record]:
        """Threads of the server write without a lock, so one line can hold several records."""
        while text:
            from_server = text.startswith(_SERVER_TAG)
            body, text = text[len(_SERVER_TAG if from_server else _ENGINE_TAG) :], ""
            if quote := _QUOTES_MODEL.match(body):
                if stamped:
                    bracketed = quote[2] == "text_"
                    may_end = not bracketed or body.endswith("]")
                    self.quote = Quote(time, len(body) - quote.end(), bracketed, may_end)
                yield r.OtherLine(time, quote[1])
                return
            next_time = time
            if "ds4" in body and (following := _NEXT_TAG.search(body)):
                if stamp := _STAMP_AND_TAG.match(following[0]):
                    next_time = self._clock.read(*stamp.groups())
                body, text = body[: following.start()], body[body.rindex("ds4", 0, following.end()) :]
            if body := body.strip():
                if from_server:
                    yield parse_body(time, body) or r.OtherLine(time, body)
                else:
                    yield r.Engine(time, body)
            time = next_time

    def _untagged(self, line: str) -> r.Record:
        stamp = _LEADING_STAMP.match(line)
        assert stamp
        record = parse_body(self._clock.now, line[stamp.end() :])
        if record and stamp[2]:
            record.time = self._clock.read(*stamp.groups())
        return record or r.NonServerLine(self._clock.now, line)


def without_quotes(lines: Iterable[str], reference: float) -> Iterator[str]:
    """The lines without the model output that the server quoted in them."""
    parser = LogParser(reference)
    for line in lines:
        records = list(parser.parse([line]))
        if parser.quote is None:
            yield line
        elif records and isinstance(records[-1], r.OtherLine):
            yield _SERVER_TAG + records[-1].text


def _from_docker_json(line: str) -> list[str]:
    try:
        text = json.loads(line)["log"]
    except (ValueError, RecursionError):
        return [line]
    return text.replace("\r", "\n").split("\n") if isinstance(text, str) else [line]
