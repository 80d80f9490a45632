"""Each finding in words: what happened, and the one thing to change on this server."""

from ds4ctl.doctor.counts import FindingCounts, Period
from ds4ctl.doctor.finding import Setup
from ds4ctl.doctor.thresholds import written_a_day
from ds4ctl.units import GIB, MIB, counted, format_size

_WIDER_STEP = 30_000
_REWRITES = {
    "reply": "did not send back the reply as the server wrote it",
    "early": "changed text early in the prompt",
    "late": "changed text that it had sent before",
}
_MORE_GPU_MEMORY = {
    "metal": "raise the GPU's share of memory with `sudo sysctl iogpu.wired_limit_mb=N`",
    "rocm": "raise the GPU's share of memory with the kernel options amdgpu.gttsize and ttm.pages_limit",
}


def _commonest(tally: FindingCounts, *forms: str) -> str | None:
    form = max(forms, key=lambda form: tally.kinds[form])
    return form if tally.kinds[form] else None


def _share(part: int, whole: int) -> str:
    """Never rounded to all or nothing."""
    if part >= whole:
        return "100%"
    share = part / whole
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def summary(name: str, tally: FindingCounts, period: Period) -> str:
    what = _what_happened(name, tally, period)
    if not tally.tokens:
        return f"{what}."
    bound = "up to " * bool(tally.kinds["unshown"])
    share = "" if bound else f" ({_share(tally.tokens, period.prefilled)} of all prefill)"
    return f"{what}, so {bound}{tally.tokens:,} tokens were prefilled again{share}."


def _what_happened(name: str, tally: FindingCounts, period: Period) -> str:
    kinds, paid = tally.kinds, tally.kinds["paid"]
    times = counted(tally.count - paid, "time")
    match name:
        case "early-eviction":
            young = (
                f"Eviction took {counted(kinds['young'], 'checkpoint')} unused within a minute of the store"
            )
            needed = f"{counted(paid, 'request')} needed a checkpoint that had just been evicted"
            return ", and ".join([young] * bool(kinds["young"]) + [needed] * bool(paid))
        case "history-rewritten":
            form = _commonest(tally, *_REWRITES) or "late"
            return f"In {counted(tally.count, 'request')} the client {_REWRITES[form]}"
        case "slot-stealing":
            thief = "a side request" if _commonest(tally, "rival", "side") == "side" else "another one"
            return f"A conversation came back after {thief} took its slot ({counted(tally.count, 'time')})"
        case "repeated-prompt":
            return f"A prompt was sent again and not reused ({counted(tally.count, 'time')})"
        case "cold-limit" if kinds["consumed"]:
            return "A checkpoint over the cold limit was deleted when it was loaded"
        case "cold-limit":
            return f"A first prompt was too long for a cold checkpoint (up to {tally.largest:,} tokens)"
        case "no-disk-cache":
            return "The server ran with no disk cache"
        case "store-failing":
            return f"A checkpoint could not be written ({times})"
        case "load-failing":
            return f"A checkpoint could not be loaded ({times})"
        case "gpu-fault":
            return "The GPU faulted, after which the server can answer but not generate"
        case "out-of-memory":
            return "The server ran out of memory"
        case "prefill-failing":
            return f"The engine failed during a prefill ({times})"
    total, daily = format_size(period.written.total()), format_size(written_a_day(period))
    rate = "in less than a day" if period.last - period.first < 86400 else f"at {daily} a day"
    return f"Checkpoints wrote {total} to the disk {rate}"


def _flag(setup: Setup, flag: str) -> str:
    return f"Add `{flag}` to server.args" if setup.managed else f"Start the server with `{flag}`"


def _doubled(budget: int) -> int:
    return max(2 * budget, 32 * GIB)


def _more_room(setup: Setup) -> str:
    doubled = setup.budget and _doubled(setup.budget)
    now = f" from {format_size(setup.budget)}" if setup.budget else ""
    if setup.managed and doubled:
        return f'Raise the budget{now}: `ds4ctl config set cache.budget "{doubled // GIB} GiB"`.'
    if doubled:
        return f"Raise the budget{now}: `--kv-disk-space-mb {doubled // MIB}`."
    return "Double the budget, which is --kv-disk-space-mb."


