"""Follows each reply through the log, for stalls, slow stretches and replies that went wrong."""

import math
import re
from dataclasses import dataclass, field
from statistics import median

from ds4ctl.api.events import Event, StallEvent, ToolCallEvent
from ds4ctl.ds4.log import records as r
from ds4ctl.requests.decode_pace import DecodePace, PacedReply, band_of

_LEAST_STALL_SECONDS = 30
_STALL_SLOWDOWN = 8
_SPEED_SAMPLES = 9
# The stamps move by this much against the server's own clock when summer time begins.
_CLOCK_CHANGE_SECONDS = 3600
_MOST_REPLIES = 64
_LONG_CALL_TOKENS = 8192
# A call of this length is a runaway even if the client gave up before the limit.
_ENDLESS_CALL_TOKENS = 32_768
_SPAN = re.compile(r"\w+ ctx=[0-9]{1,12}\.\.([0-9]{1,12})")
_REPAIR = re.compile(
    r"forced </think>|recovered a complete tool call|repaired unterminated tool call"
    r"|\w{1,12} tool call; continuing with model-visible tool error"
)
_INVALID_CALL = re.compile(r"invalid tool call(?:$| returned as assistant text)")
_REBUILD = re.compile(r"tool checkpoint rebuild done .*request_ctx=\d+\.\.(\d{1,12}).* replay=(\d{1,12}) ")
_LAST_SECONDS = re.compile(r" (\d{1,9}\.\d+)s$")
# In a shorter step, fixed costs hide the speed.
_LEAST_TIMED_TOKENS = 1024
_LONGEST_CHUNK_TOKENS = 8192
# With no speed to compare a last step with, it is compared with that of the slowest working GPU.
_SLOWEST_DECODE = 1
# A shorter reply of nothing but reasoning is a probe with a low limit.
_LEAST_ENDLESS_REASONING = 1024
_UNKNOWN_PROMPT = 0
_AT_LIMIT = re.compile(r"(?:output|context) limit")


@dataclass
class Progress:
    """One open request, as of its latest line. Its fields are stored in the ledger."""

    logged_at: float
    clock: float = 0
    """The seconds since the request began, by the server's own clock."""
    prefill_seconds: float = 0
    generated: int = 0
    call_from: int | None = None
    """How many tokens had been generated before the tool call that is open."""
    call_from_clock: float = 0
    first_step: tuple[float, int] | None = None
    """The seconds and tokens of a step that was made before any speed was known to compare it with."""
    repair: str | None = None
    loss: str | None = None
    is_at_limit: bool = False
    is_undelivered: bool = False
    paces: dict[int, int] = field(default_factory=dict)
    """The tokens that were written at each band of speed."""


@dataclass
class PrefillPace:
    """The steps of recent prefills, to tell one that stood still. Its fields are stored in the ledger."""

    steps: list[tuple[int, float]] = field(default_factory=list)
    """The tokens and the seconds of each."""
    last: tuple[int, int, float] | None = None
    """The prompt, its remaining tokens and the clock, if the last line of any request was of a prefill."""

    def lateness(self, line: r.RequestLine, saving_seconds: float, silence: float) -> list[float]:
        last, self.last = self.last, None
        if type(line) is r.Aborted and last and last[0] == line.prompt:
            # The client gave up during this step, and the line has no clock of its own.
            return self._lateness(0, silence - saving_seconds, _LONGEST_CHUNK_TOKENS)
        if type(line) is r.PromptStart:
            self.last = line.prompt, line.prompt - line.cached, 0
        if not isinstance(line, (r.PrefillProgress, r.PromptDone)) or line.seconds is None:
            return []
        remaining = line.remaining if isinstance(line, r.PrefillProgress) else 0
        self.last = line.prompt, remaining, line.seconds
        if not last or last[0] != line.prompt:
            return []
        tokens, seconds, steps = last[1] - remaining, line.seconds - last[2] - saving_seconds, self.steps
        late = []
        if tokens < _LEAST_TIMED_TOKENS:
            late = self._lateness(tokens, seconds, _LONGEST_CHUNK_TOKENS)
        elif len(steps) >= 2:
            late = self._lateness(tokens, seconds)
        if tokens >= _LEAST_TIMED_TOKENS and seconds > 0:
            steps.append((tokens, seconds))
            del steps[:-_SPEED_SAMPLES]
        return late

    def _lateness(self, tokens: int, seconds: float, longest: float = math.inf) -> list[float]:
        if seconds < _LEAST_STALL_SECONDS or not self.steps:
            return []
        # A model that streams from the disk needs as long for a short step as for a full one.
        usual_tokens = round(min(median(count for count, _ in self.steps), longest))
        return _lateness(
            seconds, max(tokens, usual_tokens), median(count / took for count, took in self.steps)
        )


