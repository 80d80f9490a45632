"""Findings about replies that fail, stand still, are stopped, or do not end."""

from ds4ctl.clients.table import Purpose
from ds4ctl.doctor.client_advice import advice_for, settings_advice
from ds4ctl.doctor.rule import Case, Rule, Text, breakage, fails_repeatedly, happens, is_answer
from ds4ctl.doctor.server_setup import SPECULATION_FLAGS
from ds4ctl.units import counted, format_duration

_STALL_WORTH_REPORTING_SECONDS = 60
# Stopping a short reply to correct it is ordinary work.
_LONG_REPLY_TOKENS = 4096
_NOT_THE_HISTORY = "The client's history is not at fault."
_KEEP_AWAKE: dict[str | None, str] = {
    "metal": "run the server under `caffeinate -is`",
    **dict.fromkeys(("cuda", "rocm"), "run the server under `systemd-inhibit`"),
}
_FOR_LOST_CALLS: dict[str, Text] = {
    "old-thinking": "Try {setup.newer_build}: upstream since 4 August 2026 recovers such calls.",
    "thinking": "Turn thinking off for work with tools, or try {setup.newer_build}.",
    "invalid": "The model wrote malformed calls. Lower the temperature, or try {setup.newer_build} or "
    "a less quantised model.",
    "cut": "Raise the client's output limit if it cuts calls short, or try {setup.newer_build}.",
}


def _lost_calls(case: Case) -> int:
    return sum(case.counts.forms[form] for form in _FOR_LOST_CALLS)


def _replies_fail_often(case: Case) -> bool:
    # Every model writes a bad call now and then, so the bar for those rises with the traffic.
    lost = _lost_calls(case)
    return lost * 50 >= max(case.period.turns, 1) or (case.counts.count > lost and fails_repeatedly(case))


def _how_replies_failed(case: Case) -> str:
    lost = _lost_calls(case)
    if lost * 2 > case.counts.count:
        return f"A reply ended in open reasoning or a broken tool call ({counted(lost, 'time')})"
    return f"A reply ended in an error of the engine ({counted(case.counts.count - lost, 'time')})"


def _after_failed_replies(case: Case) -> str:
    setup = case.setup
    if _lost_calls(case) * 2 > case.counts.count:
        return case.say(_FOR_LOST_CALLS)
    if case.counts.forms["speculative"] and setup.may_have(*SPECULATION_FLAGS):
        return f"Turn speculative decoding off: {setup.no_speculation}."
    restart = "ds4ctl restarts the server after three in a row" if setup.managed else "Restart the server"
    return f"{restart}. If the errors began with an update, {setup.earlier_build}."


def _processor(case: Case) -> str:
    return "CPU" if case.setup.backend == "cpu" else "GPU"


def _after_slow_replies(case: Case) -> str:
    advice = (
        f"The log does not show why. Look for another program on the {_processor(case)}, a limit on "
        "power or heat, and swapping."
    )
    if case.setup.backend == "cpu" or not case.setup.may_have(*SPECULATION_FLAGS):
        return advice
    return f"{advice} Speculative decoding, if it is on, can also stop paying."


def _after_lost_state(case: Case) -> str:
    advice = f"Try {case.setup.newer_build}."
    if case.counts.commonest("fork", "appended", "dropped") == "dropped":
        if case.setup.may_have(*SPECULATION_FLAGS):
            advice += f" Speculative decoding is a known cause: {case.setup.no_speculation}."
        return f"{advice} {_NOT_THE_HISTORY}"
    return (
        f"{advice} The server's tokens for a reply probably differ from those of the same text sent back. A "
        "client that edits the inside of a reply or of a tool call would look the same."
    )


def _what_was_stopped(case: Case) -> str:
    counts = case.counts
    replies, tokens = counts.forms["thrown-replies"], counts.forms["thrown-tokens"]
    thrown = f"{tokens:,} tokens were thrown away in {counted(replies, 'stopped request')}"
    if not (form := counts.commonest("reply", "resent", "prefill", "discarded")):
        return thrown
    what = "stopped reply" if form in ("reply", "resent") else "cancelled prefill"
    lost = f"{what} cost the server its conversation ({counted(counts.count, 'time')})"
    return f"{thrown}, and a {lost}" if tokens >= _LONG_REPLY_TOKENS else f"A {lost}"


def _let_reply_finish(case: Case) -> str:
    clients = case.counts.clients
    timeouts = advice_for(clients, settings_advice(Purpose.WAIT)) if clients else ""
    return (
        "Let a long reply finish. If you did not stop it, raise the client's time limit for a whole "
        f"reply, or lower the reasoning effort.{timeouts}"
    )


def _how_it_stalled(case: Case) -> str:
    counts = case.counts
    longest = f", for up to {format_duration(counts.largest)}" if counts.largest else ""
    asleep = " while the machine slept" if counts.forms["asleep"] == counts.count else ""
    return f"A request stood still{asleep} ({counted(counts.count, 'time')}{longest})"


