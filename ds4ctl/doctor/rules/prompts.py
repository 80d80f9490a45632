"""Findings about what clients send: changed, repeated, competing and overlong prompts."""

from ds4ctl.clients.table import CLIENTS, Purpose
from ds4ctl.doctor.client_advice import advice_for, client_name, named, settings_advice
from ds4ctl.doctor.rule import Case, Rule, fails_repeatedly, happens
from ds4ctl.units import counted

_LONG_CONVERSATION = 32_768
_WHAT_THE_CLIENT_DID = {
    "reply": "did not send back the reply as the server wrote it",
    "reply-end": "did not send back the reply as the server wrote it",
    "call": "sent back a tool call that differed from the one in the server's memory",
    "early": "changed text early in the prompt",
    "late": "changed text that it had sent before",
    "system": "changed the system prompt",
    "tools": "changed the tools",
    "history": "changed an earlier message",
    "": "changed text that it had sent before",
}
_FOR_REPLIES = {"pi": "the model needs `reasoning: true`"}
_FOR_LATE_SYSTEM = {
    **settings_advice(Purpose.NO_LATE_SYSTEM),
    "codex": "a change of plan mode or of the sandbox mode adds a late system message",
}
_FOR_HISTORY = {
    "opencode": "a new date or a switch to plan mode changes the system prompt, and no setting stops that",
    "pi": "a change to AGENTS.md changes the system prompt, so start a new session after one",
}
_FOR_SIDE_REQUESTS = {**settings_advice(Purpose.NO_SIDE_REQUESTS), "codex": "no setting stops the title"}


def _how_to_keep_replies(case: Case, form: str) -> str:
    if form == "call":
        return (
            "Either the client changes the call's id or arguments, or the server writes the call out "
            "differently the second time. Have the client send calls back unchanged, or try "
            f"{case.setup.newer_build}."
        )
    clients, setup = case.counts.clients, case.setup
    if form == "reply-end":
        return "Have the client send back each reply unchanged, and not trimmed."
    if setup.restores_reasoning and clients:
        return (
            "Have the client send back each reply's text and calls unchanged. The proxy puts back reasoning "
            "that is left out, unless it has been restarted since or the context is nearly full."
        )
    advice = "Have the client send back each reply unchanged, with its reasoning."
    if setup.managed and clients:
        return f"{advice} The proxy does that for it after `ds4ctl config unset proxy.restore_reasoning`."
    return advice + advice_for(clients, _FOR_REPLIES)


def _how_to_keep_prompts(case: Case, form: str | None) -> str:
    clients, setup = case.counts.clients, case.setup
    advice = (
        "Keep the history append-only: no timestamp or changing tools in the system prompt, and no "
        "proxy that compresses or injects text."
    )
    if not clients:
        return f"{advice} A late system message also changes the start of the prompt."
    names = {client_name(each) for each in clients}
    # By default, the proxy inlines the late system messages of the clients that are known to send them.
    is_inlined = (
        names <= _FOR_LATE_SYSTEM.keys() if setup.inlines_late_system is None else setup.inlines_late_system
    )
    if form == "system" and not is_inlined and not names <= _FOR_HISTORY.keys():
        advice += (
            " If the client sends late system messages, run "
            "`ds4ctl config set proxy.inline_late_system_messages true`."
            + advice_for(clients, _FOR_LATE_SYSTEM)
        )
    return advice + advice_for(clients, _FOR_HISTORY) if form in ("system", "tools") else advice


def _how_to_keep_history(case: Case) -> str:
    form = case.counts.commonest(*filter(None, _WHAT_THE_CLIENT_DID))
    if form in ("reply", "reply-end", "call"):
        remedy = _how_to_keep_replies(case, form)
    else:
        remedy = _how_to_keep_prompts(case, form)
    if not case.counts.clients and form != "call":
        remedy += (
            " The log alone cannot rule out the server, so if the client changes nothing, try "
            f"{case.setup.newer_build}."
        )
    if case.setup.has_cache is False:
        return remedy
    command = "ds4ctl doctor --show-text" if case.setup.managed else "ds4ctl cache diff"
    return f"{remedy} `{command}` shows the first difference."


def _how_to_keep_images(case: Case) -> str:
    advice, counts = "Have the client keep earlier images as they were", case.counts
    if counts.forms["side"] + counts.forms["rival"] > counts.count / 2:
        advice = "Keep other requests away while a conversation has images"
    return f"{advice}, or ask about images in a separate short conversation."