@dataclass
class ReplyWatch:
    """The replies of one run of the server. Its fields are stored in the ledger."""

    replies: dict[int, Progress] = field(default_factory=dict)
    """By the length of the prompt. The one that logged last comes last."""
    speeds: list[float] = field(default_factory=list)
    worked_at: float = 0
    """When any request last logged. With batching, one request's work holds up the others."""
    saving_seconds: float = 0
    prefills: PrefillPace = field(default_factory=PrefillPace)
    decodes: DecodePace = field(default_factory=DecodePace)

    def note_undelivered(self, line: r.Undelivered) -> None:
        if reply := self.replies.get(line.prompt):
            reply.is_undelivered = True

    def note_store(self, line: r.Stored) -> None:
        self.saving_seconds += line.seconds or 0

    def note(self, line: r.OtherLine) -> list[Event]:
        """Some notes name no request. They are about the reply that logged last."""
        text, span = line.text, _SPAN.match(line.text)
        reply = self.replies.get(int(span[1])) if span else next(reversed(self.replies.values()), None)
        if rebuild := _REBUILD.match(text):
            return [_rebuilt(line, int(rebuild[1]), int(rebuild[2]))]
        if reply is None and text.startswith("thinking not closed"):
            # A paste may show nothing else of this reply before its `finish=` line.
            reply = self.replies[_UNKNOWN_PROMPT] = Progress(line.time)
        if reply is None:
            return []
        if span and (repair := _REPAIR.search(text)):
            reply.repair = repair[0]
            if "unterminated tool call; continuing" in text and _call_tokens(reply) >= _LONG_CALL_TOKENS:
                # The server counts the second try from nothing, so its end will not show this one.
                runaway = _runaway(reply, int(span[1]), reply.generated, f"gen={reply.generated}, and again")
                reply.call_from, reply.generated, reply.is_at_limit = None, 0, False
                return [runaway]
        elif span and _INVALID_CALL.search(text):
            reply.loss = "invalid tool call returned as assistant text"
        elif text.startswith("thinking not closed"):
            reply.loss = text[:80]
        elif text.startswith("incomplete ") and _AT_LIMIT.search(text):
            reply.is_at_limit = True
        return []

    def advance(self, line: r.RequestLine, slots: int, ctx: int | None) -> list[Event]:
        prompt = line.prompt
        events: list[Event] = [
            StallEvent(time=line.time, tokens=prompt, seconds=round(seconds, 2))
            for seconds in self.prefills.lateness(line, self.saving_seconds, line.time - self.worked_at)
            # With batching, replies hold up a prefill between their lines.
            if slots == 1 or len(self.replies) == 1
        ]
        if type(line) is r.PrefillProgress:
            self.worked_at, self.saving_seconds = line.time, 0
            return events
        if type(line) is r.PromptStart:
            if slots == 1:
                events += self.abandon_all()
            reply = Progress(line.time)
        else:
            if type(line) is r.Decoding and prompt not in self.replies:
                prompt -= line.generated
            reply = self.replies.pop(prompt) if prompt in self.replies else Progress(line.time)
            if noted := self.replies.pop(_UNKNOWN_PROMPT, None):
                reply.loss = noted.loss
            if type(line) is r.PromptDone and reply.clock:
                reply = Progress(line.time)  # This is a retry whose start a paste left out.
            events += self._stalls(reply, line, prompt, is_batched=slots > 1)
        self.worked_at, self.saving_seconds = line.time, 0
        if type(line) is r.Finished:
            events += self._end(reply, prompt) + _ended_call(reply, line, ctx)
        elif type(line) is not r.Aborted:
            self.replies[prompt] = reply
            if len(self.replies) > _MOST_REPLIES:
                del self.replies[next(iter(self.replies))]
        return events

    def abandon_all(self) -> list[Event]:
        replies, self.replies = self.replies, {}
        events: list[Event] = []
        for prompt, reply in replies.items():
            events += self._end(reply, prompt)
            if _call_tokens(reply) >= _ENDLESS_CALL_TOKENS:
                ending = f"gen={reply.generated} DSML_START decoding, and no end"
                events.append(_runaway(reply, prompt, reply.generated, ending))
        return events

    def _end(self, reply: Progress, prompt: int) -> list[Event]:
        events = self.decodes.add(reply.logged_at, PacedReply(prompt, reply.paces)) if reply.paces else []
        if reply.first_step and (late := _lateness(*reply.first_step, _SLOWEST_DECODE)):
            self.speeds.clear()
            events.append(StallEvent(time=reply.logged_at, tokens=prompt, seconds=round(late[0], 2)))
        return events

    def _stalls(self, reply: Progress, line: r.RequestLine, prompt: int, is_batched: bool) -> list[Event]:
        if (clock := _clock_of(line, reply)) is None:
            return []
        since, reply.logged_at = reply.logged_at, line.time
        took, stalls = clock - reply.clock, []
        unseen = line.time - since - took
        # The server's clock starts again when it asks the model to correct a tool call.
        if took >= 0 and unseen >= 2 * _LEAST_STALL_SECONDS and abs(unseen - _CLOCK_CHANGE_SECONDS) > 2:
            stalls.append((unseen, True))
        if is_batched and self.worked_at > since and took > _LEAST_STALL_SECONDS:
            took = min(took, line.time - self.worked_at + 1)
        took -= self.saving_seconds
        if type(line) is r.Finished and (line.error or reply.is_undelivered) and reply.prefill_seconds:
            # A client that gives up during a stall ends the reply before its next line of progress.
            tokens = max((line.generated or 0) - reply.generated, 1)
            stalls += [(seconds, False) for seconds in self._slow_steps(reply, took, tokens)]
        elif type(line) is r.Decoding:
            tokens = line.generated - reply.generated
            late = self._slow_steps(reply, took, tokens)
            stalls += [(seconds, False) for seconds in late]
            # Replies that share a batch are slow by design.
            if took > 0 < tokens and not (late or (is_batched and (self.replies or self.worked_at > since))):
                band = band_of(tokens / took)
                reply.paces[band] = reply.paces.get(band, 0) + tokens
            if not _is_in_call(line):
                reply.call_from = None
            elif reply.call_from is None or line.generated < reply.generated:
                reply.call_from, reply.call_from_clock = min(reply.generated, line.generated), reply.clock
            reply.generated = line.generated
        elif type(line) is r.PromptDone:
            reply.prefill_seconds = clock
        reply.clock = clock
        return [
            StallEvent(time=line.time, tokens=prompt, seconds=round(seconds, 2), asleep=asleep)
            for seconds, asleep in stalls
        ]

    def _slow_steps(self, reply: Progress, seconds: float, tokens: int) -> list[float]:
        """The time by which this step, or the first of all, was far longer than the usual speed explains."""
        if seconds <= 0 or tokens <= 0:
            return []
        speeds, late = self.speeds, []
        if reply.first_step:
            late, reply.first_step = _lateness(*reply.first_step, tokens / seconds), None
            if late:
                speeds.clear()
                reply.paces.clear()
        elif not speeds:
            reply.first_step = seconds, tokens
        if speeds and seconds >= _LEAST_STALL_SECONDS:
            late += _lateness(seconds, tokens, median(speeds))
        speeds.append(tokens / seconds)
        del speeds[:-_SPEED_SAMPLES]
        return late


