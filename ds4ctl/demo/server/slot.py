"""The one live conversation, and the course of a request through it: lookup, prefill, decode."""

import os
import random
import threading
import time
from collections.abc import Callable

from . import families, log
from .api import Chat, Usage
from .checkpoint import Entry
from .disk import DiskCache
from .eras import Era
from .faults import Faults, crash
from .options import Options
from .transcript import TOKEN_BYTES, Transcript, compose_reply, natural_length

_DECODE_REPORT_TOKENS = 50
_STREAM_TOKENS = 10
_SLOW_DECODE_TPS = 20
_KEEP_ALIVE_SECONDS = 5


class _Pace:
    """Takes as long over some tokens as an engine of this speed would (0: no time), and words the speed."""

    def __init__(self, tokens_per_second: float, keep_alive: Callable[[], None] | None = None) -> None:
        self._keep_alive = keep_alive
        self._speed = tokens_per_second
        self._start = self._reported_at = time.monotonic()
        self._reported = 0

    @property
    def elapsed(self) -> str:
        return f"{time.monotonic() - self._start:.3f}s"

    def spend(self, tokens: int) -> None:
        if self._speed <= 0:
            return
        end = time.monotonic() + tokens / self._speed
        interval = float(os.environ.get("DS4_SIM_KEEP_ALIVE_SECONDS") or _KEEP_ALIVE_SECONDS)
        while self._keep_alive and end - time.monotonic() > interval:
            time.sleep(interval)
            self._keep_alive()
        time.sleep(max(end - time.monotonic(), 0))

    def report(self, done: int) -> str:
        now = time.monotonic()
        chunk = (done - self._reported) / max(now - self._reported_at, 1e-6)
        average = done / max(now - self._start, 1e-6)
        self._reported, self._reported_at = done, now
        return f"chunk={chunk:.2f} t/s avg={average:.2f} t/s {self.elapsed}"


def _cold_length(prompt: Transcript, options: Options, era: Era) -> int:
    """Where a prompt that found nothing cached is saved; 0 for nowhere."""
    if not options.min_tokens <= prompt.tokens <= options.cold_max:
        return 0
    if era.anchors_cold_stores and prompt.anchor() >= options.min_tokens:
        return prompt.anchor()
    length = prompt.tokens - options.trim
    length -= length % (options.align or 1)
    return length if length >= options.min_tokens else prompt.tokens


def _after_reasoning(request: Chat) -> Transcript:
    """The reasoning stays in the live state, so a request that leaves it out does not continue that."""
    thought = request.reasoning + families.loaded.no_thinking
    return Transcript(request.prompt.text + thought.encode()) if request.reasoning else request.prompt


