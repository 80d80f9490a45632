"""Why the server ended or cannot work, read from its log."""

import re
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import groupby

from ds4ctl.ds4.log.parser import without_quotes


class Cause(StrEnum):
    BAD_FLAG = "bad-flag"
    BAD_MODEL = "bad-model"
    BAD_BUILD = "bad-build"
    REFUSED = "refused"
    MISSING_MODEL = "missing-model"
    LOCK_HELD = "lock-held"
    PORT_TAKEN = "port-taken"
    CACHE_UNUSABLE = "cache-unusable"
    OUT_OF_MEMORY = "out-of-memory"
    CACHE_IN_USE = "cache-in-use"
    PROXY_FAILED = "proxy-failed"
    HUNG = "hung"
    CRASH = "crash"


DIED_LOADING = "died-loading"
"""The cause of an exit that only a log shows. For its own server, the supervisor calls this a crash."""
_TRANSIENT = (Cause.MISSING_MODEL, Cause.LOCK_HELD, Cause.PORT_TAKEN, Cause.CACHE_UNUSABLE)


@dataclass(frozen=True)
class Failure:
    cause: Cause
    reason: str
    hint: str = ""
    log: tuple[str, ...] = ()
    may_clear: bool = False
    """Whether this failure can be checked again without starting the server, though its cause often lasts."""

    @property
    def is_transient(self) -> bool:
        """Whether the cause lies in the environment, and so may go away with no change to the config."""
        return self.may_clear or self.cause in _TRANSIENT

    @property
    def is_crash(self) -> bool:
        """Whether simply starting again may work."""
        return self.cause in (Cause.CRASH, Cause.OUT_OF_MEMORY, Cause.HUNG)

    def repeats(self, earlier: "Failure | None") -> bool:
        """Numbers are left out of the comparison, since a figure such as the free memory varies."""
        return earlier is not None and _NUMBER.sub("", earlier.reason) == _NUMBER.sub("", self.reason)


OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemory|Insufficient Memory|Cannot allocate memory|failed to map model views"
    r"|failed to create \w+ session",
    re.IGNORECASE,
)
_CORRECT_FLAGS = "Correct the [server] settings or the preset in use, then run `ds4ctl start`."
_START_FAILURES = (
    (Cause.LOCK_HELD, r"another ds4 process is already running|failed to (open lock file|lock )", ""),
    (Cause.PORT_TAKEN, r"failed to listen on .*: (Address already in use|Can(no|')t assign)", ""),
    (Cause.MISSING_MODEL, r"cannot open model .*: No such file", ""),
    (
        Cause.BAD_FLAG,
        r"unknown option|missing value for|invalid value for|invalid --|--[\w-]+ (must|requires|cannot)"
        r"|failed to (chdir|open trace file|listen on)",
        _CORRECT_FLAGS,
    ),
    (
        Cause.BAD_MODEL,
        r"cannot open model|not a GGUF file|too small to be GGUF|outside GGUF file|truncated GGUF|GGUF v\d"
        r"|required (tensor|metadata)|unsupported (DeepSeek|model)",
        "Check that server.model is a whole GGUF made for ds4, then run `ds4ctl start`.",
    ),
    (
        Cause.BAD_BUILD,
        r"backend requested but this build|Metal source .* not found|error while loading shared libraries",
        "Check build.backend and server.args, then run `ds4ctl start`.",
    ),
)
# The engine has hundreds of refusals. A log has no exit code, so there they are known by their wording.
_REFUSAL = re.compile(
    r"\brequires\b|(?:not|currently) (?:supported|compatible)|supported only|guard refused|families differ"
    r"|aborting startup|needs .* safe budget|shader compilation failed|failed to (?:mmap|stat) model"
)
_UNLIKE_MODEL = re.compile(r"tensor .*, expected |expected [\w.]+=|unsupported \w+ (?:shape|architecture)")
WORKED_AROUND = re.compile(
    r"; (?:using|continuing|retrying)|\(continuing|fall(?:ing|s)? ?back|skipp|disabl|ignoring"
)
_OWN_LINE = re.compile(r"(?:\d{4} [\d:]{8} )?(?:\S*/)?ds4(?:-server)?: (.*)")
_NUMBER = re.compile(r"\b\d\w*")
# The server prints these during a good start too, so they are no reason for an exit that follows them.
_PROGRESS = re.compile(
    r"memory(?: detail)?: |context buffers |KV disk cache |batched mode enabled|listening on http"
    r"|\w+ backend initialized|Metal device "
)
# A start prints one of these first, and only once.
_OPENING = re.compile(r"Metal device (?!not )|Linux \w+ backend set oom_score_adj|warming mapped|memory: ")
_LOAD_PROGRESS = re.compile(r"warmed tensor pages|\w+ (?:registered|preparing|startup model preparation) ")
_FATAL_WORDS = re.compile(
    r"\b(?:failed|cannot|could not|unable|invalid|unsupported|unknown|unexpected|missing|mismatch|truncated"
    r"|lacks|needs|must|exceeds|overflow|refus\w+|not available|does not|do not|has no|reports no|too \w+"
    r"|different quant)\b(?!=)"
)
_NOT_A_REFUSAL = re.compile(
    r"^warning|^optional |; treating|oom_score_adj|model copy|lookup failed"
    r"|\b(?:prefill|decode|kv cache|chat) ",
    re.IGNORECASE,
)
_ABOUT_LOADING = re.compile(
    r"GGUF|tokenizer|metadata|placement|(?:^| )--[a-z]|Metal (?:source|device)|quant types"
    r"|^tp (?:hello|listen)|^required |^model |model (?:span|load|cache)|support model|tensor parallelism"
)
# From here up, the code is a wrapper's way to report a signal.
_FIRST_SIGNAL_CODE = 128
_LONGEST_REASON = 500
_SHOWN_LINES = 20


