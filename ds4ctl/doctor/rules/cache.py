"""Findings about the disk cache: checkpoints that are missing, lost, unreadable or too many."""

import math

from ds4ctl.api.events import Event, RequestEvent, StoreEvent
from ds4ctl.api.findings import SettingChange
from ds4ctl.doctor.rule import Case, Rule, fails_repeatedly, happens
from ds4ctl.ds4.flags import COLD_MAX_FLAG, CONTINUED_FLAG
from ds4ctl.units import GIB, MIB, counted, format_size

STORE_FAILURES = ("budget", "staging", "space")
"""The forms of `store-failing`. Each is a word of the server's message."""
_DAY = 86400
_LEAST_WRITTEN = 100 * GIB
_LEAST_WRITTEN_A_DAY = 25 * GIB


def _is_disk_hit(event: Event) -> bool:
    return isinstance(event, RequestEvent) and event.source == "disk"


def _budget_for_one_file(case: Case) -> SettingChange | None:
    is_too_small, budget = case.counts.commonest(*STORE_FAILURES) == "budget", case.setup.larger_budget
    return case.setup.budget_change(budget) if is_too_small and budget else None


def _after_failed_loads(case: Case) -> str:
    if case.counts.forms["format"]:
        return "Another build wrote these files. Give each build its own cache directory."
    if case.counts.forms["corrupt"] == case.counts.occurrences:
        return "The server removed these files. If it goes on, check the disk."
    where = "" if case.setup.managed else " --dir DIR"
    return f"The file stays and hides shorter ones, so delete it: `ds4ctl cache prune NAME{where}`."


def _what_was_evicted(case: Case) -> str:
    parts = []
    if young := case.counts.forms["young"]:
        parts.append(f"Eviction took {counted(young, 'checkpoint')} unused within a minute of the store")
    if needed := case.counts.forms["needed"]:
        parts.append(f"{counted(needed, 'request')} needed a checkpoint that had just been evicted")
    return ", and ".join(parts)


def _how_to_evict_less(case: Case) -> str:
    setup = case.setup
    if not setup.managed:
        size = f" {setup.larger_budget // MIB}" if setup.larger_budget else ""
        remedy = (
            "Run the server under ds4ctl (`ds4ctl init`, then `ds4ctl up`), whose governor spares fresh "
            f"checkpoints and deletes stale ones. A larger budget (`--kv-disk-space-mb{size}`) helps until "
            "that fills too."
        )
        if setup.eviction in ("original", "token-keyed"):
            remedy += " Update ds4 as well: builds before 15 May 2026 can evict the file just stored."
        return remedy
    if not setup.governed:
        return "Let ds4ctl choose what to evict: `ds4ctl config set cache.policy lineage`."
    if not (setup.advised_budget and setup.budget):
        return "Run `ds4ctl cache simulate`, which finds the budget that this node's history needs."
    if setup.advised_budget <= setup.budget:
        return (
            f"Keep the budget of {format_size(setup.budget)}: on this node's history, no larger one that "
            "fits the disk saves much. `ds4ctl cache simulate` has the figures."
        )
    return setup.how_to_raise_budget(setup.advised_budget)


def _change_to_evict_less(case: Case) -> SettingChange | None:
    setup, advised = case.setup, case.setup.advised_budget
    if not setup.governed:
        return SettingChange("cache.policy", "lineage")
    return setup.budget_change(advised) if advised and setup.budget and advised > setup.budget else None


def _meets_cold_limit_often(case: Case) -> bool:
    forms = case.counts.forms
    return forms["first"] > 0 and (forms["first"] * 20 >= case.period.turns or forms["again"] >= 2)


def _cold_limit(case: Case) -> int:
    with_room_to_grow = math.ceil(case.counts.largest * 1.5 / 10_000) * 10_000
    return max(case.setup.ctx or with_room_to_grow, case.counts.largest)


def _how_to_store_openings(case: Case) -> str:
    advice = f"{case.setup.how_to_add_flag(f'{COLD_MAX_FLAG} {_cold_limit(case)}')}."
    if case.setup.continued == 0:
        return advice
    return (
        f"{advice} The server stores an opening only if it finds none of it cached, so also delete any "
        "`continued` checkpoints of that opening, once."
    )


def _interval_to_set(case: Case) -> int | None:
    """None if no interval would help."""
    is_off_grid = case.counts.commonest("off-grid", "off", "interval") == "off-grid"
    return None if is_off_grid else case.setup.advised_interval


def _how_to_save_on_the_way(case: Case) -> str:
    if interval := _interval_to_set(case):
        add = case.setup.how_to_add_flag(f"{CONTINUED_FLAG} {interval}")
        return f"{add}. A multiple of that writes less, and makes each miss cost more."
    return (
        "The server saves only where a chunk ends exactly on the interval, which a prefill that resumes "
        "between two chunks may never do. No setting changes that. "
        + case.setup.upstream_fix(903, "2026-08-30", "saves as soon as a prefill has crossed an interval")
    )


def _has_the_interval(case: Case) -> str | None:
    interval = case.setup.continued
    is_set = interval and _interval_to_set(case) and case.setup.schedule.step == case.setup.advised_interval
    return f"A checkpoint is saved every {interval:,} tokens." if is_set else None


def _written_a_day(case: Case) -> float:
    """The forms of `write-volume` count bytes, by the store's reason."""
    return case.counts.forms.total() / max((case.period.last - case.period.first) / _DAY, 1)


