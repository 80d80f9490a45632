"""Every kind of ledger event: its fields, its description and its effect on a file. See docs/events.md."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from ds4ctl.api.event_base import COMMON_FIELDS, UnreadableEvent
from ds4ctl.api.event_base import Event as Event
from ds4ctl.api.status import model_label, product_name
from ds4ctl.api.words import conversation_name, source_name, stored_when
from ds4ctl.units import format_duration, format_share, format_size

GOOD_OUTCOMES = ("stop", "length", "tool_calls")
LOG_ENDED = "the log ends here"
"""The `error` of a request that may still have been running, and so did not fail."""
GUESS = "guess-"
"""How the id of a conversation begins if the proxy did not name it."""
_NOTICED_WAIT_SECONDS = 1
_DELETION_REASONS = {
    "dead-branch": "its conversation went another way",
    "superseded": "a longer one does its job",
    "idle": "the least likely to be needed",
    "no-room": "no room for the next store",
    "guard-yielded": "fresh, but the server would have evicted",
    "unusable": "this server cannot load it",
}
_EXCURSION_CAUSES = {
    "overshoot": "stored before evicting",
    "guard": "only fresh files were left",
    "not-evicted": "the server did not evict",
    "budget-lowered": "the budget was lowered",
    "files-added": "files came from outside",
}


class _WithMessage(Event, kw_only=True):
    message: str

    def describe(self) -> str:
        return self._about_file(self.message)


class _WithReason(Event, kw_only=True):
    reason: str

    def describe(self) -> str:
        return self._about_file(self.reason)


class _OverBudget(Event, kw_only=True):
    start: float
    end: float | None = None
    peak_bytes: int
    budget_bytes: int
    cause: str

    glyph, tone, group = "▲", "bad", "Excursions"

    def describe(self) -> str:
        over = f"{format_size(self.peak_bytes - self.budget_bytes)} over budget"
        if self.end is not None:
            over += f" for {format_duration(self.end - self.start)}"
        return f"{over}: {_EXCURSION_CAUSES.get(self.cause, self.cause)}"


class RequestEvent(Event, kw_only=True, tag="request"):
    started_at: float
    prompt_tokens: int
    cached_tokens: int
    source: str
    live_tokens: int | None = None
    common_tokens: int | None = None
    load_seconds: float | None = None
    prefilled_tokens: int = 0
    prefill_seconds: float | None = None
    prefill_speed: float | None = None
    output_tokens: int | None = None
    decode_speed: float | None = None
    seconds: float | None = None
    outcome: str | None = None
    error: str | None = None
    build: str | None = None
    model: str | None = None
    cause: str | None = None
    seconds_lost: float | None = None
    is_verification: bool = False
    """Whether ds4ctl sent it, to check or to measure the server."""
    conversation: str | None = None
    """The fields below this one are known only through the proxy."""
    request_id: str | None = None
    client: str | None = None
    follows: str | None = None
    """The id of the request before this one in its conversation."""
    change: str | None = None
    """How it differs from that request."""
    opening: str | None = None
    """The same for requests with the same system text and tools."""
    arrived_at: float | None = None
    wait_seconds: float | None = None
    """From its arrival to its start in the server."""
    earlier_seconds: float | None = None
    """If it was started before a crash too, the part of the wait that those starts' events account for."""
    queued_seconds: float | None = None
    held_seconds: float | None = None
    behind: tuple[str, ...] = ()
    """The clients whose requests it waited behind."""
    total_seconds: float | None = None
    """From its arrival until its client had the whole answer, or left."""
    client_left: bool = False

    glyph, tone = "›", "plain"

    @property
    def uncached_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def decode_seconds(self) -> float:
        """If the log shows no end of the reply, this counts only up to its last line."""
        if self.seconds is not None and self.prefill_seconds is not None:
            return max(self.seconds - self.prefill_seconds, 0)
        return (self.output_tokens or 0) / self.decode_speed if self.decode_speed else 0

    @property
    def unlogged_seconds(self) -> float:
        """If it was sent again, the time that it spent in the server that died, after its last line there."""
        if self.earlier_seconds is None:
            return 0
        known = self.earlier_seconds, self.load_seconds, self.queued_seconds, self.held_seconds
        return max((self.wait_seconds or 0) - sum(filter(None, known)), 0)

    @property
    def waited_seconds(self) -> float | None:
        """`wait_seconds` without the server's work for it: loading, and its starts before a crash."""
        work = (self.load_seconds or 0) + (self.earlier_seconds or 0) + self.unlogged_seconds
        return None if self.wait_seconds is None else max(self.wait_seconds - work, 0)

    @property
    def reached_tokens(self) -> int:
        """The length of the conversation in memory, as of the request's last line."""
        if self.prefill_seconds is None and self.output_tokens is None and self.prefilled_tokens:
            return self.cached_tokens + self.prefilled_tokens
        return self.prompt_tokens + (self.output_tokens or 0)

    def describe(self) -> str:
        parts = [f"{self.prompt_tokens:,} tokens"]
        if self.is_verification:
            parts.insert(0, "verification by ds4ctl")
        elif self.client:
            name = f" ({conversation_name(self.conversation)})" if self.conversation else ""
            parts.insert(0, product_name(self.client) + name)
        if self.earlier_seconds is not None:
            parts.append("sent again")
        if (self.waited_seconds or 0) >= _NOTICED_WAIT_SECONDS:
            is_named_below = self.cause == "queued" and not self.seconds_lost
            parts.append(
                f"waited {format_duration(self.waited_seconds)}{'' if is_named_below else self._behind}"
            )
        if self.cached_tokens:
            parts.append(
                f"{format_share(self.cached_tokens, self.prompt_tokens)} from {source_name(self.source)}"
            )
        else:
            parts.append("cold")
        if self.prefill_seconds is not None:
            parts.append(f"prefill {format_duration(self.prefill_seconds)}")
        if self.outcome not in GOOD_OUTCOMES:
            parts.append(self.error or self.outcome or "unfinished")
        elif self.client_left:
            parts.append("cancelled" if self.error == "cancelled" else "the client left")
        if self.cause and self.seconds_lost:
            parts.append(f"{format_duration(self.seconds_lost)} lost to {self.cause}")
        elif self.cause:
            parts.append(self.cause_in_words)
        return ", ".join(parts)

    @property
    def cause_in_words(self) -> str:
        return f"queued{self._behind}" if self.cause == "queued" else self.cause or ""

    @property
    def _behind(self) -> str:
        clients = " and ".join(dict.fromkeys(map(product_name, self.behind[:2])))
        return clients and f" behind {clients}"


