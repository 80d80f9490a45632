"""The findings that come from the log. To add one, write a `Detector` in this package and list it here."""

from ds4ctl.doctor.detector import Detector
from ds4ctl.doctor.detectors.cache_failures import LoadFailing, NoDiskCache, StoreFailing
from ds4ctl.doctor.detectors.cold_limit import ColdLimit
from ds4ctl.doctor.detectors.early_eviction import EarlyEviction
from ds4ctl.doctor.detectors.engine import GpuFault, OutOfMemory, PrefillFailing
from ds4ctl.doctor.detectors.history_rewritten import HistoryRewritten
from ds4ctl.doctor.detectors.images import ImagesBypassCache
from ds4ctl.doctor.detectors.repeated_prompt import RepeatedPrompt
from ds4ctl.doctor.detectors.slot_stealing import SlotStealing
from ds4ctl.doctor.detectors.write_volume import WriteVolume

DETECTORS: tuple[type[Detector], ...] = (
    GpuFault,
    OutOfMemory,
    PrefillFailing,
    NoDiskCache,
    StoreFailing,
    LoadFailing,
    EarlyEviction,
    ImagesBypassCache,
    HistoryRewritten,
    SlotStealing,
    ColdLimit,
    RepeatedPrompt,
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
