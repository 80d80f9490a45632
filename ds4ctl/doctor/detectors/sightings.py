"""The findings that one event is enough to count, and the changes of setup that close a finding."""

import re
import sys

from ds4ctl.api import events as ev
from ds4ctl.doctor.context import Context
from ds4ctl.doctor.counts import Line, Period
from ds4ctl.doctor.rules import cache, engine, prompts, replies
from ds4ctl.doctor.server_setup import ServerSetup
from ds4ctl.doctor.turns import span_of
from ds4ctl.ds4.health import CONTEXT_FULL
from ds4ctl.ds4.log.phrases import refused_prompt

_TOO_LARGE = re.compile(r"exceeds budget|too large|overflowed")
_ABOUT_FILES = re.compile(r"(?i)space|quota|write|flush|create|temp|/tmp|measure|denied|read-only")
_SHORT_CALL_TOKENS = 8192
_NEARLY_FULL = 0.9
# No bus carries a model's active weights this often in a second, whatever the start's lines say.
_FASTER_THAN_ANY_BUS = 20


def count_sighting(context: Context, event: ev.Event) -> None:
    time, ctx = event.time, context.setup.ctx
    match event:
        case ev.RequestEvent():
            context.fastest_decode = max(context.fastest_decode, event.decode_speed or 0)
            tokens = event.prompt_tokens + (event.output_tokens or 0)
            if event.error and CONTEXT_FULL.search(event.error):
                _count_full(context, event, "refused", f"{span_of(event)} {event.error}", tokens)
            elif ctx and tokens > ctx * _NEARLY_FULL:
                _count_full(
                    context, event, "near", f"{span_of(event)} gen={event.output_tokens or 0}", tokens
                )
        case ev.StoreEvent():
            context.counts_of(cache.WRITE_VOLUME, time).forms[event.reason or "unknown"] += event.size or 0
        case ev.ProxiedEvent(error="context-full"):
            _count_full(
                context, event, "refused", event.describe(), event.prompt_tokens, event.context_tokens
            )
        case ev.EngineErrorEvent() if refusal := refused_prompt(event.message):
            _count_full(context, event, "refused", event.message, int(refusal[1]), int(refusal[2]))
        case ev.StoreFailedEvent() | ev.StoreSkippedEvent():
            lines = [Line(time, event.message)]
            if "KV cache directory" in event.message:
                context.count(cache.NO_DISK_CACHE, "directory", lines)
            elif isinstance(event, ev.StoreFailedEvent) or _TOO_LARGE.search(event.message):
                context.last_store_failed = True
                form = next((word for word in cache.STORE_FAILURES if word in event.message), "")
                if form == "staging" and not _ABOUT_FILES.search(event.message):
                    form = "engine"
                context.count(cache.STORE_FAILING, form, lines)
        case ev.LoadFailedEvent():
            line = Line(time, f"kv cache load failed {(event.file or '')[:12]}: {event.message}")
            context.count(cache.LOAD_FAILING, "format" if "version" in event.message else "", [line])
        case ev.DiscardedEvent(reason="corrupt"):
            line = Line(time, f"kv cache discarded corrupt {(event.file or '')[:12]}")
            context.count(cache.LOAD_FAILING, "corrupt", [line])
        case ev.StallEvent():
            line = Line(time, f"the request of {event.tokens} tokens logged again, {event.seconds:.0f}s late")
            context.count(
                replies.DECODE_STALL, "asleep" if event.asleep else "", [line], round(event.seconds)
            )
            context.waste(replies.DECODE_STALL, time, event.tokens, event.seconds)
        case ev.SlowdownEvent():
            context.count(replies.SLOW_DECODE, "", [Line(time, event.describe())], round(event.seconds))
            context.waste(replies.SLOW_DECODE, time, event.prompt_tokens, event.seconds)
        case ev.ServerEvent(failure=str(), reason=str(reason)) if reason.startswith("stalled:"):
            context.count(replies.DECODE_STALL, "hung", [Line(time, reason)])
        case ev.ToolCallEvent(problem="lost"):
            form = "cut" if "unterminated" in event.message else "invalid"
            if event.message.startswith("thinking"):
                # A server that recovers complete calls says that it ignores only incomplete ones.
                form = "thinking" if "incomplete" in event.message else "old-thinking"
            context.count(replies.REPLIES_FAILING, form, [Line(time, event.message)])
            context.waste(replies.REPLIES_FAILING, time, event.prompt_tokens, event.seconds or 0)
        case ev.ToolCallEvent(problem="runaway"):
            form = "short" if (event.tokens or 0) < _SHORT_CALL_TOKENS else "long"
            if event.message.endswith("reasoning"):
                form = "reasoning"
            context.count(replies.RUNAWAY_REPLY, form, [Line(time, event.message)], event.tokens or 0)
            context.waste(replies.RUNAWAY_REPLY, time, event.prompt_tokens, event.seconds or 0)
        case ev.PolicyEvent(policy="lineage"):
            context.close(cache.EARLY_EVICTION, time, "The governor was turned on.")


def _count_full(
    context: Context, event: ev.Event, form: str, text: str, tokens: int | None, limit: int | None = None
) -> None:
    counts = context.count(prompts.CONTEXT_FULL, form, [Line(event.time, text)], tokens or 0)
    limit = limit or context.setup.ctx
    counts.detail = f"{limit:,}" if limit else ""
    if isinstance(event, (ev.RequestEvent, ev.ProxiedEvent)):
        counts.blame(event.client)


def count_lasting_states(context: Context, total: Period) -> None:
    """Add to a copy of the counts what is wrong with the current run, however long ago that began."""
    if not (banner := context.banner):
        return
    if context.setup.has_cache is False and not context.conversations.are_all_tiny:
        line = Line(banner.time, "listening, with no `KV disk cache` line before it")
        total.findings[cache.NO_DISK_CACHE.id].add("", [line], sys.maxsize)
    if banner.card_without_weights and context.fastest_decode < _FASTER_THAN_ANY_BUS:
        texts = [f"CUDA registered the model mapping for {banner.card_without_weights}, and copied nothing"]
        if context.fastest_decode:
            texts.append(f"the fastest reply had avg={context.fastest_decode:.2f} t/s")
        total.findings[engine.WEIGHTS_OFF_GPU.id].add(
            "", [Line(banner.time, text, False) for text in texts], 0
        )


def close_remedied(context: Context, time: float, before: ServerSetup, after: ServerSetup) -> None:
    """What happened under the last run's settings says nothing of a run that has the remedy."""
    if before.budget and (after.budget or 0) > before.budget:
        context.close(cache.EARLY_EVICTION, time, "The budget was raised.")
        if (counts := context.counts.latest(cache.STORE_FAILING.id)) and counts.forms["budget"]:
            context.close(cache.STORE_FAILING, time, "The budget was raised.")
    if before.continued and after.continued is not None and not 0 < after.continued <= before.continued:
        context.close(cache.WRITE_VOLUME, time, "The interval between checkpoints was widened.")
    if after.continued and after.continued != before.continued and before.continued is not None:
        context.close(cache.MISSING_CHECKPOINTS, time, "The interval between checkpoints was changed.")
    if (after.ctx or 0) > (before.ctx or 0):
        context.close(prompts.CONTEXT_FULL, time, "The context was raised.")
