"""Findings about replies that fail, stand still, are stopped, or do not end."""

from ds4ctl.clients.table import Purpose
from ds4ctl.doctor.client_advice import advice_for, settings_advice
from ds4ctl.doctor.rule import Case, Rule, Text, breakage, fails_repeatedly
from ds4ctl.units import counted, format_duration

_STALL_WORTH_REPORTING_SECONDS = 60
_NOT_THE_HISTORY = "The client's history is not at fault."
_FOR_LOST_CALLS: dict[str, Text] = {
    "old-thinking": "Try {setup.newer_build}: upstream since 4 August 2026 recovers such calls.",
    "thinking": "Turn thinking off for work with tools, or try {setup.newer_build}.",
    "invalid": "Raise the client's output limit if it cuts calls short, or try {setup.newer_build}.",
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
    if case.counts.forms["speculative"]:
        where = "from server.args" if setup.managed else "from the command line"
        return f"Turn speculative decoding off: remove the --mtp and --dspark flags {where}."
    restart = "ds4ctl restarts the server after three in a row" if setup.managed else "Restart the server"
    return f"{restart}. If the errors began with an update, {setup.earlier_build}."


def _how_it_stalled(case: Case) -> str:
    counts = case.counts
    longest = f", for up to {format_duration(counts.largest)}" if counts.largest else ""
    asleep = " while the machine slept" if counts.forms["asleep"] == counts.count else ""
    return f"A request stood still{asleep} ({counted(counts.count, 'time')}{longest})"


def _after_stalls(case: Case) -> str:
    counts, _, setup = case
    tool = "caffeinate -is" if setup.backend == "metal" else "systemd-inhibit"
    awake = f"run the server under `{tool}`"
    if setup.managed:
        awake = "leave server.keep_awake on, and a laptop's lid open"
    if counts.forms["asleep"] == counts.count:
        return f"Keep the machine awake: {awake}."
    advice = "Look for swapping or another program on the GPU, and close what else uses memory."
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
    "A reply ran to its limit in one tool call ({times}, up to {counts.largest:,} tokens)",
    {
        "long": "If the model was repeating itself, avoid temperature 0, and lower the client's max_tokens "
        "(or the server's --tokens, if the client sends none). If it was writing a large file, ask for "
        "it in parts.",
        "": "If the call was meant to be that long, raise the client's output limit (max_tokens).",
    },
    threshold=lambda case: "long" in case.counts.forms or fails_repeatedly(case),
)
INTERRUPTED_TURN = Rule(
    "interrupted-turn",
    {
        "reply": "A stopped reply cost the server its conversation ({times})",
        **dict.fromkeys(
            ("prefill", "discarded"), "A cancelled prefill cost the server its conversation ({times})"
        ),
    },
    {
        "reply": "In a long conversation, let a reply finish and then correct it, since a stop costs a "
        f"prefill. {_NOT_THE_HISTORY}",
        "prefill": _let_prefill_finish,
        "discarded": lambda case: (
            f"A cancelled prefill deletes the checkpoint that it began from. {_let_prefill_finish(case)}"
        ),
    },
)
_FOR_REPAIRS: dict[str, Text] = {
    "forced": "Try {setup.newer_build}: upstream since 4 August 2026 forces no `</think>`.",
    "second-try": "Have the client stream: only an unstreamed reply gets a hidden second try.",
    "rebuild": "Remove --disable-exact-dsml-tool-replay if it is set, or try {setup.newer_build}.",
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