def explain_exit(code: int | None, lines: Sequence[str], had_served: bool) -> Failure:
    """`code` is negative for a signal, and None for an adopted server, whose code went to another parent."""
    # A server that finds its card full prints one line for each tensor.
    lines = [line for line, _ in groupby(without_quotes(lines, time.time()))]
    own = [(at, match[1]) for at, line in enumerate(lines) if (match := _OWN_LINE.match(line))]
    if not had_served and (code is None or code > 0):
        for at, message in reversed(own[-5:]):
            for cause, pattern, hint in _START_FAILURES:
                if re.search(pattern, message):
                    # A bad flag is followed by pages of usage text, which would bury the message.
                    return Failure(cause, message, hint, tuple(lines[: at + 1][-_SHOWN_LINES:]))
    tail = tuple(lines[-_SHOWN_LINES:])
    if message := next((text for _, text in own[-5:] if OUT_OF_MEMORY.search(text)), ""):
        return out_of_memory(f"out of memory: {message}", tail)
    if code == 2 and not had_served:
        reason = own[-1][1] if own else "the server refused its arguments"
        return Failure(Cause.BAD_FLAG, reason, _CORRECT_FLAGS, tail)
    if code and 0 < code < _FIRST_SIGNAL_CODE and not had_served and (reason := _stated_reason(lines)):
        return Failure(Cause.REFUSED, reason, "Correct what that line names, then run `ds4ctl start`.", tail)
    return Failure(Cause.CRASH, describe_exit(code), "`ds4ctl logs` shows its last words.", tail)


def start_failure_cause(message: str, is_starting: bool) -> Cause | None:
    """The cause, if this line of the server says why it will not start."""
    if WORKED_AROUND.search(message) or message.startswith(("chat ", "tool ", "kv cache")):
        return None
    for cause, pattern, _ in _START_FAILURES:
        if re.search(pattern, message):
            return cause
    if not is_starting or "rewind" in message:
        return None
    if _UNLIKE_MODEL.match(message):
        return Cause.BAD_MODEL
    return Cause.REFUSED if _REFUSAL.search(message) else None


def is_opening_line(message: str) -> bool:
    return bool(_OPENING.match(message))


def is_start_progress(message: str) -> bool:
    is_known = _PROGRESS.match(message) or _OPENING.match(message) or _LOAD_PROGRESS.match(message)
    return bool(is_known) and not sounds_fatal(message)


def sounds_fatal(message: str) -> bool:
    """A good start can print such a line too, so it counts only if the start gets no further."""
    return bool(_FATAL_WORDS.search(message)) and not (
        _NOT_A_REFUSAL.search(message) or WORKED_AROUND.search(message)
    )


def is_about_loading(message: str) -> bool:
    """Whether only a server that is starting could have printed this."""
    return bool(_ABOUT_LOADING.search(message))


def _stated_reason(lines: Sequence[str]) -> str | None:
    """The last line, whatever it says. Indented lines are details of the line above them."""
    for line in reversed(lines):
        message = own[1] if (own := _OWN_LINE.match(line)) else line
        if message.strip() and not message[0].isspace():
            return None if _PROGRESS.match(message) else message.rstrip()[:_LONGEST_REASON]
    return None


def has_server_message(lines: Sequence[str]) -> bool:
    """A shell or a loader starts its error messages with the program's path, which the server never does."""
    return any(_OWN_LINE.match(line) and "/" not in line.partition(": ")[0] for line in lines)


def explain_refusal(code: int, lines: Sequence[str]) -> Failure | None:
    """A bad-flag failure, only if the server itself says so. A shell or a held lock also exits with 2."""
    if code != 2 or not has_server_message(lines):
        return None
    failure = explain_exit(code, lines, had_served=False)
    return failure if failure.cause == Cause.BAD_FLAG else None


def out_of_memory(reason: str, log: tuple[str, ...]) -> Failure:
    return Failure(Cause.OUT_OF_MEMORY, reason, "Lower server.ctx, or close what else uses memory.", log)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "the server exited"
    if code >= 0:
        return f"the server exited with code {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"the server was killed by {name}"