class ProxiedEvent(Event, kw_only=True, tag="proxied"):
    request_id: str | None = None
    started_at: float
    path: str
    client: str | None = None
    held_seconds: float = 0
    forwarded_at: float | None = None
    status: int | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    context_tokens: int | None = None
    """This and `prompt_tokens` are known only for the error `context-full`."""
    resent: bool = False
    dropped: bool = False
    """Whether it went to the server, and later lines of the log show that the server never began it."""

    meaning = "A completion ended, as the proxy saw it. The server does not log those that it rejects."
    glyph, tone = "‹", "muted"

    @property
    def is_unserved(self) -> bool:
        """Whether it is known to have no `request` event. A failure in the server has status 200 or 500."""
        is_rejected = self.error == "context-full" or (self.error == "rejected" and not self.resent)
        return self.forwarded_at is None or self.dropped or (is_rejected and self.status not in (200, 500))

    def describe(self) -> str:
        parts = [self.client or "unknown client", f"HTTP {self.status}" if self.status else "no answer"]
        if self.held_seconds >= 0.1:
            parts.append(f"held {format_duration(self.held_seconds)}")
        if self.error:
            parts.append(self.error.replace("-", " "))
        if self.prompt_tokens and self.context_tokens:
            parts.append(f"{self.prompt_tokens:,} tokens for a context of {self.context_tokens:,}")
        return ", ".join(parts)


class MissEvent(Event, kw_only=True, tag="miss"):
    live_tokens: int | None = None
    prompt_tokens: int | None = None
    common_tokens: int | None = None
    images_differ: bool = False

    meaning = "The conversation in memory did not fit the prompt, so the server turned to the disk."
    glyph, tone = "○", "muted"

    def describe(self) -> str:
        live, common = ("n/a" if n is None else f"{n:,}" for n in (self.live_tokens, self.common_tokens))
        images = ", but its images differ" if self.images_differ else ""
        return f"memory held {live} tokens, and the prompt shares {common}{images}"