def _how_to_wait(case: Case) -> str:
    if case.counts.forms["answered"] * 2 > case.counts.count:
        return (
            "The first reply had ended, so no timeout is to blame. The server cannot go back to the "
            "start of a reply, so correct a reply with a new message instead of asking for it again."
        )
    # The four clients' timeouts are too many to list when it is not known which one it was.
    timeouts = advice_for(case.counts.clients, settings_advice(Purpose.WAIT)) if case.counts.clients else ""
    return (
        "Set the client's timeout above the longest prefill, as `ds4ctl launch` does, and let a long "
        f"prefill finish before sending it again.{timeouts}"
    )


def _competes_often(case: Case) -> bool:
    counts, turns = case.counts, case.period.turns
    is_heavy = counts.count > 0 and counts.largest >= _LONG_CONVERSATION and counts.count * 3 >= turns
    recurs = counts.forms["recurring"] * 20 >= turns or counts.charged_turns >= 3
    return is_heavy or (recurs and counts.count >= 3 and counts.count * 10 >= turns)


def _who_took_the_slot(case: Case) -> str:
    displacer = case.say({"rival": "another one", "side": "a side request", "": "another one"})
    if case.counts.clients:
        displacer += f" of {named(case.counts.clients)}"
    return f"A conversation came back after {displacer} took its slot ({counted(case.counts.count, 'time')})"


def _how_to_share_slots(case: Case) -> str:
    counts, _, setup = case
    if counts.commonest("rival", "side") == "side":
        switches = advice_for(counts.clients, _FOR_SIDE_REQUESTS)
        return f"Turn off side requests, such as titles, or send them to another server.{switches}"
    if setup.fills_empty_slots:
        add = setup.how_to_add_flag(f"--batched-session {setup.slots + 1}")
        return f"{add}, so that each keeps a slot. It costs the memory of another context."
    return (
        "Let one conversation finish before the next goes on, or give one of them another server. "
        "More slots help only on builds since about October 2026."
    )


def _compactions(case: Case) -> int:
    return case.counts.forms["compacted"] + case.counts.forms["cramped"]


def _lacks_room(case: Case) -> bool:
    """A compaction now and then is how clients work."""
    compacted = case.counts.forms["compacted"]
    return case.counts.count > compacted or (compacted >= 2 and compacted * 10 >= case.period.turns)


def _how_full(case: Case) -> str:
    counts = case.counts
    size = f"{counts.largest:,} tokens of {counts.detail}" if counts.largest and counts.detail else ""
    if refused := counts.forms["refused"]:
        facts = ", ".join(filter(None, (counted(refused, "time"), size)))
        return f"A prompt was refused as too long for the context ({facts})"
    if compactions := _compactions(case):
        return case.say(
            f"The context of {counts.detail} tokens left so little room that {{client}} compacted its "
            f"conversation ({counted(compactions, 'time')})"
        )
    return f"A conversation has nearly filled the context ({size})"


def _how_to_make_room(case: Case) -> str:
    counts, _, setup = case
    advice = "Tell the client the context's size, so that it compacts in time."
    client = CLIENTS.get(client_name(max(counts.clients, key=counts.clients.__getitem__, default="")))
    if client and _compactions(case) and not counts.forms["refused"]:
        least = f", to {client.smallest_context:,} or more," if counts.forms["cramped"] else ""
        return f"Raise {setup.ctx_setting}{least} if memory allows. The client's history is not at fault."
    if client and setup.ctx:
        name = next(
            each.name for each in client.settings if each.purpose == Purpose.CONTEXT and each.value == "$ctx"
        )
        advice = (
            f"{client.title} compacts in time if it knows the size, which `ds4ctl launch {client.name}` "
            f"tells it ({name.replace('$model', 'MODEL')}={setup.ctx})."
        )
    return (
        f"Compact the conversation, or start a new one. {advice} For more room, raise {setup.ctx_setting} "
        "if memory allows."
    )


HISTORY_REWRITTEN = Rule(
    "history-rewritten",
    {form: f"In {{requests}} {{client}} {deed}" for form, deed in _WHAT_THE_CLIENT_DID.items()},
    _how_to_keep_history,
)
IMAGES_BYPASS_CACHE = Rule(
    "images-bypass-cache",
    "In {requests} the images differed from those in memory, and a request with images never uses the "
    "disk cache",
    _how_to_keep_images,
    threshold=fails_repeatedly,
)
REPEATED_PROMPT = Rule(
    "repeated-prompt",
    "In {requests} {client} sent a prompt again, and it was not reused",
    _how_to_wait,
    threshold=lambda case: happens(case) and case.counts.forms["over-cold-limit"] * 4 >= case.period.turns,
)
SLOT_STEALING = Rule("slot-stealing", _who_took_the_slot, _how_to_share_slots, threshold=_competes_often)
CONTEXT_FULL = Rule("context-full", _how_full, _how_to_make_room, threshold=_lacks_room)
