"""Findings about a server that does not start, that dies, or whose engine fails."""

from msgspec.structs import replace

from ds4ctl.api.findings import Finding
from ds4ctl.doctor.rule import Case, Rule, breakage, fails_repeatedly, happens
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.ds4.failures import DIED_LOADING, Cause

BACKENDS = ("metal", "cuda", "rocm")
"""A failure is counted in the form of each backend that its message names."""
_MORE_GPU_MEMORY = {
    "metal": "raise the GPU's share of memory with `sudo sysctl iogpu.wired_limit_mb=N`",
    "rocm": "raise the GPU's share of memory with the kernel options amdgpu.gttsize and ttm.pages_limit",
}
_CRASH_REPORTS = {"metal": "the Console app's reports", "cuda": "`journalctl -k`", "rocm": "`journalctl -k`"}
_START_REMEDIES: dict[str, str] = {
    Cause.LOCK_HELD: "Stop the other ds4 process, since only one may run at a time.",
    Cause.PORT_TAKEN: "Stop the program that holds the port, or choose another address.",
    Cause.MISSING_MODEL: "Correct the model's path, or mount its disk.",
    Cause.BAD_FLAG: "Correct or remove the flag that the message names.",
    Cause.BAD_MODEL: "Use a whole GGUF that was made for this build. A newer model needs a newer ds4.",
    Cause.BAD_BUILD: "Build for this machine's backend, and run the server from its source folder.",
    Cause.REFUSED: "Change what the message names, since starting again will not help.",
    DIED_LOADING: "If that gives no reason, look in the system's log for a crash or a kill for memory.",
}


def _how_to_start(case: Case) -> str:
    advice = _START_REMEDIES.get(case.counts.last_form, "")
    if case.setup.managed:
        return f"{advice} `ds4ctl status` shows the server's last lines, and the next step.".lstrip()
    return advice


def _how_to_free_memory(case: Case) -> str:
    advice, setup = "Close what else uses memory", case.setup
    if more := _MORE_GPU_MEMORY.get(case.counts.commonest(*BACKENDS) or setup.backend or ""):
        advice += f", or {more}"
    return f"{advice}. Failing that, lower {'--batched-session' if setup.slots > 1 else setup.ctx_setting}."


def _after_gpu_fault(case: Case) -> str:
    restart = "Restart the server, and keep its cache"
    if case.setup.managed and case.counts.forms["fatal"]:
        restart = "ds4ctl restarts the server after such a fault"
    elif case.setup.managed:
        restart = "If requests fail, run `ds4ctl restart`"
    return f"{restart}. If it recurs, {case.setup.earlier_build}."


def _after_lost_peer(case: Case) -> str:
    advice = "Read the other machine's log, and check the link."
    if not case.counts.forms["fatal"]:
        return f"{advice} A pipeline goes on once its worker is back. If requests still fail, restart both."
    if case.setup.managed:
        return f"{advice} Then restart the other machine's ds4; ds4ctl restarts this one."
    return f"{advice} Then restart ds4 on both, since a tensor-parallel pair does not connect again."


def _try_another_build(setup: ServerSetup) -> str:
    return f"If it began with an update, {setup.earlier_build}; otherwise try {setup.newer_build}."


def _how_it_died(case: Case) -> str:
    when = "during a request" if case.counts.forms["busy"] else "without shutting down"
    how = f": {case.counts.detail}" if case.counts.detail else ""
    return f"The server ended {when} ({case.say('{times}')}){how}"


def _after_crash(case: Case) -> str:
    setup = case.setup
    reports = _CRASH_REPORTS.get(setup.backend or "", "the system log")
    if case.counts.forms["killed"] == case.counts.occurrences:
        return (
            f"Something killed it, most often for lack of memory, which would show in {reports}. If so, "
            f"close what else uses memory, or lower {setup.ctx_setting}."
        )
    return f"Look in {reports} for a crash or a kill for memory. {_try_another_build(setup)}"


def _after_failed_prefills(case: Case) -> str:
    counts, _, setup = case
    if counts.forms["first-token"]:
        return f"A failure at token 0 usually means too little memory. {_how_to_free_memory(case)}"
    if counts.forms["checkpoint"] and setup.has_cache is not False:
        return (
            "Restart the server. If it fails again from the same cached length, delete that checkpoint, "
            f"or try {setup.newer_build}: builds since 25 May 2026 discard it themselves."
        )
    if counts.forms["first-prompt"]:
        return (
            "It has answered no prompt since its start, so this build may not support this model, or a "
            f"prompt of this size, on this backend. Try another build, such as {setup.newer_build}."
        )
    return f"Restart the server. {_try_another_build(setup)}"


def _how_to_move_weights(setup: ServerSetup) -> str:
    fix = setup.upstream_fix(622, "2026-07-28", "adds `--gpu-resident` to copy the weights to the card")
    return (
        f"{fix} With it, and if the model fits the card, "
        f"pass `--gpu-resident`. A model that does not fit needs `--ssd-streaming` or more cards."
    )


START_FAILED = breakage(
    "start-failed",
    "The server did not start: {counts.detail}",
    _how_to_start,
    # One crash during a load may pass.
    lambda case: case.counts.count > min(case.counts.forms[Cause.CRASH], 1),
)
CRASHING = Rule(
    "crashing",
    _how_it_died,
    _after_crash,
    # A start with no shutdown before it may follow a reboot, so that alone has to happen often.
    threshold=lambda case: (
        case.counts.occurrences > case.counts.forms["idle"] or case.counts.occurrences >= 3
    ),
    is_breakage=True,
    chance=None,
)
PEER_LOST = breakage("peer-lost", "The other machine, or the link to it, failed", _after_lost_peer)
OUT_OF_MEMORY = breakage("out-of-memory", "The server ran out of memory", _how_to_free_memory)
GPU_FAULT = breakage(
    "gpu-fault",
    {
        "fatal": "The GPU faulted, after which the server can answer but not generate",
        "": "The GPU or its driver reported a fault",
    },
    _after_gpu_fault,
)
PREFILL_FAILING = breakage(
    "prefill-failing",
    "The engine failed during a prefill ({times})",
    _after_failed_prefills,
    fails_repeatedly,
)
WEIGHTS_OFF_GPU = Rule(
    "weights-off-gpu",
    "The weights are in host memory, so the GPU reads them over the bus for every token",
    lambda case: _how_to_move_weights(case.setup),
    threshold=happens,
    is_breakage=True,
    chance=None,
)


def weights_off_gpu(evidence: tuple[str, ...]) -> Finding:
    """The same finding for a running node, whose evidence is a reading of the card and not the log."""
    remedy = _how_to_move_weights(ServerSetup(managed=True))
    return Finding(WEIGHTS_OFF_GPU.id, f"{WEIGHTS_OFF_GPU.summary}.", evidence, None, remedy)


def with_card_reading(findings: list[Finding], reading: str | None) -> list[Finding]:
    """Adds NVML's evidence of weights off the GPU, as a finding of its own only if the log gave none."""
    if not reading:
        return findings
    logged = next((finding for finding in findings if finding.id == WEIGHTS_OFF_GPU.id), weights_off_gpu(()))
    others = [finding for finding in findings if finding is not logged]
    return [replace(logged, evidence=(reading, *logged.evidence)), *others]