def _lateness(seconds: float, tokens: int, usual_speed: float) -> list[float]:
    expected = tokens / usual_speed
    is_stall = seconds - expected >= _LEAST_STALL_SECONDS and seconds >= expected * _STALL_SLOWDOWN
    return [seconds - expected] if is_stall else []


def _clock_of(line: r.RequestLine, reply: Progress) -> float | None:
    if type(line) is r.Decoding:
        return None if line.seconds is None else reply.prefill_seconds + line.seconds
    return line.seconds if isinstance(line, (r.PromptDone, r.Finished)) else None


def _call_tokens(reply: Progress) -> int:
    return 0 if reply.call_from is None else reply.generated - reply.call_from


def _rebuilt(line: r.OtherLine, prompt: int, tokens: int) -> ToolCallEvent:
    """The server rewrote a tool call to the form that a client sends back, and prefilled up to it again."""
    took = _LAST_SECONDS.search(line.text)
    return ToolCallEvent(
        time=line.time,
        tokens=tokens,
        prompt_tokens=prompt,
        problem="repaired",
        message=f"tool checkpoint rebuild done replay={tokens}",
        seconds=float(took[1]) if took else None,
    )


def _is_in_call(line: r.RequestLine) -> bool:
    return "DSML_START" in line.text and "DSML_END" not in line.text


