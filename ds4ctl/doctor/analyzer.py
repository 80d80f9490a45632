"""Folds ledger events into findings. `report`, `doctor` and the daemon all use this."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ds4ctl.cache.ledger.events import Event
from ds4ctl.doctor.checkpoints import Checkpoints, Loss
from ds4ctl.doctor.conversations import LEAST_LOSS, TINY_PROMPT, Classification, Conversations, Turn
from ds4ctl.doctor.counts import FindingCounts, Period, PrefillSpeed, WindowedCounts
from ds4ctl.doctor.failures import Failures
from ds4ctl.doctor.finding import Finding, Setup, costliest_first
from ds4ctl.doctor.thresholds import BREAKAGES, IDS, is_reportable
from ds4ctl.doctor.wording import remedy, summary
from ds4ctl.ds4.failures import OUT_OF_MEMORY
from ds4ctl.units import format_size

_DEFAULT_COLD_MAX = 30_000
_EXCERPT_TURNS = 4
_TAKING_TURNS_SECONDS = 3600
_SLOW_PREFILL_SECONDS = 10
_SLOW_REPLY_SECONDS = 60
_LONG_PROMPT_TOKENS = 8192
_TOO_LARGE = re.compile(r"exceeds budget|too large|overflowed")


@dataclass(slots=True)
class _Miss:
    event: Event
    hit: int | None = None
    save_seconds: float = 0
    trouble: str | None = None
    """The finding for a store or load that failed on the way to the request."""


class Analyzer:
    def __init__(self, window: float | None = None) -> None:
        """With a window, in seconds, older events cease to count."""
        self.setup = Setup()
        """As the log shows it."""
        self._accounts, self._speed = WindowedCounts(window), PrefillSpeed()
        self._conversations, self._checkpoints = Conversations(), Checkpoints()
        self._failures = Failures(self._accounts)
        self._misses: list[_Miss] = []
        self._turns = 0
        self._is_stopped = self._store_failed = False
        self._cold_stored_at = -1.0
        self._cache_is_off: Event | None = None
        self._too_long: Turn | None = None
        self._last_rewrite: tuple[Turn, int, float | None] | None = None

    def fold(self, events: Iterable[Event]) -> None:
        """Each `request` event gains its `cause` and `seconds_lost`."""
        for event in events:
            match event.kind:
                case "request":
                    self._request(event)
                case "miss":
                    self._miss(event)
                case "store":
                    self._store(event)
                case "hit":
                    self._saw_cache()
                    if self._misses:
                        self._misses[-1].hit = event.tokens
                case "eviction" | "consumed" | "deletion":
                    self._removal(event)
                case "store-failed" | "store-skipped" | "load-failed" | "discarded":
                    self._cache_trouble(event)
                case "engine-error":
                    self._failures.engine_error(event)
                case "server" if OUT_OF_MEMORY.search(reason := event.detail["reason"] or ""):
                    self._failures.note("out-of-memory", event.time, reason)
                case "listening":
                    self._listening(event)
                case "policy" if event.detail["policy"] == "lineage":
                    self._accounts.close("early-eviction")
                    self._checkpoints = Checkpoints()

    def finish(self) -> None:
        """The log has ended. If it was an excerpt, what it left open is all that there is to go by."""
        if self._turns <= _EXCERPT_TURNS or len(self._misses) > 1:
            while self._misses:
                self._lone_miss(self._misses.pop(0))
        if self._turns <= _EXCERPT_TURNS:
            for reading in self._conversations.unrefuted():
                self._settle(reading, None)

    def findings(
        self,
        now: float | None = None,
        setup: Setup | None = None,
        stamp: str = "%m%d %H:%M:%S ",
        undated: float | None = None,
    ) -> list[Finding]:
        period, setup, found = self._accounts.total(now), setup or self.setup, []
        if period is None:
            return []
        if self._cache_is_off and not self._conversations.are_all_tiny:
            off, tally = self._cache_is_off, period.tallies["no-disk-cache"]
            tally.count += 1
            tally.examples.insert(0, (0, [(off.time, "listening, with no `KV disk cache` line before it")]))
        for name in sorted(IDS, key=lambda name: (name not in BREAKAGES, -period.tallies[name].tokens)):
            tally = period.tallies[name]
            if is_reportable(name, tally, period):
                evidence = tally.evidence(stamp, undated)
                if name == "write-volume":
                    evidence = [
                        f"reason={why}: {format_size(size)}" for why, size in period.written.most_common()
                    ]
                found.append(
                    Finding(
                        name,
                        summary(name, tally, period),
                        tuple(evidence),
                        self._cost(tally),
                        remedy(name, tally, period, setup),
                    )
                )
        return costliest_first(found)

    def _cost(self, tally: FindingCounts) -> float | None:
        usual = self._speed.usual
        if tally.unpriced_tokens and not usual:
            return None
        seconds = tally.seconds + (tally.unpriced_tokens / usual if usual else 0)
        return round(seconds, 2) if seconds else None

    def _count(self, name: str, at: float, form: str) -> FindingCounts:
        tally = self._accounts.at(at).tallies[name]
        tally.count += 1
        tally.kinds[form] += 1
        return tally

    def _note(
        self, name: str, turn: Turn, form: str, weight: int, context: Turn | Loss | None = None
    ) -> FindingCounts:
        tally = self._count(name, turn.time, form)
        tally.largest = max(tally.largest, weight)
        if tally.would_show(weight):
            tally.show(weight, context.lines + turn.lines if context else turn.lines)
        return tally

    def _listening(self, event: Event) -> None:
        run = event.detail
        # A paste may begin at this line, so a missing banner counts only if the line before it is there.
        has_cache = True if run["cache_dir"] else None if run["ctx"] is None else False
        self.setup = Setup(
            eviction="original" if run["decays_hits"] is False else None,
            backend=run["backend"],
            ctx=run["ctx"],
            slots=run["slots"],
            has_cache=has_cache,
            budget=run["budget_bytes"],
            cold_max=run["cold_max"],
            continued=run["continued"],
        )
        self._cache_is_off = event if has_cache is False else None
        self._is_stopped = self._store_failed = False
        self._failures.restarted()
        self._misses.clear()
        self._conversations.restarted()
        self._accounts.at(event.time)

    def _saw_cache(self) -> None:
        if not self.setup.has_cache:
            self.setup, self._cache_is_off = replace(self.setup, has_cache=True), None

    def _miss(self, event: Event) -> None:
        self._is_stopped = False
        self._misses.append(_Miss(event))
        if len(self._misses) > self.setup.slots + 2:
            self._lone_miss(self._misses.pop(0))

    def _store(self, event: Event) -> None:
        period, reason = self._accounts.at(event.time), event.detail["reason"]
        period.stores += 1
        period.written[reason or "unknown"] += event.size or 0
        self._saw_cache()
        self._checkpoints.stored(event)
        self._is_stopped, self._store_failed = reason == "shutdown", False
        if reason == "cold":
            self._cold_stored_at = event.time
        elif reason == "evict" and self._misses:
            self._misses[-1].save_seconds = event.detail["seconds"] or 0

    def _removal(self, event: Event) -> None:
        if event.detail.get("by") == "operator":
            return
        evicts_first = self.setup.budget is not None and self.setup.eviction is None
        loss = self._checkpoints.removed(event, evicts_first)
        # Evictions at a start come of a lowered budget, and no request was waiting for those files.
        if loss and loss.is_young and not self._is_stopped:
            tally = self._accounts.at(event.time).tallies["early-eviction"]
            tally.kinds["young"] += 1
            if tally.would_show(0):
                tally.show(0, loss.lines)

    def _cache_trouble(self, event: Event) -> None:
        message, file = event.detail.get("message") or "", (event.file or "")[:12]
        if event.kind == "discarded":
            if event.detail["reason"] == "prefill-failed":
                self._failures.discarded(event)
            if event.detail["reason"] != "corrupt":
                return
            name, form, message = "load-failing", "corrupt", f"kv cache discarded corrupt {file}"
        elif event.kind == "load-failed":
            name, form = "load-failing", "format" if "version" in message else ""
            message = f"kv cache load failed {file}: {message}"
        elif "KV cache directory" in message:
            name, form = "no-disk-cache", "directory"
        elif event.kind == "store-failed" or _TOO_LARGE.search(message):
            name, self._store_failed = "store-failing", True
            form = next((word for word in ("budget", "staging", "space") if word in message), "")
        else:
            return
        self._count(name, event.time, form).show(0, [(event.time, message)])
        if name == "load-failing" and self._misses:
            self._misses[-1].trouble = name

    def _lone_miss(self, miss: _Miss) -> None:
        event, detail = miss.event, miss.event.detail
        if prompt := detail["prompt_tokens"]:
            turn = Turn(
                event.time, prompt, miss.hit or 0, detail["live_tokens"], detail["common_tokens"], prompt
            )
            turn.is_shown, turn.miss, turn.hit = miss.hit is not None, event, miss.hit
            self._take(turn, miss)

    def _claim_miss(self, live: int | None, common: int | None) -> _Miss | None:
        for at, miss in enumerate(self._misses):
            if (miss.event.detail["live_tokens"], miss.event.detail["common_tokens"]) == (live, common):
                del self._misses[at]
                for _ in range(at if self.setup.slots == 1 else 0):
                    self._lone_miss(self._misses.pop(0))
                return miss
        return None

    def _request(self, event: Event) -> None:
        request = event.detail
        prompt, cached, live = request["prompt_tokens"], request["cached_tokens"], request["live_tokens"]
        started, speed = request["started_at"], request["prefill_speed"]
        self._is_stopped = False
        miss = self._claim_miss(live, request["common_tokens"]) if live is not None else None
        failure = self._failures.of_request(event)
        is_prefilled = request["prefill_seconds"] is not None or request["output_tokens"] is not None
        done = prompt if is_prefilled else cached + (request.get("prefilled_tokens") or prompt - cached)
        turn = Turn(started, prompt, cached, live, request["common_tokens"], done, speed)
        turn.reached += request["output_tokens"] or 0
        turn.was_cut = request["outcome"] in ("aborted", "unfinished", "error")
        turn.was_hung_up_on = request["outcome"] == "aborted" and not failure
        turn.has_failed = failure is not None
        if miss or prompt - cached >= LEAST_LOSS:
            turn.request = request
        if miss:
            turn.miss = miss.event
            miss.save_seconds += request["load_seconds"] or 0
        charges = self._take(turn, miss)
        self._speed.note(prompt - cached, speed)
        cause, lost = _sum_up(charges) if charges else (None, None)
        request["cause"], request["seconds_lost"] = failure or cause or self._ordinary_cause(request), lost

    def _ordinary_cause(self, request: dict[str, Any]) -> str | None:
        prefill, speed = request["prefill_seconds"] or 0, request["prefill_speed"]
        reply = (request["seconds"] or 0) - prefill
        if reply >= _SLOW_REPLY_SECONDS and reply >= prefill:
            return "long-reply"
        if prefill >= _SLOW_PREFILL_SECONDS and speed and self._speed.is_odd(speed):
            return "slow-prefill"
        new_tokens = request["prompt_tokens"] - request["cached_tokens"]
        return (
            "long-prompt" if prefill >= _SLOW_PREFILL_SECONDS or new_tokens >= _LONG_PROMPT_TOKENS else None
        )

    def _take(self, turn: Turn, miss: _Miss | None) -> dict[str, tuple[int, float | None]]:
        """Returns the tokens and seconds that this turn lost, by finding."""
        period: Period = self._accounts.at(turn.time)
        period.turns += 1
        period.prefilled += turn.prompt - turn.cached
        self._turns += 1
        readings = self._conversations.read(turn)
        if not (readings or miss) and turn.prompt - turn.cached < LEAST_LOSS:
            return {}
        for earlier in readings[:-1]:
            self._settle(earlier, None)
        reading = readings[-1] if readings else Classification(turn, "new", 0)
        charges = self._settle(reading, miss) if turn.prompt - turn.cached >= LEAST_LOSS or miss else {}
        if miss and reading.what in ("new", "return"):
            self._checkpoints.conversation += 1
        return charges

    def _settle(self, reading: Classification, miss: _Miss | None) -> dict[str, tuple[int, float | None]]:
        """Share out what the turn prefilled for nothing, so that no token is charged twice."""
        turn, loss, charges = reading.turn, reading.loss, {}
        if reading.acquits:
            self._refund(reading.acquits)
        if turn.has_failed:
            return {}
        if lost := self._checkpoints.needed_by(reading, miss.event.time if miss else turn.time):
            tokens, kind = lost.tokens - turn.cached, lost.event.kind
            name = "cold-limit" if kind == "consumed" else "early-eviction"
            charges[name] = self._charge(name, turn, tokens, kind, lost)
            loss -= tokens
        by_cold_limit = self._cold_limit(reading)
        if by_cold_limit and not lost:
            loss = max(loss, by_cold_limit)
        context = reading.earlier if reading.what in ("return", "repeat") else None
        if loss >= LEAST_LOSS and (blamed := self._blame(reading, miss, bool(by_cold_limit))):
            charges[blamed] = self._charge(blamed, turn, loss, reading.form, context)
            if blamed == "history-rewritten":
                self._last_rewrite = turn, *charges[blamed]
        elif _takes_turns(reading) and not lost:
            # Nothing was prefilled twice, but each change of slot writes and reads a whole conversation.
            tally = self._note("slot-stealing", turn, reading.form, 0, context)
            tally.largest = max(tally.largest, reading.known)
            tally.seconds += miss.save_seconds if miss else 0
        return charges

    def _refund(self, turn: Turn) -> None:
        if self._last_rewrite and self._last_rewrite[0] is turn:
            _, tokens, seconds = self._last_rewrite
            self._accounts.refund("history-rewritten", turn.lines, tokens, seconds, turn.is_shown)

    def _blame(self, reading: Classification, miss: _Miss | None, by_cold_limit: bool) -> str | None:
        turn = reading.turn
        if miss and miss.trouble:
            return miss.trouble
        if reading.what == "rewrite" and not by_cold_limit:
            return "history-rewritten"
        if reading.what == "repeat":
            # A cold checkpoint would have spared the retry, but a very long prompt is not a first one.
            limit = 3 * (self.setup.cold_max or _DEFAULT_COLD_MAX)
            if not by_cold_limit or turn.prompt > limit:
                return "repeated-prompt"
            self._note("repeated-prompt", turn, "shared", turn.prompt)
        if self.setup.has_cache is False:
            return "no-disk-cache"
        if self._store_failed:
            return "store-failing"
        if by_cold_limit:
            return "cold-limit"
        return "slot-stealing" if _takes_turns(reading) else None

    def _cold_limit(self, reading: Classification) -> int:
        """Notes a first prompt over the limit. Returns what this turn lost for want of such a checkpoint."""
        turn, setup, first = reading.turn, self.setup, self._too_long
        limit = _DEFAULT_COLD_MAX if setup.cold_max is None else setup.cold_max
        if turn.prompt <= max(limit, TINY_PROMPT) or setup.has_cache is False:
            return 0
        if reading.what == "rewrite":
            is_second = first and reading.earlier is first and (turn.common or 0) >= 0.9 * first.prompt
            return reading.loss if is_second else 0
        if self._cold_stored_at >= turn.time or (reading.what == "return" and turn.cached):
            return 0
        is_like_first = first is not None and abs(turn.prompt - first.prompt) <= first.prompt / 10
        if reading.what == "new" and not turn.cached and turn.is_shown:
            self._too_long = turn
            if setup.cold_max is not None or is_like_first:
                self._note("cold-limit", turn, "first", turn.prompt)
        if first and is_like_first and reading.what != "return":
            # After a start there is no miss line, and a like length is all that ties the two prompts.
            known = (
                reading.known
                if turn.common is not None
                else min(first.prompt, turn.prompt) * (not turn.cached)
            )
            return max(known - turn.cached, 0)
        return 0

    def _charge(
        self, name: str, turn: Turn, tokens: int, form: str, context: Turn | Loss | None
    ) -> tuple[int, float | None]:
        tally = self._note(name, turn, form, tokens, context)
        tally.kinds["paid"] += 1
        tally.tokens += tokens
        tally.largest = max(tally.largest, turn.prompt)
        if not turn.is_shown:
            tally.kinds["unshown"] += 1
            return tokens, None
        speed = turn.speed if turn.speed and not self._speed.is_odd(turn.speed) else self._speed.usual
        if not speed:
            tally.unpriced_tokens += tokens
            return tokens, None
        tally.seconds += tokens / speed
        return tokens, tokens / speed


def _sum_up(charges: dict[str, tuple[int, float | None]]) -> tuple[str, float | None]:
    """The finding with the most tokens, and the seconds of them all."""
    prices = [seconds for _, seconds in charges.values() if seconds is not None]
    return max(charges, key=lambda name: charges[name][0]), round(sum(prices), 2) if prices else None


def _takes_turns(reading: Classification) -> bool:
    """Coming back to a conversation after an hour is no contest for the slot."""
    displacer = reading.earlier if reading.what == "return" else None
    return displacer is not None and reading.turn.time - displacer.time < _TAKING_TURNS_SECONDS