def _after_stalls(case: Case) -> str:
    counts, _, setup = case
    awake = _KEEP_AWAKE.get(setup.backend, "turn its sleep off while the server runs")
    if setup.managed:
        awake = "leave server.keep_awake on, and a laptop's lid open"
    if counts.forms["asleep"] == counts.count:
        return f"Keep the machine awake: {awake}."
    advice = (
        f"Look for swapping or another program on the {_processor(case)}, and close what else uses memory."
    )
    if setup.backend == "metal":
        advice += " Unset DS4_METAL_NO_RESIDENCY and DS4_METAL_DISABLE_QUEUE_KEEPALIVE if they are set."
    # The server's own clock runs on through a Mac's sleep, so there the log cannot rule that out.
    if setup.backend in ("metal", "cpu", None) or counts.forms["asleep"]:
        advice += f" If the machine slept then, {awake}."
    return advice


def _let_prefill_finish(case: Case) -> str:
    clients = case.counts.clients
    timeouts = advice_for(clients, settings_advice(Purpose.WAIT)) if clients else ""
    advice = "Let a long prefill finish. If you did not cancel it, raise the client's timeout."
    return f"{advice}{timeouts} {_NOT_THE_HISTORY}"


REPLIES_FAILING = breakage("replies-failing", _how_replies_failed, _after_failed_replies, _replies_fail_often)
DECODE_STALL = Rule(
    "decode-stall",
    _how_it_stalled,
    _after_stalls,
    threshold=lambda case: (
        case.counts.seconds >= _STALL_WORTH_REPORTING_SECONDS or "hung" in case.counts.forms
    ),
)
RUNAWAY_REPLY = Rule(
    "runaway-reply",
    {
        form: f"A reply ran to its limit in {where} ({{times}}, up to {{counts.largest:,}} tokens)"
        for form, where in {
            "long": "one tool call",
            "reasoning": "its reasoning, and gave no answer",
            "short": "one tool call",
        }.items()
    },
    {
        "long": "If the model was repeating itself, avoid temperature 0, and lower the client's max_tokens "
        "(or the server's --tokens, if the client sends none). If it was writing a large file, ask for "
        "it in parts.",
        "reasoning": "Lower the reasoning effort or turn thinking off, or raise the client's output limit "
        "(max_tokens).",
        "short": "If the call was meant to be that long, raise the client's output limit (max_tokens).",
    },
    threshold=lambda case: case.counts.largest >= _LONG_REPLY_TOKENS or fails_repeatedly(case),
)
INTERRUPTED_TURN = Rule(
    "interrupted-turn",
    _what_was_stopped,
    {
        "reply": "In a long conversation, let a reply finish and then correct it, since a stop costs a "
        f"prefill. {_NOT_THE_HISTORY}",
        "prefill": _let_prefill_finish,
        "discarded": lambda case: (
            f"A cancelled prefill deletes the checkpoint that it began from. {_let_prefill_finish(case)}"
        ),
        "resent": _let_reply_finish,
        "": _let_reply_finish,
    },
    threshold=lambda case: (
        case.counts.forms["thrown-tokens"] >= _LONG_REPLY_TOKENS * max(case.period.turns / 100, 1)
    ),
)
SLOW_DECODE = Rule(
    "slow-decode",
    "A reply was written far more slowly than others of its length ({times})",
    _after_slow_replies,
    threshold=happens,
    chance=is_answer,
)
SERVER_LOST_STATE = Rule(
    "server-lost-state",
    {
        "dropped": "The server dropped its conversation, though the prompt went on from it ({times})",
        "fork": "The prompt only grew, and yet parted from the server's memory inside an old reply ({times})",
        "appended": "The client only added messages, and yet the server could not go on ({times})",
    },
    _after_lost_state,
)
_FOR_REPAIRS: dict[str, Text] = {
    "forced": "Try {setup.newer_build}: upstream since 4 August 2026 forces no `</think>`.",
    "second-try": "Have the client stream: only an unstreamed reply gets a hidden second try.",
    "rebuild": lambda case: case.say(
        "Remove --disable-exact-dsml-tool-replay if it is set, or try {setup.newer_build}."
        if case.setup.may_have("--disable-exact-dsml-tool-replay")
        else "Try {setup.newer_build}."
    ),
    "repair": "Try {setup.newer_build}.",
}
SERVER_REPAIRED_REPLY = Rule(
    "server-repaired-reply",
    lambda case: case.say(
        "The server rewrote a tool call in its memory, and had to rebuild the rest ({times})"
        if case.counts.forms["rebuild"] * 2 > case.counts.count
        else "The server repaired a tool call, and its memory then differed from the client's ({times})"
    ),
    lambda case: f"{case.say(_FOR_REPAIRS)} {_NOT_THE_HISTORY}",
)
