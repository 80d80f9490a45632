"""Findings about replies that fail, stand still, or do not end."""

from ds4ctl.api import events as ev
from ds4ctl.doctor.counts import FindingCounts, Line, Period
from ds4ctl.doctor.detector import Detector, fails_repeatedly
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.units import counted, format_duration

SPECULATIVE = "speculative"
_LOST_CALL_FORMS = ("old-thinking", "thinking", "invalid")
_SHORT_CALL_TOKENS = 8192
_STALL_WORTH_REPORTING_SECONDS = 60


class RepliesFailing(Detector):
    """`EngineFailures` counts the errors, and this class counts the lost tool calls."""

    id = "replies-failing"
    is_breakage = True

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolCallEvent) and event.problem == "lost":
            form = "invalid"
            if event.message.startswith("thinking"):
                # A server that recovers complete calls says that it ignores only incomplete ones.
                form = "thinking" if "incomplete" in event.message else "old-thinking"
            self.count(event.time, form, [Line(event.time, event.message)])

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        # Every model writes a bad call now and then, so the bar for those rises with the traffic.
        lost = _lost_calls(counts)
        return lost * 50 >= max(period.turns, 1) or (counts.count > lost and fails_repeatedly(counts, period))

    def summary(self, counts: FindingCounts, period: Period) -> str:
        lost = _lost_calls(counts)
        if lost * 2 > counts.count:
            return f"A reply ended in open reasoning or a broken tool call ({counted(lost, 'time')})"
        return f"A reply ended in an error of the engine ({counted(counts.count - lost, 'time')})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if _lost_calls(counts) * 2 > counts.count:
            match counts.commonest(*_LOST_CALL_FORMS):
                case "old-thinking":
                    return f"Try {setup.newer_build}: upstream since 4 August 2026 recovers such calls."
                case "thinking":
                    return f"Turn thinking off for work with tools, or try {setup.newer_build}."
            return f"Raise the client's output limit if it cuts calls short, or try {setup.newer_build}."
        if counts.forms[SPECULATIVE]:
            where = "from server.args" if setup.managed else "from the command line"
            return f"Turn speculative decoding off: remove the --mtp and --dspark flags {where}."
        restart = "ds4ctl restarts the server after three in a row" if setup.managed else "Restart the server"
        return f"{restart}. If the errors began with an update, {setup.earlier_build}."


def _lost_calls(counts: FindingCounts) -> int:
    return sum(counts.forms[form] for form in _LOST_CALL_FORMS)


class DecodeStall(Detector):
    id = "decode-stall"

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.StallEvent):
            text = f"the request of {event.tokens} tokens logged again, {event.seconds:.0f}s late"
            form = "asleep" if event.asleep else "awake"
            counts = self.count(event.time, form, [Line(event.time, text)], round(event.seconds))
            counts.seconds += event.seconds
        elif isinstance(event, ev.ServerEvent) and event.failure and str(event.reason).startswith("stalled:"):
            self.count(event.time, "hung", [Line(event.time, str(event.reason))])

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.seconds >= _STALL_WORTH_REPORTING_SECONDS or counts.forms["hung"] > 0

    def summary(self, counts: FindingCounts, period: Period) -> str:
        longest = f", for up to {format_duration(counts.largest)}" if counts.largest else ""
        asleep = " while the machine slept" if counts.forms["asleep"] == counts.count else ""
        return f"A request stood still{asleep} ({counted(counts.count, 'time')}{longest})"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if setup.managed:
            awake = "leave server.keep_awake on, and a laptop's lid open"
        else:
            tool = "caffeinate -is" if setup.backend == "metal" else "systemd-inhibit"
            awake = f"run the server under `{tool}`"
        if counts.forms["asleep"] == counts.count:
            return f"Keep the machine awake: {awake}."
        advice = "Look for swapping or another program on the GPU, and close what else uses memory."
        if setup.backend == "metal":
            advice += " Unset DS4_METAL_NO_RESIDENCY and DS4_METAL_DISABLE_QUEUE_KEEPALIVE if they are set."
        # The server's own clock runs on through a Mac's sleep, so there the log cannot rule that out.
        if setup.backend in ("metal", "cpu", None) or counts.forms["asleep"]:
            advice += f" If the machine slept then, {awake}."
        return advice


class RunawayReply(Detector):
    id = "runaway-reply"

    def on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.ToolCallEvent) and event.problem == "runaway":
            tokens = event.tokens or 0
            form = "short" if tokens < _SHORT_CALL_TOKENS else "long"
            self.count(event.time, form, [Line(event.time, event.message)], tokens).seconds += (
                event.seconds or 0
            )

    def passes_threshold(self, counts: FindingCounts, period: Period) -> bool:
        return counts.forms["long"] > 0 or fails_repeatedly(counts, period)

    def summary(self, counts: FindingCounts, period: Period) -> str:
        times = counted(counts.count, "time")
        return f"A reply ran to its limit in one tool call ({times}, up to {counts.largest:,} tokens)"

    def remedy(self, counts: FindingCounts, period: Period, setup: ServerSetup) -> str:
        if not counts.forms["long"]:
            return "If the call was meant to be that long, raise the client's output limit (max_tokens)."
        return (
            "If the model was repeating itself, avoid temperature 0, and lower the client's max_tokens "
            "(or the server's --tokens, if the client sends none). If it was writing a large file, ask for "
            "it in parts."
        )
