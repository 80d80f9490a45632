"""Start-up and shutdown, in ds4-server's order."""

import fcntl
import os
import signal
import socket
import threading
import time
from typing import NoReturn

from . import families, log
from .checkpoint import payload_bytes
from .disk import DiskCache
from .eras import Era
from .faults import Faults, crash
from .frontend import Frontend
from .model import check_model
from .options import Options
from .slot import Slot


def serve(options: Options, era: Era, backend: str, fault: str) -> None:
    faults = Faults(fault)
    threading.excepthook = _die_with_thread
    stopping, stop_pipe = _watch_signals(faults)
    try:
        os.chdir(options.chdir or ".")
    except OSError as error:
        _give_up(f"failed to chdir to {options.chdir}: {error.strerror}")
    _take_instance_lock()
    _load_model(options, era, backend, faults)
    if options.role == "worker":
        log.engine(f"distributed worker: connected to coordinator {options.coordinator}")
        # A worker never looks at the first signal.
        threading.Event().wait()
    _report_memory(options, era, options.backend or backend)
    disk = DiskCache(options, era._replace(payload_version=3) if "new-payload" in faults else era)
    disk.open()
    try:
        if options.trace:
            open(options.trace, "w").close()
    except OSError as error:
        _give_up(f"failed to open trace file {options.trace}: {error.strerror}")
    slot = Slot(options, era, disk, faults, stopping)
    frontend = Frontend(slot, options.ctx, stopping)
    frontend.accept(_listen(options), until_readable=stop_pipe)
    log.server("shutdown requested, draining requests")
    frontend.drain()
    slot.save_for_shutdown()


def _give_up(message: str) -> NoReturn:
    log.server(message)
    raise SystemExit(1)


def _die_with_thread(failure: threading.ExceptHookArgs) -> None:
    """A bug in the simulation must not pass for a hang."""
    threading.__excepthook__(failure)
    os._exit(70)


def _watch_signals(faults: Faults) -> tuple[threading.Event, int]:
    """The first signal sets the event and makes the descriptor readable. The second ends the process."""
    signals = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    for number in signals:
        signal.signal(number, signal.SIG_DFL)
    stopping = threading.Event()
    readable, writable = os.pipe()

    def watch() -> None:
        while signal.sigwait(signals):
            if "ignore-sigterm" in faults:
                continue
            if stopping.is_set():
                os._exit(130)
            stopping.set()
            os.close(writable)

    threading.Thread(target=watch, daemon=True).start()
    return stopping, readable


def _take_instance_lock() -> None:
    path = os.environ.get("DS4_LOCK_FILE") or "/tmp/ds4.lock"
    try:
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        log.fatal(2, f"failed to open lock file {path}: {error.strerror}")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        pid = os.read(lock, 32).strip()
        owner = f" (pid {pid.decode()})" if pid.isdigit() else ""
        log.fatal(2, f"another ds4 process is already running{owner}; refusing to start")
    except OSError as error:
        log.fatal(2, f"failed to lock {path}: {error.strerror}")
    os.ftruncate(lock, 0)
    os.write(lock, b"%d\n" % os.getpid())


def _load_model(options: Options, era: Era, backend: str, faults: Faults) -> None:
    architecture = check_model(options.model)
    if era.is_late:
        families.load(architecture, options, options.backend or backend)
    if options.backend not in ("", "cpu", backend):
        lack = "has no graph backend support" if backend == "cpu" else f"is linked with {backend}"
        log.fatal(1, f"{options.backend} backend requested but this build {lack}; aborting startup")
    if "crash-on-start" in faults:
        crash()
    if "hang-on-start" in faults:
        threading.Event().wait()
    time.sleep(float(os.environ.get("DS4_SIM_LOAD_SECONDS") or 0))
    for _ in faults.lasting("hold-load"):
        pass


def _report_memory(options: Options, era: Era, backend: str) -> None:
    ctx, raw = options.ctx, payload_bytes(128)
    total = max(payload_bytes(ctx), raw)
    rows = f"raw_kv_rows=128 compressed_kv_rows={ctx // 4 + 2}"
    chunk = 0 if backend == "cpu" else era.prefill_chunk
    if era.has_slots:
        kv, compressed = f"{total / 2**30:.2f}", f"{(total - raw) / 2**30:.2f}"
        log.engine(
            f"memory: KV {kv} GiB (raw {raw / 2**30:.2f} + compressed {compressed}) + buffers 0.00 GiB "
            f"+ resident model 0.00 GiB = {kv} GiB planned"
        )
        log.engine(f"memory detail: ctx={ctx} prefill_cap={chunk} {rows} backend={backend}")
    log.server(
        f"context buffers {log.mib(total)} "
        f"(ctx={ctx}, backend={backend}, prefill_chunk={chunk}, {rows.replace(' ', ', ')})"
    )


def _listen(options: Options) -> socket.socket:
    host = "127.0.0.1" if options.host == "localhost" else options.host
    address = f"{options.host}:{options.port}"
    try:
        socket.inet_pton(socket.AF_INET, host)
    except OSError:
        _give_up(f"failed to listen on {address}: Invalid argument")
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host.encode(), options.port % 65536))
        listener.listen(128)
    except OSError as error:
        _give_up(f"failed to listen on {address}: {error.strerror}")
    log.server(f"listening on http://{address}")
    return listener