class HitEvent(Event, kw_only=True, tag="hit"):
    seconds: float | None = None

    meaning = "A checkpoint was loaded from disk, which spared prefilling its tokens."
    glyph, tone, group = "●", "good", "Hits"

    def describe(self) -> str:
        return self._about_file(None if self.seconds is None else f"loaded in {self.seconds:.2f}s")


class StoreEvent(Event, kw_only=True, tag="store"):
    reason: str | None = None
    seconds: float | None = None

    meaning = "The server wrote a checkpoint."
    glyph, group = "+", "Stores"

    def describe(self) -> str:
        return self._about_file(self.reason and stored_when(self.reason))


class StoreSkippedEvent(_WithMessage, tag="store-skipped"):
    meaning = "The server chose not to write a checkpoint."
    glyph, tone, group = "○", "warn", "Stores"


class StoreFailedEvent(_WithMessage, tag="store-failed"):
    meaning = "The server could not write a checkpoint. `ds4ctl doctor` says what to change."
    glyph, tone, group = "✖", "bad", "Stores"


class LoadFailedEvent(_WithMessage, tag="load-failed"):
    meaning = "A checkpoint would not load. `ds4ctl cache verify` checks the files."
    unusable_reason = "the server could not load it"
    glyph, tone, group = "✖", "bad", "Hits"


class EvictionEvent(Event, kw_only=True, tag="eviction"):
    hits: int | None = None

    meaning = "The server deleted a checkpoint to keep to its budget."
    removes_file = True
    glyph, tone, group = "−", "warn", "Evictions"

    def describe(self) -> str:
        if self.hits is None:
            return self._about_file(None)
        return self._about_file(f"hit {self.hits}x" if self.hits else "never hit")


class ConsumedEvent(Event, tag="consumed"):
    meaning = "The server deleted a long checkpoint on loading it, as older servers do."
    removes_file = True
    glyph, tone, group = "−", "muted", "Evictions"


class DiscardedEvent(_WithReason, tag="discarded"):
    meaning = "The server deleted a checkpoint that it could not use."
    removes_file = True
    unusable_reason = "the server discarded it"
    glyph, tone, group = "−", "warn", "Evictions"


class ReplacedEvent(_WithReason, tag="replaced"):
    meaning = "The server deleted a checkpoint to write another in its place."
    removes_file = True
    unusable_reason = "the server replaced it as incompatible"
    glyph, tone, group = "−", "muted", "Evictions"


class DeletionEvent(Event, kw_only=True, tag="deletion"):
    reason: str
    by: str
    hits: int | None = None

    meaning = "ds4ctl deleted a file from the cache."
    removes_file = True
    glyph, group = "−", "Evictions"

    def describe(self) -> str:
        return self._about_file(f"by the {self.by}: {_DELETION_REASONS.get(self.reason, self.reason)}")


class RestoredEvent(_WithReason, tag="restored"):
    meaning = "A kept checkpoint was taken, and ds4ctl put it back."
    glyph, group = "+", "Evictions"

    def describe(self) -> str:
        return self._about_file("kept, so it is back")


class ReleasedEvent(_WithReason, tag="released"):
    meaning = "ds4ctl stopped keeping a checkpoint."

    def describe(self) -> str:
        return self._about_file(f"no longer kept: {self.reason}")


class ExcursionStartEvent(_OverBudget, tag="excursion-start"):
    meaning = "The cache went over its budget, and stayed there."


class ExcursionEvent(_OverBudget, tag="excursion"):
    meaning = "The cache was over its budget, and is within it again."


class EngineErrorEvent(_WithMessage, tag="engine-error"):
    meaning = "The engine reported a failure. The Log view has the lines around it."
    glyph, tone, group = "✖", "bad", "Restarts and alerts"


class StallEvent(Event, kw_only=True, tag="stall"):
    seconds: float
    asleep: bool = False
    """Whether the server's own clock stood still too."""

    meaning = "A request stood still for a long time, and then went on."
    glyph, tone, group = "▲", "warn", "Restarts and alerts"

    def describe(self) -> str:
        why = " while the machine slept" if self.asleep else ""
        return f"a reply stood still for {format_duration(self.seconds)}{why}"


