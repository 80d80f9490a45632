"""The disk cache. Like ds4-server it keeps no index, and rescans before every lookup and eviction pass."""

import hashlib
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from . import checkpoint, families, log
from .checkpoint import QUANT, REASONS, TEXT_OFFSET, Entry, Header
from .eras import Era
from .eviction import HALF_LIFE_SECONDS, victims
from .options import Options


def _prefixes_of(text: bytes, entries: list[Entry]) -> list[Entry]:
    """The entries whose text `text` starts with, shortest first."""
    found, digest, hashed = [], hashlib.sha1(), 0
    for entry in sorted(entries, key=lambda entry: (entry.header.text_bytes, entry.header.tokens)):
        if entry.header.text_bytes > len(text):
            break
        digest.update(text[hashed : entry.header.text_bytes])
        hashed = entry.header.text_bytes
        if digest.hexdigest() == entry.digest:
            found.append(entry)
    return found


def _unlink(path: str) -> bool:
    try:
        os.unlink(path)
    except OSError:
        return False
    return True


class DiskCache:
    def __init__(self, options: Options, era: Era) -> None:
        self._options, self._era = options, era
        self._dir = options.cache_dir
        self._budget = options.budget_mib * 2**20
        self._save_speed = float(os.environ.get("DS4_SIM_SAVE_MIB_PER_SECOND") or 0) * 2**20

    def open(self) -> None:
        if not self._dir:
            return
        try:
            with suppress(FileExistsError):
                os.makedirs(self._dir, 0o700)
        except OSError as error:
            log.server(f"failed to create KV cache directory {self._dir}: {error.strerror}")
            self._dir = ""
            return
        self._evict(self._scan(), self._budget)
        options = self._options
        half_life = f", hit_half_life={HALF_LIFE_SECONDS}s" if self._era.decays_hits else ""
        log.server(
            f"KV disk cache {self._dir} (budget={options.budget_mib} MiB, "
            f"cross-quant={'reject' if options.reject_other_quant else 'accept'}, min={options.min_tokens}, "
            f"cold_max={options.cold_max}, continued={options.continued}, trim={options.trim}, "
            f"align={options.align}{half_life})"
        )

    def accepts(self, tokens: int) -> bool:
        return bool(self._dir) and tokens >= self._options.min_tokens

    def _scan(self) -> list[Entry]:
        try:
            paths = [os.path.join(self._dir, name) for name in os.listdir(self._dir)]
        except OSError:
            return []
        return [entry for path in paths if (entry := checkpoint.read_entry(path, self._era.payload_abi))]

    def _compatible(self, header: Header) -> bool:
        quant_fits = header.quant == QUANT or not self._options.reject_other_quant
        return quant_fits and header.model == families.loaded.model_id and header.ctx <= self._options.ctx

    def _evict(
        self, entries: list[Entry], room: int, just_stored: str = "", superseded: Collection[Entry] = ()
    ) -> None:
        now = int(time.time())
        for entry in victims(entries, room, self._era, now, just_stored=just_stored, superseded=superseded):
            if not _unlink(entry.path):
                return
            log.server(
                f"kv cache evicted reason=disk-cache-full tokens={entry.header.tokens} "
                f"hits={entry.header.hits} size={log.mib(entry.size)} file={entry.path}"
            )

    def load(self, prompt: bytes) -> Entry | None:
        """Try the longest checkpoint that the prompt starts with, and only that one."""
        usable = [e for e in self._scan() if self.accepts(e.header.tokens) and self._compatible(e.header)]
        if not (matches := _prefixes_of(prompt, usable)):
            return None
        entry, start = matches[-1], time.monotonic()
        header = entry.header
        try:
            problem = self._read(entry, prompt)
        except OSError:
            return None
        if problem:
            log.server(f"kv cache load failed {entry.path}: {problem} load={log.ms_since(start)}")
            return None
        consumed = self._era.consumes_hits and 0 < self._options.cold_max < header.tokens
        if consumed:
            _unlink(entry.path)
        else:
            with suppress(OSError), open(entry.path, "r+b") as file:
                file.write(header._replace(hits=header.hits + 1, last_used=int(time.time())).pack())
        log.server(
            f"kv cache hit text tokens={header.tokens} text={header.text_bytes} quant={header.quant} "
            f"key=token-text load={log.ms_since(start)}{' consumed' if consumed else ''} file={entry.path}"
        )
        return entry

    def _read(self, entry: Entry, prompt: bytes) -> str | None:
        """What is wrong with the file, if anything."""
        with open(entry.path, "rb") as file:
            file.seek(TEXT_OFFSET)
            if not prompt.startswith(file.read(entry.header.text_bytes)):
                return "cached text hash mismatch"
            if file.read(8) != checkpoint.payload_signature(self._era.payload_version):
                return "unsupported session payload version"
        return None

    def discard(self, entry: Entry) -> None:
        """Drop the file that a failed prefill started from."""
        if self._era.payload_abi and _unlink(entry.path):
            log.server(f"kv cache discarded reason=prefill-failed file={entry.path}")

    def store(
        self, text: bytes, tokens: int, reason: str, trimmed: int = 0, delay: Iterable[int] = ()
    ) -> None:
        """Save a checkpoint. The temporary file grows by a block for each beat of `delay`."""
        if not self.accepts(tokens):
            return
        path = os.path.join(self._dir, f"{hashlib.sha1(text).hexdigest()}.kv")
        if existing := checkpoint.read_entry(path, self._era.payload_abi):
            if self._compatible(existing.header):
                return
            if _unlink(path):
                log.server(f"kv cache replaced incompatible file {path}")
        now, abi, payload = int(time.time()), self._era.payload_abi, checkpoint.payload_bytes(tokens)
        ctx = self._options.ctx
        header = Header(
            QUANT,
            REASONS[reason],
            0,
            families.loaded.model_id,
            tokens,
            0,
            ctx,
            abi,
            now,
            now,
            payload,
            len(text),
        )
        size = header.file_bytes
        with_safety = size + -(-size // 100)
        if self._era.protects_new and with_safety > self._budget:
            log.server(
                f"kv cache skipped tokens={tokens} reason={reason} because estimated file size "
                f"{log.mib(size)} ({log.mib(with_safety)} with safety) exceeds budget {log.mib(self._budget)}"
            )
            return
        if self._era.evicts_first:
            entries = self._scan()
            self._evict(entries, self._budget - size, superseded=self._superseded(entries, text))
        start = time.monotonic()
        if not self._write(path, header, text, reason, delay):
            return
        log.server(
            f"kv cache stored tokens={tokens} trimmed={trimmed} reason={reason} key=token-text "
            f"size={log.mib(size)} save={log.ms_since(start)}"
        )
        if not self._era.evicts_first:
            self._evict(self._scan(), self._budget, just_stored=path)

    def _superseded(self, entries: list[Entry], text: bytes) -> set[Entry]:
        waypoints = [
            entry
            for entry in entries
            if entry.header.reason == REASONS["continued"]
            and entry.header.model == families.loaded.model_id
            and entry.header.ctx >= self._options.ctx
            and (entry.header.quant == QUANT or not self._options.reject_other_quant)
        ]
        return set(_prefixes_of(text[:-1], waypoints))

    def _write(self, path: str, header: Header, text: bytes, reason: str, delay: Iterable[int]) -> bool:
        temporary, start = f"{path}.tmp.{os.getpid()}", time.monotonic()
        failure = f"failed to create {temporary}"
        try:
            with open(temporary, "wb") as file:
                failure = f"store failed ({reason})"
                opening = checkpoint.payload_opening(
                    header, self._era.payload_version, self._era.prefill_chunk
                )
                file.write(header.pack() + text + opening)
                for beat in delay:
                    file.truncate(file.tell() + beat * 4096)
                if self._save_speed > 0:
                    time.sleep(header.file_bytes / self._save_speed)
                file.truncate(header.file_bytes)
            os.rename(temporary, path)
        except OSError as error:
            _unlink(temporary)
            log.server(f"kv cache {failure}: {error.strerror} save={log.ms_since(start)}")
            return False
        return True
