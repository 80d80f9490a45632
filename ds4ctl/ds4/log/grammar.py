"""Parses the text of one server line, from any version. Fields are found by name, since forks add some."""

import re

from ds4ctl.ds4.log import records as r
from ds4ctl.units import MIB

_N = r"([0-9]{1,12}+)"
_F = r"([0-9]{1,12}+(?:\.[0-9]{1,9}+)?)"
# In a pasted log, dots may stand for the flags.
_FLAGS = r"[][ A-Z_.…()]*(?<= )"
_REQUEST = re.compile(rf"(?:chat|completion) ctx={_N}\.\.{_N}(?::[0-9]++)?(?: gen={_N})? {_FLAGS}", re.ASCII)
_PREFILL_CHUNK = re.compile(rf"prefill chunk {_N}/{_N}", re.ASCII)
_AVERAGE_SPEED = re.compile(rf".* avg={_F}", re.ASCII)
_CHUNK_TIMING = re.compile(rf".* avg={_F}(?: t/s {_F}s)?", re.ASCII)
_PROMPT_DONE = re.compile(rf"prompt done(?: {_F}s)?", re.ASCII)
_FINISH = re.compile(r'finish=(\w*)(?: error="(.*)")?', re.ASCII)
_TOTAL_SECONDS = re.compile(rf" (?:total=)?{_F}s\b", re.ASCII)
_EARLY_ENDS = (
    "stream closed during prefill",
    "sse headers failed",
    "prefill failed",
    "prefill SSE error failed",
    "anthropic stream start failed",
    "openai role chunk failed",
    "responses created event failed",
)
_FIELD = re.compile(r"[ (](\w++)=([^\s,)]*)", re.ASCII)
_NUMBER = re.compile(_F, re.ASCII)
_WHOLE = re.compile(_N, re.ASCII)
_FILE = re.compile(r"([^\s/=]+\.kv)(?=$|[\s:])")
_BANNER = re.compile(r"KV disk cache (.*?)(?: (\(budget=.*))?$")
_LOAD_ERROR = re.compile(r"\.kv: (.*?)(?: load=\S* ms)?$")
# Engine failures that come without a `ds4:` tag: the server or the kernel reports them, or a paste lost it.
_UNTAGGED_ENGINE_FAILURE = re.compile(
    r"ds4-tp: |failed to create \w+ session|(?:cuda|rocm|metal) prefill [a-z ]*failed"
    r"|(?:CUDA|ROCm|Metal) [^:]*failed[^:]*: "
    r"|(?:\[ *[\d.]+\] )?(?:NVRM: Xid .*name=ds4|Out of memory: Killed process \d+ \(ds4)"
)
# The server writes these about its slots, without its tag.
_UNTAGGED_NOTE = re.compile(r"slot \d+: request reuses nothing|sched t=|thinking not closed, ignoring")
_LONGEST_BODY = 4096 + 512  # The longest path, and the fields around it.


def parse_body(time: float, body: str) -> r.Record | None:
    """The record for the text after `ds4-server: `, or None if the text has no known form."""
    body = body[:_LONGEST_BODY]
    if request := _REQUEST.match(body):
        return _request_line(time, body, request)
    if body.startswith("kv cache "):
        return _cache_line(time, body)
    if body.startswith("live kv cache miss"):
        fields = _fields(body)
        kind = r.ImageMiss if fields.get("vision") == "mismatch" else r.LiveMiss
        return kind(time, body, _int(fields, "live"), _int(fields, "prompt"), _int(fields, "common"))
    return _lifecycle_line(time, body)


def _request_line(time: float, body: str, request: re.Match[str]) -> r.Record:
    cached, prompt, rest = int(request[1]), int(request[2]), body[request.end() :]
    generated = int(request[3]) if request[3] else None
    if chunk := _PREFILL_CHUNK.match(rest):
        remaining = int(chunk[2]) - int(chunk[1])
        timing = _CHUNK_TIMING.match(rest)
        seconds = float(timing[2]) if timing and timing[2] else None
        return r.PrefillProgress(time, body, cached, prompt, remaining, _captured_number(timing), seconds)
    if rest.startswith("decoding"):
        speed, clock = _AVERAGE_SPEED.match(rest), _TOTAL_SECONDS.search(rest)
        return r.Decoding(
            time, body, cached, prompt, generated or 0, _captured_number(speed), _captured_number(clock)
        )
    if rest.startswith("prompt start"):
        return r.PromptStart(time, body, cached, prompt)
    if done := _PROMPT_DONE.match(rest):
        return r.PromptDone(time, body, cached, prompt, _captured_number(done))
    if finish := _FINISH.match(rest):
        seconds = _captured_number(_TOTAL_SECONDS.search(rest, finish.end()))
        return r.Finished(time, body, cached, prompt, generated, finish[1], finish[2], seconds)
    if rest.startswith(_EARLY_ENDS):
        return r.Aborted(time, body, cached, prompt, rest)
    if rest.startswith("final stream failed"):
        return r.Undelivered(time, body, cached, prompt)
    return r.OtherLine(time, body)