def remedy(name: str, tally: FindingCounts, period: Period, setup: Setup) -> str:
    kinds = tally.kinds
    update = "`ds4ctl update`" if setup.managed else "a newer ds4"
    match name:
        case "early-eviction":
            return _against_eviction(setup)
        case "history-rewritten":
            if _commonest(tally, *_REWRITES) == "reply":
                fix = "Have the client send back each reply unchanged, with its reasoning"
                fix += " (in pi: requiresReasoningContentOnAssistantMessages)."
            else:
                fix = "Keep the history append-only: no timestamp or changing tools in the system prompt,"
                fix += " and no proxy that compresses or injects text."
            where = "`ds4ctl doctor --show-text`" if setup.managed else "`ds4ctl cache diff`"
            return fix + f" {where} shows the first difference." * (setup.has_cache is not False)
        case "slot-stealing":
            return _against_stealing(tally, setup)
        case "repeated-prompt":
            return (
                "Set the client's timeout above the longest prefill (in Claude Code: "
                "CLAUDE_STREAM_IDLE_TIMEOUT_MS), and let a long prefill finish before sending it again."
            )
        case "cold-limit":
            if (setup.cold_max or 0) >= tally.largest:
                return f"None is needed: the limit is now {setup.cold_max:,} tokens."
            limit = max(
                setup.ctx or 0, -(-tally.largest * 3 // 20_000) * 10_000 * (not setup.ctx), tally.largest
            )
            return f"{_flag(setup, f'--kv-cache-cold-max-tokens {limit}')}."
        case "no-disk-cache":
            if setup.has_cache:
                return "None is needed: the server has a disk cache now."
            if setup.managed or kinds["directory"]:
                return "Make the cache directory writable, or name another, and restart the server."
            return "Start the server with `--kv-disk-dir DIR --kv-disk-space-mb 32768`."
        case "store-failing":
            return {
                "budget": f"One checkpoint is larger than the whole budget. {_more_room(setup)}",
                "staging": "Free space in /tmp, where each checkpoint is staged whatever TMPDIR says.",
                "space": "Free space on the cache's disk, or lower the budget to what it can hold.",
            }.get(
                _commonest(tally, "budget", "staging", "space") or "",
                "Check that the cache directory exists and is writable, and that its disk has room.",
            )
        case "load-failing":
            if kinds["format"]:
                return "Another build wrote these files. Give each build its own cache directory."
            if kinds["corrupt"] == tally.count - kinds["paid"]:
                return "The server removed these files. If it goes on, check the disk."
            where = "" if setup.managed else " --dir DIR"
            return f"The file stays and hides shorter ones, so delete it: `ds4ctl cache prune NAME{where}`."
        case "gpu-fault" if setup.managed:
            return "ds4ctl restarts the server after a fatal fault. If it recurs, try `ds4ctl rollback`."
        case "gpu-fault":
            return "Restart the server, and keep its cache. If it recurs, go back to the last good commit."
        case "prefill-failing" if kinds["first-token"]:
            return f"A failure at token 0 usually means too little memory. {_against_memory(tally, setup)}"
        case "prefill-failing":
            return (
                "Restart the server. If it fails again from the same cached length, delete that checkpoint, "
                f"or try {update}: builds since 25 May 2026 discard it themselves."
            )
        case "out-of-memory":
            return _against_memory(tally, setup)
    return _against_wear(period, setup)


def _against_memory(tally: FindingCounts, setup: Setup) -> str:
    more = _MORE_GPU_MEMORY.get(_commonest(tally, "metal", "cuda", "rocm") or setup.backend or "")
    less = "--batched-session" if setup.slots > 1 else "server.ctx" if setup.managed else "--ctx"
    first = f"Close what else uses memory, or {more}" if more else "Close what else uses memory"
    return f"{first}. Failing that, lower {less}."


def _against_eviction(setup: Setup) -> str:
    if setup.managed and not setup.governed:
        return "Let ds4ctl choose what to evict: `ds4ctl config set cache.policy lineage`."
    if setup.managed:
        return _more_room(setup)
    room = f"--kv-disk-space-mb {_doubled(setup.budget) // MIB}" if setup.budget else "--kv-disk-space-mb"
    fix = (
        "Run the server under ds4ctl (`ds4ctl init`, then `ds4ctl up`), whose governor spares fresh "
        f"checkpoints and deletes stale ones. A larger budget (`{room}`) helps until that fills too."
    )
    if setup.eviction in ("original", "token-keyed"):
        return f"{fix} Update ds4 as well: builds before 15 May 2026 can evict the file just stored."
    return fix


def _against_stealing(tally: FindingCounts, setup: Setup) -> str:
    if _commonest(tally, "rival", "side") == "side":
        return (
            "Turn off the client's side requests, such as titles (in Claude Code: "
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1), or send them to another model."
        )
    flag = _flag(setup, f"--batched-session {setup.slots + 1}")
    if setup.slots > 1:
        return f"{flag}. On some builds a slot fills only once two requests overlap, so overlap two once."
    if setup.eviction not in (None, "upstream"):
        return f"Update ds4, since this build has only one slot. Then: {flag[0].lower()}{flag[1:]}."
    return f"{flag} (builds since 18 July 2026), so that each keeps a slot. It costs memory."


def _against_wear(period: Period, setup: Setup) -> str:
    step = setup.continued
    if period.written["continued"] >= period.written["evict"] and step != 0:
        wider = max(_WIDER_STEP, 2 * (step or 0))
        return f"{_flag(setup, f'--kv-cache-continued-interval-tokens {wider}')}. Each miss then costs more."
    return (
        "Most of it is conversations leaving memory. Stop the misses behind that: keep the history "
        "append-only, and give each conversation a slot. The budget does not limit writes."
    )
