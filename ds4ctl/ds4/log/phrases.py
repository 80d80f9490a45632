"""Questions about raw log lines, for callers that need one fact and not a stream of records."""

import re
from collections.abc import Iterable

_PREFIX = r"\d{4} \d\d:\d\d:\d\d ds4-server:"
_LINE_START = re.compile(_PREFIX)
_TOOL_CALLS = re.compile(rf"{_PREFIX} tool calls ctx=\S+ [^\[]*ids=\[([^\]]*)\]")
_PROMPT_START = re.compile(rf"{_PREFIX} \w+ ctx=\S+ .*prompt start$")
_DEVICE = re.compile(r"(?:\w+ backend initialized on|Metal device) (.{1,100})")
# A line that names another program is not about this server, and does not match.
_OUTSIDE_FAILURE = re.compile(
    r"(?:(?:\d{4} )?\d\d:\d\d:\d\d )?(?:\[[^]]{1,30}\] )?("
    r"(?:Memory access fault|HW Exception) by GPU node.*|\[?TOPK-BOUND-VIOL.*"
    r"|NVRM: Xid (?:.*name=ds4.*|(?!.*name=(?!<unknown>)).*)"
    r"|(?:Memory cgroup o|O)ut of memory: Killed process \d+ \(ds4.*"
    r"|ds4[\w@-]*\.service: .*(?:oom-kill|OOM killer).*)"
)
# What a shell, systemd, Docker or the kernel says of a process that died. Only the fixed words are kept.
_SIGNAL_NAMES = (
    r"[Ss]egmentation fault|[Bb]us error|Abort trap|Aborted|[Ii]llegal (?:hardware )?instruction"
    r"|Trace/BPT trap|Killed: 9|Killed$"
)
_DEATHS = tuple(
    re.compile(pattern)
    for pattern in (
        rf"({_SIGNAL_NAMES}|Assertion failed|double free or corruption|\*\*\* stack smashing)(?:$|[ :])",
        r".*\bds4[\w@.-]*(?:\[\d+\])?: Main process exited, "
        r"(code=(?:dumped|killed), status=\d+/(?!TERM|INT|HUP)\w+|code=exited, status=(?!0/|130|143)\d+)",
        rf"(?=.*ds4-server\b)(?:\S*sh: |\[\d+\]).*?({_SIGNAL_NAMES}|\b(?:[Kk]illed|abort|trace trap)(?=  )"
        r"|terminated by signal SIG(?!TERM|INT|HUP)\w+)",
        r"ds4-server(?:\[\d+\]: (?=segfault)|\([\w,]+\) )(segfault|malloc: \*\*\* error)",
        # From 132 to 139, an exit status is 128 plus a fatal signal.
        r"(?i)(?:.*(?:ds4|\bserver\b).*?|[\W\d]*(?:(?:process|command|container) )?)"
        r"\b(exit(?:ed)?(?:[ _:=(]+(?:with|status|code|rc))*[ _:=(]+13[2-9]\b\)?)",
    )
)
_ASSERTION = re.compile(r"\S+:\d+: .*Assertion `.*' failed")
_LOADER_FAILURE = re.compile(r"dyld(?:\[\d+\])?: ((?:Symbol not found|Library not loaded): \S+)")
_REFUSED_PROMPT = re.compile(r"Prompt has (\d{1,12}) tokens, but the configured context size is (\d{1,12})")


def says_listening(line: str) -> bool:
    return "ds4-server: listening on" in line


def says_worker_connected(line: str) -> bool:
    """A worker of either kind opens no port, so its line is the only sign that it is ready."""
    return (
        "ds4: distributed worker: connected to coordinator" in line or "tp worker ready for mirrored" in line
    )


def device_name(engine_text: str) -> str | None:
    """The GPU that the text of a `ds4:` line names at start-up."""
    match = _DEVICE.match(engine_text)
    return match[1] if match else None


def failure_reported_by_others(line: str) -> str | None:
    """The message of a line in which the GPU's runtime, the kernel or systemd says that the server failed."""
    match = _OUTSIDE_FAILURE.match(line)
    return match[1] if match else None


def death_notice(text: str, is_own_line: bool) -> str | None:
    """The words that say that the server died. The C library reports an assertion under the server's tag."""
    if is_own_line:
        return "Assertion failed" if "Assertion" in text and _ASSERTION.match(text) else None
    return next((match[1] for pattern in _DEATHS if (match := pattern.match(text))), None)


def loader_failure(line: str) -> str | None:
    """Why macOS could not load the program."""
    match = _LOADER_FAILURE.match(line)
    return match[1] if match else None


def refused_prompt(line: str) -> re.Match[str] | None:
    """The prompt's and the context's sizes, from a client's error. The server logs no refusal."""
    return _REFUSED_PROMPT.search(line)


def prefix_length(line: str) -> int:
    """The length of the timestamp and `ds4-server:` tag that begin the line, or 0 if it lacks them."""
    match = _LINE_START.match(line)
    return match.end() if match else 0


def awaited_call_ids(last_lines: Iterable[str], slots: int) -> list[str]:
    """The ids of the tool calls whose results the conversations in the server's memory are waiting for."""
    replies: list[str] = []
    for line in last_lines:
        if calls := _TOOL_CALLS.match(line):
            replies.append(calls[1])
        elif slots == 1 and _PROMPT_START.match(line):
            # With one slot, a new request displaces the conversation that made the calls.
            replies.clear()
    return [call_id for ids in replies[-slots:] for call_id in ids.split(",")]
