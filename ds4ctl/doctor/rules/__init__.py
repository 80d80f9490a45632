"""The table of the findings that come from the log: the words and the threshold of each.

To add one, write its row, list it here, and count it in `doctor/detectors`.
"""

from ds4ctl.doctor.rules import cache, engine, prompts, replies

RULES = (
    engine.START_FAILED,
    engine.WEIGHTS_OFF_GPU,
    engine.PEER_LOST,
    engine.GPU_FAULT,
    engine.OUT_OF_MEMORY,
    engine.PREFILL_FAILING,
    replies.REPLIES_FAILING,
    cache.NO_DISK_CACHE,
    cache.STORE_FAILING,
    cache.LOAD_FAILING,
    cache.EARLY_EVICTION,
    cache.MISSING_CHECKPOINTS,
    prompts.IMAGES_BYPASS_CACHE,
    prompts.HISTORY_REWRITTEN,
    prompts.SLOT_STEALING,
    cache.COLD_LIMIT,
    prompts.REPEATED_PROMPT,
    engine.CRASHING,
    cache.RESTART_MISS,
    replies.SERVER_REPAIRED_REPLY,
    replies.SERVER_LOST_STATE,
    replies.INTERRUPTED_TURN,
    replies.DECODE_STALL,
    replies.SLOW_DECODE,
    replies.RUNAWAY_REPLY,
    prompts.CONTEXT_FULL,
    cache.WRITE_VOLUME,
)
"""Findings of equal cost are listed in this order."""
