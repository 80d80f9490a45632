"""The periods of ds4's history that a commit of the simulated server can stand for."""

from typing import NamedTuple


class Era(NamedTuple):
    evicts_first: bool = False
    """Makes room before a store, and weighs files by why they were stored."""
    decays_hits: bool = False
    protects_new: bool = False
    """A file survives the pass that follows its own store, and one larger than the budget is skipped."""
    guard_seconds: int = 0
    consumes_hits: bool = True
    payload_abi: int = 0
    payload_version: int = 1
    prefill_chunk: int = 2048
    anchors_cold_stores: bool = False
    reports_cached_tokens: bool = False
    has_slots: bool = False
    """Plans its memory at start-up, and names the slot that it saves at shutdown."""
    cancels: bool = False
    """Drops a request whose client has gone, and with it the checkpoint that its prefill began from."""
    is_late: bool = False
    """Runs four families of models, and sends keep-alives during a prefill."""


_DECAY = Era(decays_hits=True, protects_new=True, anchors_cold_stores=True, reports_cached_tokens=True)
ERAS = {
    "original": Era(),
    "guard": Era(guard_seconds=60),
    "decay": _DECAY,
    "upstream": _DECAY._replace(
        evicts_first=True,
        consumes_hits=False,
        payload_abi=2,
        payload_version=2,
        prefill_chunk=4096,
        has_slots=True,
        cancels=True,
    ),
}
ERAS["late"] = ERAS["upstream"]._replace(is_late=True)