def _how_much_was_written(case: Case) -> str:
    written = f"Checkpoints wrote {format_size(case.counts.forms.total())} to the disk"
    if case.period.last - case.period.first < _DAY:
        return f"{written} in less than a day"
    return f"{written} at {format_size(_written_a_day(case))} a day"


def _wider_interval(case: Case) -> int | None:
    """About twice the interval, if that would help. It ends with a prefill chunk, or saves are skipped."""
    setup, written = case.setup, case.counts.forms
    if written["continued"] < written["evict"] or setup.continued == 0:
        return None
    schedule = setup.schedule
    return schedule.interval_near(max(2 * schedule.step, schedule.prefill_step + 1))


def _how_to_write_less(case: Case) -> str:
    if not (wider := _wider_interval(case)):
        return (
            "Most of it is conversations leaving memory. Stop the misses behind that: keep the history "
            "append-only, and run one conversation at a time. The budget does not limit writes."
        )
    advice = f"{case.setup.how_to_add_flag(f'{CONTINUED_FLAG} {wider}')}. Each miss then costs more."
    check = f" `ds4ctl cache simulate --continued-interval {wider}` shows how much."
    return advice + check if case.setup.managed else advice


NO_DISK_CACHE = Rule(
    "no-disk-cache",
    "The server ran with no disk cache",
    lambda case: (
        "Make the cache directory writable, or name another, and restart the server."
        if case.setup.managed or case.counts.forms["directory"]
        else "Start the server with `--kv-disk-dir DIR --kv-disk-space-mb 32768`."
    ),
    threshold=happens,
    is_breakage=True,
    chance=None,
    in_place=lambda case: "The server has a disk cache." if case.setup.has_cache else None,
)
STORE_FAILING = Rule(
    "store-failing",
    "A checkpoint could not be written ({times})",
    {
        "budget": lambda case: (
            "One checkpoint is larger than the whole budget. "
            + case.setup.how_to_raise_budget(case.setup.larger_budget)
        ),
        "staging": "Free space in /tmp, where each checkpoint is staged whatever TMPDIR says.",
        "engine": "The engine could not export its state, so the disk is not at fault. Restart the "
        "server, or try {setup.newer_build}.",
        "space": "Free space on the cache's disk, or lower the budget to what it can hold.",
        "": "Check that the cache directory exists and is writable, and that its disk has room.",
    },
    threshold=fails_repeatedly,
    is_breakage=True,
    chance=lambda event: isinstance(event, StoreEvent),
    change=_budget_for_one_file,
)
LOAD_FAILING = Rule(
    "load-failing",
    "A checkpoint could not be loaded ({times})",
    _after_failed_loads,
    threshold=fails_repeatedly,
    is_breakage=True,
    chance=_is_disk_hit,
)
EARLY_EVICTION = Rule(
    "early-eviction",
    _what_was_evicted,
    _how_to_evict_less,
    threshold=lambda case: case.counts.forms["young"] * 20 >= max(case.period.stores, 1),
    chance=_is_disk_hit,
    change=_change_to_evict_less,
)
COLD_LIMIT = Rule(
    "cold-limit",
    {
        "consumed": "A checkpoint over the cold limit was deleted when it was loaded",
        "": "A first prompt was too long for a cold checkpoint (up to {counts.largest:,} tokens)",
    },
    _how_to_store_openings,
    threshold=_meets_cold_limit_often,
    chance=lambda event: isinstance(event, StoreEvent) and event.reason == "cold",
    change=lambda case: case.setup.flag_change(COLD_MAX_FLAG, _cold_limit(case)),
    in_place=lambda case: (
        f"The cold limit is {case.setup.cold_max:,} tokens."
        if (case.setup.cold_max or 0) >= case.counts.largest
        else None
    ),
)
MISSING_CHECKPOINTS = Rule(
    "missing-checkpoints",
    {
        form: f"In {{requests}} no checkpoint lay near the end of the known text, because {reason}"
        for form, reason in {
            "off-grid": "long prefills saved none on the way",
            "off": "continued saves are off",
            "interval": "the interval is no multiple of the prefill chunk",
        }.items()
    },
    _how_to_save_on_the_way,
    chance=None,
    change=lambda case: (
        case.setup.flag_change(CONTINUED_FLAG, interval) if (interval := _interval_to_set(case)) else None
    ),
    in_place=_has_the_interval,
)
RESTART_MISS = Rule(
    "restart-miss",
    "The conversation saved at shutdown was not found again ({times})",
    {
        "text": "The prompt did not begin with the saved text. Either that text holds reasoning which the "
        "client does not send back (try {setup.newer_build}), or the client changed its prompt meanwhile.",
        "mid-reply": "Restart between turns, or let open replies finish first: the saved text ended in "
        "half a reply, which the client dropped.",
        "context": "Lower the context between conversations: files from a larger one are not loaded.",
    },
)
WRITE_VOLUME = Rule(
    "write-volume",
    _how_much_was_written,
    _how_to_write_less,
    threshold=lambda case: (
        case.counts.forms.total() >= _LEAST_WRITTEN and _written_a_day(case) >= _LEAST_WRITTEN_A_DAY
    ),
    chance=None,
    change=lambda case: (
        case.setup.flag_change(CONTINUED_FLAG, wider) if (wider := _wider_interval(case)) else None
    ),
    evidence=lambda case: [
        f"reason={why}: {format_size(size)}" for why, size in case.counts.forms.most_common()
    ],
)