def _cache_line(time: float, body: str) -> r.Record:
    # The path comes last and may hold anything, even `tokens=`.
    head = body.partition(" file=")[0]
    verb = head.removeprefix("kv cache ").partition(" ")[0]
    fields = _fields(head)
    tokens = _int(fields, "tokens")
    if verb == "stored":
        return r.Stored(time, body, tokens, fields.get("reason"), _size(fields), _seconds(fields, "save"))
    file = _file(body)
    if verb == "hit":
        return r.Hit(time, body, tokens, _seconds(fields, "load"), " consumed" in head, file)
    if verb == "evicted":
        reason = fields.get("reason", "disk-cache-full")
        if reason == "disk-cache-full":
            return r.Evicted(time, body, tokens, _int(fields, "hits"), _size(fields), file)
        return r.Dropped(time, body, "discarded", reason, file)
    if verb == "discarded":
        reason = (
            "corrupt" if head.startswith("kv cache discarded corrupt") else fields.get("reason", "unknown")
        )
        return r.Dropped(time, body, "discarded", reason, file)
    if verb == "replaced":
        return r.Dropped(time, body, "replaced", "incompatible", file)
    if body.startswith("kv cache load failed"):
        error = _LOAD_ERROR.search(body)
        return r.LoadFailed(time, body, file, error[1] if error else "")
    # A server in the middle of a prefill, or after a failed rewind, has no state to save. The disk is fine.
    has_nothing_to_save = "no valid checkpoint" in body
    if body.startswith(("kv cache store failed", "kv cache failed to create")):
        return r.StoreFailed(time, body, skipped=has_nothing_to_save)
    if verb == "skipped":
        return r.StoreFailed(time, body, skipped=has_nothing_to_save or "staging failed" not in body)
    return r.OtherLine(time, body)


def _lifecycle_line(time: float, body: str) -> r.Record | None:
    if body.startswith("context buffers "):
        fields = _fields(body)
        return r.Loaded(time, body, _int(fields, "ctx"), fields.get("backend"), _int(fields, "prefill_chunk"))
    if banner := _BANNER.match(body):
        fields = _fields(banner[2] or "")
        budget = _int(fields, "budget")
        return r.CacheBanner(
            time,
            body,
            dir=banner[1],
            budget=budget and budget * MIB,
            min_tokens=_int(fields, "min"),
            cold_max=_int(fields, "cold_max"),
            continued=_int(fields, "continued"),
            decays_hits=bool(_int(fields, "hit_half_life")),
        )
    if body.startswith("batched mode enabled"):
        return r.Batching(time, body, _int(_fields(body), "resident_sessions") or 2)
    if body.startswith("listening on http"):
        return r.Listening(time, body, body.split()[2])
    if body.startswith("shutdown requested"):
        return r.ShuttingDown(time, body)
    if body.startswith("failed to create KV cache directory"):
        return r.StoreFailed(time, body, skipped=False)
    if _UNTAGGED_ENGINE_FAILURE.match(body):
        return r.Engine(time, body)
    return r.OtherLine(time, body) if _UNTAGGED_NOTE.match(body) else None


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(text))


def _captured_number(number: re.Match[str] | None) -> float | None:
    return float(number[1]) if number and number[1] else None


def _number(fields: dict[str, str], name: str) -> float | None:
    return _captured_number(_NUMBER.match(fields.get(name, "")))


def _int(fields: dict[str, str], name: str) -> int | None:
    number = _WHOLE.match(fields.get(name, ""))
    return int(number[1]) if number else None


def _size(fields: dict[str, str]) -> int | None:
    mebibytes = _number(fields, "size")
    return None if mebibytes is None else round(mebibytes * MIB)


def _seconds(fields: dict[str, str], name: str) -> float | None:
    milliseconds = _number(fields, name)
    return None if milliseconds is None else round(milliseconds * 10) / 10_000


def _file(body: str) -> str | None:
    end = body.rfind(".kv")
    match = _FILE.search(body, max(body.rfind("/", 0, end), end - 255, 0)) if end > 0 else None
    return match[1] if match else None