class SlowdownEvent(Event, kw_only=True, tag="slowdown"):
    prompt_tokens: int
    speed: float
    usual_speed: float
    seconds: float
    """How much longer the `tokens` took than at the usual speed."""

    meaning = "A part of a reply was written far more slowly than this server usually writes."
    glyph, tone, group = "▲", "warn", "Restarts and alerts"

    def describe(self) -> str:
        return (
            f"{self.tokens or 0:,} tokens of a reply came at {self.speed:g} t/s, against {self.usual_speed:g}"
        )


class ToolCallEvent(_WithMessage, kw_only=True, tag="tool-call"):
    problem: str
    """`repaired`, `lost` or `runaway`."""
    prompt_tokens: int
    seconds: float | None = None

    meaning = "The server repaired or dropped a reply's tool call, or the call or the reasoning did not end."
    glyph, tone, group = "▲", "warn", "Restarts and alerts"


class ExitEvent(_WithMessage, kw_only=True, tag="exit"):
    cause: str
    stated: bool = True
    """False if only a missing shutdown line shows it."""

    meaning = "A server that ds4ctl does not run failed to start, or died."
    glyph, tone, group = "✖", "bad", "Restarts and alerts"


class ListeningEvent(Event, kw_only=True, tag="listening"):
    ctx: int | None = None
    backend: str | None = None
    cache_dir: str | None = None
    budget_bytes: int | None = None
    min_tokens: int | None = None
    cold_max: int | None = None
    continued: int | None = None
    decays_hits: bool | None = None
    slots: int = 1
    url: str | None = None
    prefill_chunk: int | None = None
    card_without_weights: str | None = None
    """The name of the one GPU, if the server left the weights in host memory."""

    meaning = "The server opened its port."
    group = "Restarts and alerts"

    def describe(self) -> str:
        cache = f"cache budget {format_size(self.budget_bytes)}" if self.budget_bytes else "no disk cache"
        return f"{self.url}, {cache}"


class ServerEvent(Event, kw_only=True, tag="server"):
    state: str
    previous: str | None = None
    reason: str | None = None
    model: str | None = None
    preset: str | None = None
    failure: str | None = None
    """The cause, if the server has just failed."""

    meaning = "The server's state changed."
    group = "Restarts and alerts"

    def describe(self) -> str:
        model = f" ({model_label(self.model, self.preset)})" if self.model else ""
        return f"{self.state}: {self.reason}{model}"


class PolicyEvent(Event, kw_only=True, tag="policy"):
    policy: str

    def describe(self) -> str:
        return f"the {'governor' if self.policy == 'lineage' else 'server'} now chooses what to delete"


class NoticeEvent(_WithMessage, tag="notice"):
    group = "Restarts and alerts"


class AlertEvent(_WithMessage, kw_only=True, tag="alert"):
    alert: str

    glyph, tone, group = "▲", "bad", "Restarts and alerts"


KINDS: Mapping[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind
    for name, kind in list(globals().items())
    if isinstance(kind, type) and kind.__module__ == __name__ and not name.startswith("_")
    if issubclass(kind, Event)
}
"""Every public class above, by its tag."""


def kinds_where(test: Callable[[type[Event]], object]) -> tuple[str, ...]:
    return tuple(name for name, kind in KINDS.items() if test(kind))


REMOVAL_KINDS = kinds_where(lambda kind: kind.removes_file)


def is_step_of_a_turn(event: Event) -> bool:
    """Whether the line of a `request` event tells enough of it."""
    if isinstance(event, ProxiedEvent):
        return not event.is_unserved and event.error in (None, "client-left")
    if isinstance(event, StoreEvent):
        return event.reason != "shutdown"
    return event.kind in ("miss", "hit", "consumed")


def decode_event(fields: Mapping[str, Any]) -> Event:
    """The reverse of `Event.to_json`. It never fails: what it cannot read becomes an `UnreadableEvent`."""
    kind = str(fields.get("kind"))
    if kind in KINDS:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(fields, KINDS[kind])
    others = {name: value for name, value in fields.items() if name not in COMMON_FIELDS}
    event = UnreadableEvent(time=0, stored_kind=kind, stored_fields=others)
    for field in msgspec.structs.fields(Event):
        with suppress(KeyError, msgspec.ValidationError):
            setattr(event, field.name, msgspec.convert(fields[field.name], field.type))
    return event
