"""The body of a server line, from any era, as a record. Fields are found by name, since forks insert some."""

import re

from ds4ctl.ds4.log import records as r
from ds4ctl.units import MIB

# In these patterns `(?:x|)` stands for `x?`, which is slower to match.
_N = r"([0-9]{1,12}+)"
_F = r"([0-9]{1,12}+(?:\.[0-9]{1,9}+|))"
# Request lines are most of a log, so this one match reads nearly all of theirs.
_REQUEST = re.compile(
    rf"(?:chat|completion) ctx={_N}\.\.{_N}(?::[0-9]++|)(?: gen={_N}|) [ A-Z_]*(?<= )"
    rf"(?:(?:prefill chunk {_N}/{_N}|(decoding))(?:.* avg={_F}|)|prompt (start|done)(?: {_F}s|)"
    rf"|finish=(\w++) {_F}s$|)",
    re.ASCII,
)
# The commonest cache lines as upstream writes them. Any other form is read field by field, which is slower.
_USUAL_STORE = re.compile(
    rf"kv cache stored tokens={_N} trimmed=\d++ reason=(\w++)(?: key=[\w-]++|) size={_F} MiB save={_F} ms$",
    re.ASCII,
)
_USUAL_EVICTION = re.compile(
    rf"kv cache evicted reason=disk-cache-full tokens={_N} hits={_N} size={_F} MiB file=.*/(\w{{40}}\.kv)$",
    re.ASCII,
)
_USUAL_HIT = re.compile(
    rf"kv cache hit text tokens={_N} text=\d++ quant=\d++(?: key=[\w-]++|) load={_F} ms( consumed|)"
    r" file=.*/(\w{40}\.kv)$",
    re.ASCII,
)
_USUAL_MISS = re.compile(rf"live kv cache miss live={_N} prompt={_N} common={_N} reason=[\w-]++$", re.ASCII)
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
# The kernel's word on the server, the server's on the engine, and the engine's where a paste lost its `ds4:`.
_ENGINES_WORD = re.compile(
    r"failed to create \w+ session|(?:cuda|rocm|metal) prefill [a-z ]*failed"
    r"|(?:CUDA|ROCm|Metal) [^:]*failed[^:]*: "
    r"|(?:\[ *[\d.]+\] )?(?:NVRM: Xid .*name=ds4|Out of memory: Killed process \d+ \(ds4)"
)
_LONGEST_BODY = 4096 + 512  # a path and the fields around it


def parse_body(time: float, body: str) -> r.Record | None:
    """None if the body is nothing that we know."""
    if len(body) > _LONGEST_BODY:
        body = body[:_LONGEST_BODY]
    if request := _REQUEST.match(body):
        first, last, generated, done, total, decoding, average, stage, took, outcome, ended = request.groups()
        cached, prompt, speed = int(first), int(last), float(average) if average else None
        if total:
            remaining = 0 if done == total else int(total) - int(done)
            return r.PrefillProgress(time, body, cached, prompt, remaining, speed)
        if decoding:
            return r.Decoding(time, body, cached, prompt, int(generated or 0), speed)
        if stage == "start":
            return r.PromptStart(time, body, cached, prompt)
        if stage:
            return r.PromptDone(time, body, cached, prompt, float(took) if took else None)
        count = int(generated) if generated else None
        if outcome:
            return r.Finished(time, body, cached, prompt, count, outcome, None, float(ended))
        return _unusual_end(time, body, cached, prompt, count, body[request.end() :])
    if usual := _usual_line(time, body):
        return usual
    if body.startswith("kv cache "):
        return _cache_line(time, body)
    if body.startswith("live kv cache miss"):
        fields = _fields(body)
        return r.LiveMiss(time, body, _int(fields, "live"), _int(fields, "prompt"), _int(fields, "common"))
    return _lifecycle_line(time, body)


def _unusual_end(time: float, body: str, cached: int, prompt: int, count: int | None, rest: str) -> r.Record:
    if finish := _FINISH.match(rest):
        seconds = _TOTAL_SECONDS.search(rest, finish.end())
        return r.Finished(time, body, cached, prompt, count, finish[1], finish[2], _found(seconds))
    if rest.startswith(_EARLY_ENDS):
        return r.Aborted(time, body, cached, prompt, rest)
    return r.OtherLine(time, body)


def _usual_line(time: float, body: str) -> r.Record | None:
    if store := _USUAL_STORE.match(body):
        tokens, reason, size, milliseconds = store.groups()
        return r.Stored(time, body, int(tokens), reason, round(float(size) * MIB), _in_seconds(milliseconds))
    if eviction := _USUAL_EVICTION.match(body):
        tokens, hits, size, file = eviction.groups()
        return r.Evicted(time, body, int(tokens), int(hits), round(float(size) * MIB), file)
    if miss := _USUAL_MISS.match(body):
        live, prompt, common = miss.groups()
        return r.LiveMiss(time, body, int(live), int(prompt), int(common))
    if hit := _USUAL_HIT.match(body):
        tokens, milliseconds, consumed, file = hit.groups()
        return r.Hit(time, body, int(tokens), _in_seconds(milliseconds), bool(consumed), file)
    return None


def _cache_line(time: float, body: str) -> r.Record:
    # The path comes last and may hold anything, even `tokens=`.
    head = body.partition(" file=")[0]
    verb = head[9:].partition(" ")[0]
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
    if body.startswith(("kv cache store failed", "kv cache failed to create")):
        return r.StoreFailed(time, body, skipped=False)
    if verb == "skipped":
        return r.StoreFailed(time, body, skipped="staging failed" not in body)
    return r.OtherLine(time, body)


def _lifecycle_line(time: float, body: str) -> r.Record | None:
    if body.startswith("context buffers "):
        fields = _fields(body)
        return r.Loaded(time, body, _int(fields, "ctx"), fields.get("backend"))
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
    if _ENGINES_WORD.match(body):
        return r.Engine(time, body)
    return None


def _fields(text: str) -> dict[str, str]:
    return dict(_FIELD.findall(text))


def _found(number: re.Match[str] | None) -> float | None:
    return float(number[1]) if number else None


def _number(fields: dict[str, str], name: str) -> float | None:
    number = _NUMBER.match(fields.get(name, ""))
    return float(number[1]) if number else None


def _int(fields: dict[str, str], name: str) -> int | None:
    number = _WHOLE.match(fields.get(name, ""))
    return int(number[1]) if number else None


def _size(fields: dict[str, str]) -> int | None:
    mebibytes = _number(fields, "size")
    return None if mebibytes is None else round(mebibytes * MIB)


def _seconds(fields: dict[str, str], name: str) -> float | None:
    milliseconds = _number(fields, name)
    return None if milliseconds is None else _in_seconds(milliseconds)


def _in_seconds(milliseconds: str | float) -> float:
    return round(float(milliseconds) * 10) / 10_000


def _file(body: str) -> str | None:
    end = body.rfind(".kv")
    match = _FILE.search(body, max(body.rfind("/", 0, end), end - 255, 0)) if end > 0 else None
    return match[1] if match else None
