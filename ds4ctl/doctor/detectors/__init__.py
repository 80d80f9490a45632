"""The findings that come from the log. To add one, write a `Detector` in this package and list it here."""

from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.detectors.cache_failures import ImagesBypassCache, LoadFailing, NoDiskCache, StoreFailing
from ds4ctl.doctor.detectors.cold_limit import ColdLimit
from ds4ctl.doctor.detectors.context_full import ContextFull
from ds4ctl.doctor.detectors.early_eviction import EarlyEviction
from ds4ctl.doctor.detectors.engine import GpuFault, OutOfMemory, PeerLost, PrefillFailing
from ds4ctl.doctor.detectors.history_rewritten import HistoryRewritten
from ds4ctl.doctor.detectors.interrupted_turn import InterruptedTurn
from ds4ctl.doctor.detectors.lifecycle import Crashing, StartFailed
from ds4ctl.doctor.detectors.repaired_reply import ServerRepairedReply
from ds4ctl.doctor.detectors.repeated_prompt import RepeatedPrompt
from ds4ctl.doctor.detectors.replies import DecodeStall, RepliesFailing, RunawayReply
from ds4ctl.doctor.detectors.restart_miss import RestartMiss
from ds4ctl.doctor.detectors.slot_stealing import SlotStealing
from ds4ctl.doctor.detectors.write_volume import WriteVolume

DETECTORS: tuple[type[Detector], ...] = (
    StartFailed,
    PeerLost,
    GpuFault,
    OutOfMemory,
    PrefillFailing,
    RepliesFailing,
    NoDiskCache,
    StoreFailing,
    LoadFailing,
    EarlyEviction,
    ImagesBypassCache,
    HistoryRewritten,
    SlotStealing,
    ColdLimit,
    RepeatedPrompt,
    # These come after every other `before_blame`, since they take all that is left of a turn's loss.
    Crashing,
    RestartMiss,
    ServerRepairedReply,
    InterruptedTurn,
    DecodeStall,
    RunawayReply,
    ContextFull,
    WriteVolume,
)
"""Hooks are called in this order, and findings of equal cost are listed in it."""

BLAME_ORDER: tuple[type[Detector], ...] = (
    LoadFailing,
    ImagesBypassCache,
    HistoryRewritten,
    RepeatedPrompt,
    NoDiskCache,
    StoreFailing,
    ColdLimit,
    SlotStealing,
)
"""The detectors that override `take_blame`, the most specific explanation first. Only one is charged."""