class Slot:
    def __init__(
        self, options: Options, era: Era, disk: DiskCache, faults: Faults, stopping: threading.Event
    ) -> None:
        self._options, self._era, self._disk = options, era, disk
        self._faults, self._stopping = faults, stopping
        self._continued_step = options.continued + -options.continued % (options.align or 1)
        # The live state is the first `_length` tokens of `_transcript`.
        self._transcript = Transcript()
        self._length = 0
        self._gpu_is_dead = self._is_garbled = False

    def _speed(self, variable: str, prompt: Transcript) -> float:
        """The noise is seeded with the prompt, so the same request always takes as long."""
        spread = float(os.environ.get("DS4_SIM_NOISE") or 0)
        noise = random.Random(variable.encode() + prompt.text).lognormvariate(0, spread) if spread else 1
        share = float(os.environ.get("DS4_SIM_SLOWER") or 0.85) if "slower" in self._faults else 1
        return float(os.environ.get(variable) or 0) * noise * share

    def serve(self, request: Chat) -> None:
        if self._is_cancelled(request):
            return
        prompt = request.prompt
        loaded = self._resume(prompt)
        cached = self._length
        self._is_garbled = bool(cached) and (
            self._is_garbled or bool(loaded and "bad-restore" in self._faults)
        )
        span = f"{request.kind} ctx={cached}..{prompt.tokens}:{prompt.tokens - cached}"
        label = span + request.flags
        keeps_alive = self._era.is_late and request.streams
        pace = _Pace(
            self._speed("DS4_SIM_PREFILL_TPS", prompt), request.connection.keep_alive if keeps_alive else None
        )
        log.server(f"{label} prompt start")
        if not self._survives_faults(request, label, pace):
            return
        if error := self._engine_error():
            self._length = 0
            if loaded:
                self._disk.discard(loaded)
            request.connection.refuse(500, error)
            return
        if not self._prefill(request, label, pace):
            if loaded:
                self._length = 0
                self._disk.discard(loaded)
            return
        log.server(f"{label} prompt done {pace.elapsed}")

        if self._is_garbled or "nonsense" in self._faults:
            request.lose_the_thread()
        usage = Usage(prompt.tokens, cached if self._era.reports_cached_tokens else None, 0)
        failing = "error-on-request" in self._faults
        if request.streams and not request.open_stream(usage):
            log.server(f"{label} sse headers failed")
            return
        finish, error = ("error", "simulated decode failure") if failing else self._decode(request)
        usage = usage._replace(output=self._length - prompt.tokens)
        if request.streams and not request.close_stream(finish, usage):
            log.server(f"{label} final stream failed")
        detail = f' error="{error}"' if error else ""
        # Logged before the answer, so that a client that has its answer can read the whole story.
        log.server(f"{span} gen={usage.output}{request.flags} finish={finish}{detail} {pace.elapsed}")
        if request.streams:
            return
        if error:
            request.connection.refuse(500, error)
        else:
            reply = self._transcript.head(self._length)[len(_after_reasoning(request).text) :].decode()
            request.answer("" if request.call else reply, finish, usage)

    def _is_cancelled(self, request: Chat) -> bool:
        """A stream is also cancelled by a stop, at which its next keep-alive fails."""
        is_cut = self._era.is_late and request.streams and self._stopping.is_set()
        return self._era.cancels and (is_cut or request.connection.hung_up())

    def save_for_shutdown(self) -> None:
        if self._disk.accepts(self._length):
            which, slot = ("resident", " slot=0") if self._era.has_slots else ("current", "")
            log.server(f"persisting {which} KV cache before shutdown{slot} tokens={self._length}")
            text = self._transcript.head(self._length)
            self._disk.store(text, self._length, "shutdown", delay=self._faults.lasting("slow-shutdown"))

    def _store(self, reason: str, trimmed: int = 0) -> None:
        self._disk.store(self._transcript.head(self._length), self._length, reason, trimmed)

    def _store_if_at_interval(self) -> None:
        if self._continued_step and self._length % self._continued_step == 0:
            self._store("continued")

    def _resume(self, prompt: Transcript) -> Entry | None:
        """Make the prompt live, as far as memory or else the disk has it. Returns the file used, if any."""
        live, loaded = self._transcript.head(self._length), None
        if self._length and not prompt.text.startswith(live):
            common = prompt.shared_tokens(live)
            log.server(
                f"live kv cache miss live={self._length} prompt={prompt.tokens} common={common} "
                f"{'vision=match ' if self._era.is_late else ''}reason=token-mismatch"
            )
            self._store("evict")
            self._length = 0
        if not self._length and (loaded := self._disk.load(prompt.text)):
            self._length = min(loaded.header.tokens, prompt.tokens)
        self._transcript = prompt
        return loaded

    def _report_prefill(self, label: str, pace: _Pace, done: int, total: int) -> None:
        log.server(f"{label} prefill chunk {done}/{total} ({100 * done / total:.1f}%) {pace.report(done)}")

    def _survives_faults(self, request: Chat, label: str, pace: _Pace) -> bool:
        if "crash-on-request" in self._faults:
            crash()
        if "hang" in self._faults:
            threading.Event().wait()
        total = max(request.prompt.tokens - self._length, 1)
        for beat in self._faults.lasting("hold"):
            if "silent-cancel" in self._faults and request.connection.hung_up():
                break
            self._report_prefill(label, pace, min(beat, total - 1), total)
        return "silent-cancel" not in self._faults

    def _engine_error(self) -> str:
        if not self._gpu_is_dead and "gpu-fault" in self._faults:
            self._gpu_is_dead = True
            log.engine("CUDA end commands failed: an illegal memory access was encountered")
        if self._gpu_is_dead:
            log.engine("CUDA synchronize failed: an illegal memory access was encountered")
            return "cuda prefill state reset failed"
        if "prefill-fails" in self._faults:
            log.engine(
                "Metal command batch failed: Insufficient Memory "
                "(00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)"
            )
            return "metal prefill failed"
        return ""

    def _prefill(self, request: Chat, label: str, pace: _Pace) -> bool:
        """False if it was cancelled, which the server notices after a chunk and does not log."""
        cached, end = self._length, self._transcript.tokens
        chunk = families.loaded.prefill_chunk or self._era.prefill_chunk
        cold = 0 if cached else _cold_length(self._transcript, self._options, self._era)
        if cached < end:
            self._report_prefill(label, pace, 0, end - cached)
        # A cold save that falls on the interval stands in for the continued saves up to it.
        on_interval = self._continued_step and cold % self._continued_step == 0
        covered = cold if on_interval and self._era.anchors_cold_stores else 0
        stops = {cold, end, *range(0, end, chunk)}
        for stop in sorted(stop for stop in stops if stop > cached):
            pace.spend(stop - self._length)
            self._length = stop
            if self._is_cancelled(request):
                return False
            self._report_prefill(label, pace, stop - cached, end - cached)
            if stop > covered:
                self._store_if_at_interval()
            if stop == cold:
                self._store("cold", trimmed=end - cold)
        return True

    def _decode(self, request: Chat) -> tuple[str, str]:
        """Returns the finish reason and the error, if any."""
        prompt, limit = _after_reasoning(request), self._options.reply_limit
        self._length = prompt.tokens
        if request.call:
            self._transcript = Transcript(prompt.text + request.call.text.encode())
            self._length = self._transcript.tokens
            return "tool_calls", ""
        natural = natural_length(prompt)
        wanted = min(natural, limit) if request.max_tokens is None else request.max_tokens
        count = min(wanted, max(self._options.ctx - prompt.tokens, 0))
        finish, error = "stop" if request.max_tokens is None and count == natural else "length", ""
        reply = compose_reply(prompt, count)
        if request.secret:
            needed = -(-len(request.secret) // TOKEN_BYTES)
            count, finish = min(count, needed), "stop" if needed <= count else "length"
            reply = request.secret.ljust(needed * TOKEN_BYTES, b".")[: count * TOKEN_BYTES]
        self._transcript = Transcript(prompt.text + reply)
        slow, speed = "slow-decode" in self._faults, self._speed("DS4_SIM_DECODE_TPS", prompt)
        pace = _Pace(min(speed / 4 or _SLOW_DECODE_TPS, _SLOW_DECODE_TPS) if slow else speed)
        done = reported = 0
        while done < count and not error:
            if self._stopping.is_set():
                error = "shutdown requested"
                break
            step = min(_STREAM_TOKENS, count - done)
            pace.spend(step)
            for _ in range(step):
                self._length += 1
                self._store_if_at_interval()
            text = reply[done * TOKEN_BYTES : (done + step) * TOKEN_BYTES].decode()
            done += step
            if request.streams and not request.stream(text):
                error = "client stream write failed"
            if done % _DECODE_REPORT_TOKENS == 0:
                self._report_decode(request, pace, reported, done)
                reported = done
        if done > reported:
            self._report_decode(request, pace, reported, done)
        return "error" if error else finish, error

    def _report_decode(self, request: Chat, pace: _Pace, reported: int, done: int) -> None:
        span = f"ctx={request.prompt.tokens + reported}..{self._length}:{done - reported}"
        log.server(f"{request.kind} {span} gen={done}{request.flags} decoding {pace.report(done)}")