def _ended_call(reply: Progress, line: r.Finished, ctx: int | None) -> list[Event]:
    """What went wrong with the tool call of a reply that has ended."""
    if not (reply.repair or reply.loss or line.error or line.outcome == "length"):
        return []
    generated, error = line.generated or 0, line.error or ""
    is_cut_off = "unterminated" in f"{error} {reply.repair}" or (
        line.outcome == "length" and (reply.is_at_limit or _is_in_call(line))
    )
    is_long = generated - (reply.call_from or 0) >= _LONG_CALL_TOKENS
    is_at_limit = line.outcome == "length" or reply.is_at_limit or _AT_LIMIT.search(error) or is_long
    # A short call that met the end of the context is no runaway: the conversation is too long.
    lacks_room = ctx is not None and line.prompt + generated >= ctx - 1 and not is_long
    loss = error[:120] if "tool call" in error else reply.loss
    is_reasoning = " THINKING " in line.text or (loss or "").startswith("thinking")
    # The server also logs unclosed reasoning when a limit or a hang-up cut it short, with no call in it.
    if loss and loss.startswith("thinking") and not (line.outcome == "stop" and " TOOLS " in line.text):
        loss = None
    events: list[Event] = []
    if is_cut_off and is_at_limit and not lacks_room:
        events.append(_runaway(reply, line.prompt, generated, f"gen={generated} finish={line.outcome}"))
    elif (
        line.outcome == "length" and is_reasoning and generated >= _LEAST_ENDLESS_REASONING and not lacks_room
    ):
        message = f"gen={generated} finish=length, inside its reasoning"
        took = line.seconds - reply.prefill_seconds if line.seconds and reply.prefill_seconds else None
        events.append(
            ToolCallEvent(
                time=line.time,
                tokens=generated,
                prompt_tokens=line.prompt,
                problem="runaway",
                message=message,
                seconds=took and round(took, 2),
            )
        )
    elif loss and not (is_cut_off and lacks_room):
        events.append(ToolCallEvent(time=line.time, prompt_tokens=line.prompt, problem="lost", message=loss))
    if repair := reply.repair:
        events.append(
            ToolCallEvent(time=line.time, prompt_tokens=line.prompt, problem="repaired", message=repair)
        )
    return events


def _runaway(reply: Progress, prompt: int, generated: int, ending: str) -> ToolCallEvent:
    began = reply.prefill_seconds if reply.call_from is None else reply.call_from_clock
    return ToolCallEvent(
        time=reply.logged_at,
        tokens=generated - (reply.call_from or 0),
        prompt_tokens=prompt,
        problem="runaway",
        message=f"{ending}, inside a tool call",
        seconds=round(reply.clock - began, 2) if began or reply.call_from is not None else None,
    )
