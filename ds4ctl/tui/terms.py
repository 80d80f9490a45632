"""The terms that `?` explains."""

import re

from ds4ctl.api.events import KINDS
from ds4ctl.tui.views.ledger.request_rows import ORDINARY_CAUSES

_TERMS = {
    "anchor": "A checkpoint of a start that conversations can share, such as a system prompt.",
    "ancestor": "A checkpoint that a longer one extends.",
    "backend": "What ds4 is compiled for: Metal, CUDA, ROCm or the CPU.",
    "backoff": "The server failed, and ds4ctl waits a little before it starts it again.",
    "budget": "The disk space that the checkpoints may take.",
    "build": "One commit of ds4, compiled with its patches.",
    "cached": "The share of a prompt that needed no prefill.",
    "checkpoint": "A file with the model's state after some text. It serves prompts that start with it.",
    "client": "The program that sent the requests. Only the proxy can tell.",
    "cold": "Nothing cached fitted the prompt. A cold checkpoint holds the opening of such a prompt.",
    "context": "The most tokens that a conversation can hold. The bar is the latest one.",
    "continued": "A checkpoint that was stored on the way through a long conversation.",
    "conversation": "The checkpoints that extend one another. Its keys act on the last of them.",
    "daemon": "ds4ctl's background process, which looks after the server.",
    "dead-branch": "A checkpoint whose conversation went another way.",
    "decode": "Writing the reply, a token at a time.",
    "deletion": "ds4ctl removed a checkpoint, usually because the governor made room.",
    "ETA": "The time that the prefill still needs, at its speed so far.",
    "eviction": "The server removed a checkpoint to keep to its budget.",
    "excursion": "A time during which the cache was over its budget.",
    "fate": "A checkpoint's place in the order of deletion, unless it is kept or guarded.",
    "finding": "A diagnosed problem, with its cause and its remedy.",
    "format": "The version of a checkpoint's contents, which a new commit can change.",
    "generating": "Writing the reply, a token at a time.",
    "governor": "The part of ds4ctl that chooses which checkpoints go, before the server has to.",
    "guard rail": "A check that refuses to move the pin when work could be lost.",
    "guarded": "So fresh that the governor leaves it alone for the time shown.",
    "held": "Waiting at the proxy until the server can answer.",
    "hit": "A request that reused earlier work, from memory or from a checkpoint.",
    "hit rate": "The share of prompt tokens that came from memory or from a checkpoint.",
    "ignored": "A file that the server neither counts nor removes.",
    "kept": "Protected from deletion, until you release it.",
    "lineage": "The policy under which the governor chooses what goes. Under `server`, the server does.",
    "live": "The checkpoint at the end of the conversation that is in memory.",
    "lost": "Time that went on work which the cache could have spared, or on failures.",
    "miss": "The conversation in memory did not fit the prompt, so the server turned to the disk.",
    "node": "One ds4ctl with its server. Several make a fleet.",
    "overdraft": "How far the governor may go over the budget to spare guarded checkpoints.",
    "patch": "A change, such as a pull request, that is applied on top of the pin.",
    "pin": "The commit of ds4 that this node runs.",
    "prefill": "Reading the part of a prompt that is not cached. It makes most slow turns slow.",
    "preset": "A named choice of model, context and flags.",
    "proxy": "Takes the clients' requests, and holds them while the server is away.",
    "reason": "When the server stored it: at a prompt's start, on the way, on leaving memory or at shutdown.",
    "role": "What a checkpoint is to its conversation.",
    "saved": "An estimate of the time that prefilling the cached tokens would have taken.",
    "shared start": "Checkpoints that several conversations can begin from, such as a system prompt.",
    "sleeping": "The idle server was unloaded to free its memory. The next request wakes it.",
    "slot": "Holds one conversation in the server's memory. By default there is only one.",
    "source": "Where a prompt's cached tokens came from: memory, disk, or cold if there were none.",
    "store": "The server wrote a checkpoint.",
    "swap": "Memory that was moved to the disk. If it grows, the server slows down.",
    "t/s": "Tokens a second.",
    "tip": "The last checkpoint of a conversation. In Builds, the newest upstream commit.",
    "token": "A piece of text as the model reads it, about four letters.",
    "unusable": "A checkpoint that counts against the budget, but that the server cannot load.",
    "upstream": "The repository that the pin comes from.",
    "verdict": "Whether a build has passed verification, has served, or is marked bad.",
    "verification": "A short request with which ds4ctl tries a new build.",
    "waiting": "A request waits at the proxy, or behind another one. A commit waits for an update.",
}
FINDINGS = {
    "cold-limit": "A first prompt was too long for the server to store its opening.",
    "context-full": "A conversation passed 90% of the context, or was refused as too long.",
    "crashing": "The server keeps dying.",
    "decode-stall": "A reply stood still for a long time.",
    "early-eviction": "A checkpoint was evicted shortly before a request needed it.",
    "gpu-fault": "The GPU reported a fault, after which every request may fail.",
    "history-rewritten": "The client changed text that it had sent before.",
    "images-bypass-cache": "A conversation with images cannot use the disk cache.",
    "interrupted-turn": "A stopped reply or a cancelled prefill cost the conversation in memory.",
    "load-failing": "A checkpoint will not load.",
    "no-disk-cache": "The server runs without a disk cache.",
    "orphaned-files": "The cache holds files that the server never counts or removes.",
    "out-of-memory": "The model or its context does not fit.",
    "peer-lost": "The other machine of a pair failed.",
    "prefill-failing": "The engine failed during a prefill.",
    "repeated-prompt": "The same prompt was prefilled again, usually after the client timed out.",
    "replies-failing": "Replies end in errors, or lose their tool calls.",
    "restart-miss": "The conversation that was saved at shutdown was not found again.",
    "runaway-reply": "A reply ran to its limit inside one tool call.",
    "server-repaired-reply": "The server repaired a reply, so its memory differed from the client's copy.",
    "slot-stealing": "Conversations take turns in one slot, and each change costs a prefill.",
    "slow-build": "This build is clearly slower than the one before.",
    "start-failed": "The server's last start failed.",
    "store-failing": "Checkpoints cannot be written.",
    "write-volume": "Checkpoints write enough to wear an SSD.",
}


def split_terms(screen: str) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The terms that this text has and the general ones that it lacks, each with its meaning."""
    shown = {term for term in _TERMS if re.search(rf"\b{term}(s|es|ed|ned)?\b", screen, re.IGNORECASE)}
    found = {name: meaning for name, meaning in (FINDINGS | ORDINARY_CAUSES).items() if name in screen}
    for name, kind in KINDS.items():
        # Many labels are ordinary words, so one counts only after its glyph.
        label = kind.short_kind or name
        if kind.meaning and f"{kind.glyph} {label}" in screen:
            found["server event" if label == "server" else label] = kind.meaning
    found |= {term: _TERMS[term] for term in shown}
    return (
        sorted(found.items(), key=lambda pair: pair[0].lower()),
        [(term, meaning) for term, meaning in _TERMS.items() if term not in shown],
    )
