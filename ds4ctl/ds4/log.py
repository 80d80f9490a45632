"""From log lines, as the server writes them or as people paste them, to records."""

import json
import re
from collections.abc import Iterable, Iterator

from ds4ctl.ds4 import records as r
from ds4ctl.ds4.grammar import parse_body
from ds4ctl.ds4.stamps import StampClock
from ds4ctl.text import without_colour

_SERVER, _ENGINE = "ds4-server: ", "ds4: "
_STAMP = r"(?:([01]\d[0-3]\d) )?([0-2]\d:[0-5]\d:[0-6]\d)"
_AS_WRITTEN = re.compile(rf"{_STAMP} {_SERVER}", re.ASCII)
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
_QUOTES_MODEL = re.compile(r"chat ctx=\S+(?: [A-Z_]+)* invalid tool call(?=.{0,200}snippet: )")
_LONGEST_QUOTE = 2000


class LogParser:
    def __init__(self, reference: float, quoting_since: float | None = None) -> None:
        self._clock = StampClock(reference)
        # While set, lines are model output that the server quoted, however much they look like its own.
        self.quoting_since = quoting_since
        self._quoted = 0

    def parse(self, lines: Iterable[str]) -> Iterator[r.Record]:
        clock, stamp, time = self._clock, "", 0.0
        for line in lines:
            # Nearly every line takes this path: as the server wrote it, and alone on its line.
            if line[14:26] == _SERVER and self.quoting_since is None and line.find(": ", 26) < 0:
                if line[:14] != stamp and (match := _AS_WRITTEN.match(line)):
                    stamp, time = line[:14], clock.read(*match.groups())
                if line[:14] == stamp and "\x1b" not in line:
                    body = line[26:]
                    yield parse_body(time, body) or r.Remark(time, body)
                    continue
            stamp = ""
            yield from self._unusual(line)

    def _unusual(self, line: str) -> Iterator[r.Record]:
        if line.startswith('{"log":'):
            for inner in _from_docker_json(line):
                yield from self._bare(inner)
        else:
            yield from self._bare(line)

    def _bare(self, line: str) -> Iterator[r.Record]:
        line = without_colour(line).rstrip(" \t`")
        prefix = _PREFIXES.match(line)
        line = line[prefix.end() if prefix else 0 :]
        if not line:
            return
        if self.quoting_since is not None and not self._ends_quote(line, self.quoting_since):
            yield r.Foreign(self._clock.now, "")
            return
        self.quoting_since = None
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
            from_server = text.startswith(_SERVER)
            body, text = text[len(_SERVER if from_server else _ENGINE) :], ""
            if quote := _QUOTES_MODEL.match(body):
                self.quoting_since, self._quoted = time if stamped else None, 0
                yield r.Remark(time, quote[0])
                return
            next_time = time
            if following := _NEXT_TAG.search(body):
                if stamp := _AS_WRITTEN.match(following[0]):
                    next_time = self._clock.read(*stamp.groups())
                body, text = body[: following.start()], body[body.rindex("ds4", 0, following.end()) :]
            if body := body.strip():
                yield (
                    (parse_body(time, body) or r.Remark(time, body)) if from_server else r.Engine(time, body)
                )
            time = next_time

    def _untagged(self, line: str) -> r.Record:
        stamp = _LEADING_STAMP.match(line)
        assert stamp
        record = parse_body(self._clock.now, line[stamp.end() :])
        if record and stamp[2]:
            record.time = self._clock.read(*stamp.groups())
        return record or r.Foreign(self._clock.now, line)

    def _ends_quote(self, line: str, since: float) -> bool:
        if stamp := _AS_WRITTEN.search(line):
            # A log that the model quotes is older than the line that quotes it.
            clock = StampClock(since, started=True)
            if clock.read(*stamp.groups()) >= since:
                return True
        self._quoted += len(line)
        return self._quoted > _LONGEST_QUOTE


def _from_docker_json(line: str) -> list[str]:
    try:
        text = json.loads(line)["log"]
    except (ValueError, RecursionError):
        return [line]
    return text.replace("\r", "\n").split("\n") if isinstance(text, str) else [line]
