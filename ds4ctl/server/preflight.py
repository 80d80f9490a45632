"""Checks that take a moment, made before minutes are spent loading the model."""

import errno
import os
import shlex
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import psutil

from ds4ctl.build.store import BINARY, Build
from ds4ctl.ds4.failures import Cause, Failure, describe_exit, explain_refusal, has_server_message
from ds4ctl.ds4.gguf import TruncatedModel, UnreadableModel, find_model_problem
from ds4ctl.errors import BadInput, Failed
from ds4ctl.files import take_lock
from ds4ctl.host.macos import privacy_hint
from ds4ctl.host.system import attempt
from ds4ctl.job import Finished, Job
from ds4ctl.server.card_checks import full_card
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.server.launch_warnings import (
    LaunchWarning,
    describe_need,
    family_advice,
    memory_advice,
    pi_ds4_advice,
)

_STARTS_BY_ITSELF = "The server starts as soon as that clears."
_CORRECT_BINARY = "Correct server.binary, or run `ds4ctl config unset server.binary`."
_HELP_SECONDS = 20
# A last flag that lacks its value swallows `--help`. The server then stops at this, in place of starting.
_END_OF_FLAGS = "--end-of-flags"
_REMEMBERED_BUILDS = 16
_lacks_flags: dict[object, bool] = {}


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    hint: str = ""
    warning: bool = False
    """The node works, but perhaps not as the operator meant it to."""


def find_failure(launch: LaunchSpec, after_crash: bool = False) -> Failure | None:
    """Nearly free while nothing changes. After a crash, serving without a cache beats not serving."""
    flags = launch.flags
    failure = build_failure(launch) or model_failure(launch, in_detail=False)
    failure = failure or lock_failure(launch.lock_file)
    if not flags.is_worker:
        failure = failure or port_failure(flags.host, flags.port)
        failure = failure or (None if after_crash else cache_failure(flags.cache_dir))
    if failure and failure.is_transient:
        return replace(failure, hint=f"{failure.hint} {_STARTS_BY_ITSELF}")
    return failure


def program_failure(launch: LaunchSpec) -> Failure | None:
    """Whether the program refuses these flags, cannot run here, or is not ds4's at all. It blocks."""
    if not (finished := _ask_for_help(replace(launch, tuned_args=()))):
        return None
    errors = finished.errors.splitlines()
    if finished.code == 0 and "ds4" in f"{finished.output.decode(errors='replace')}{finished.errors}".lower():
        return None
    if has_server_message(errors):
        return _flag_refusal(launch, finished)
    build = launch.build
    evidence = "it prints no help of ds4's" if finished.code == 0 else describe_exit(finished.code)
    if errors:
        evidence += f"; {errors[-1][:300]}"
    hint = _CORRECT_BINARY if _is_named_by_setting(build) else "Check its libraries and server.env."
    return Failure(Cause.BAD_BUILD, f"{build.binary} does not answer --help ({evidence})", hint)


def with_known_flags(launch: LaunchSpec) -> LaunchSpec:
    """A build that lacks one of the tuned flags gets neither. It blocks, and asks each build only once."""
    flags = launch.tuned_args[::2]
    key = launch.build.id, launch.build.binary, flags
    if flags and key not in _lacks_flags:
        answer = _ask_for_help(replace(launch, settings={"server.args": ()}, resolved_args=None))
        refusal = answer and _flag_refusal(launch, answer)
        if len(_lacks_flags) >= _REMEMBERED_BUILDS:
            _lacks_flags.clear()
        _lacks_flags[key] = bool(refusal and any(flag in refusal.reason for flag in flags))
    return replace(launch, tuned_args=()) if _lacks_flags.get(key) else launch


def advisories(launch: LaunchSpec) -> dict[str, str | None]:
    """Warnings by subject, with None for a subject that is fine. It blocks."""
    found = {
        "memory": memory_advice(launch),
        "family": family_advice(launch),
        "pi-ds4": pi_ds4_advice(launch),
        "access": None,
    }
    # An adopted server has its files open already, so a refusal would otherwise show only at its next start.
    if refusal := access_refusal(launch.flags.model, launch.flags.cache_dir, launch.model_setting):
        found["access"] = LaunchWarning(f"the server could not start again: {refusal.reason}", refusal.hint)
    return {subject: str(advice) if advice else None for subject, advice in found.items()}


def access_refusal(model: Path, cache: Path | None, setting: str = "server.model") -> Failure | None:
    """It blocks, for as long as macOS waits for consent."""
    return model_refusal(model, setting) or (cache_refusal(cache) if cache else None)


def run_checks(launch: LaunchSpec, own_pid: int | None) -> list[Check]:
    """Every check, changing nothing. `own_pid` is this node's server, which may hold the port and lock."""
    flags, lock = launch.flags, launch.lock_file
    answer = _ask_for_help(replace(launch, tuned_args=()))
    refusal, answered = _flag_refusal(launch, answer) if answer else None, answer and answer.code == 0
    checks = [
        _check("build", build_failure(launch), f"{launch.build.binary} can be run"),
        _check("flags", refusal, "this build accepts them" if answered else "n/a: the build gave no answer"),
        _check("model", model_failure(launch), f"{flags.model} is a whole GGUF"),
        _check("lock", lock_failure(lock, own_pid), f"no other program holds {lock}"),
    ]
    if not flags.is_worker:
        is_ours = own_pid and _listens(own_pid, flags.port) is not False
        taken = None if is_ours else port_failure(flags.host, flags.port)
        usable = f"{flags.cache_dir} is usable" if flags.cache_dir else "n/a until the model can be read"
        checks += [
            _check("port", taken, f"no other program listens on port {flags.port}"),
            _check("cache", cache_failure(flags.cache_dir), usable),
        ]
    for name, advice, fine in (
        ("memory", memory_advice(launch) or full_card(launch, own_pid), describe_need(launch)),
        ("family", family_advice(launch), "nothing here is known to be refused for this model"),
        ("pi-ds4", pi_ds4_advice(launch), "no watchdog of pi-ds4 can stop this server"),
    ):
        checks.append(Check(name, False, advice.problem, advice.hint) if advice else Check(name, True, fine))
    return checks


def _check(name: str, failure: Failure | None, fine: str) -> Check:
    return Check(name, False, failure.reason, failure.hint) if failure else Check(name, True, fine)


def _ask_for_help(launch: LaunchSpec) -> Finished | None:
    """None if no answer came in time."""
    # With a lock that cannot be opened, not even a fork that ignores --help can load the model.
    env = launch.environment | {"DS4_LOCK_FILE": f"{os.devnull}/ds4.lock"}
    command = [str(launch.build.binary), *launch.args, "--help", _END_OF_FLAGS]
    try:
        return Job().run(command, cwd=launch.build.dir, env=env, timeout=_HELP_SECONDS)
    except Failed:
        return None


def _flag_refusal(launch: LaunchSpec, finished: Finished) -> Failure | None:
    refusal = explain_refusal(finished.code, finished.errors.splitlines())
    # The reason is in the server's own words, which quote the argument that it could not take.
    if refusal and (_END_OF_FLAGS in refusal.reason or "--help" in refusal.reason):
        last_flag = next(arg for arg in reversed(launch.args) if arg.startswith("-"))
        refusal = replace(refusal, reason=f"missing value for {last_flag}", log=())
    return refusal


def _is_named_by_setting(build: Build) -> bool:
    return build.is_packaged or build.program != BINARY


def build_failure(launch: LaunchSpec) -> Failure | None:
    build = launch.build
    if build.is_runnable:
        return None
    if _is_named_by_setting(build):
        reason = f"server.binary names {build.binary}, which is no program"
        return Failure(Cause.BAD_BUILD, reason, _CORRECT_BINARY)
    return Failure(Cause.BAD_BUILD, f"{launch.build.binary} is gone", "Run `ds4ctl start` to build it again.")


def model_failure(launch: LaunchSpec, in_detail: bool = True) -> Failure | None:
    """The detail changes with each second of a download, so a start that is tried again leaves it out."""
    model, setting = launch.flags.model, launch.model_setting
    with suppress(OSError):
        status = model.stat()
        if launch.weights:
            problem = _model_problem(model, status.st_ino, status.st_size, status.st_ctime_ns)
            if not problem:
                return None
            hint = f"Let its download finish, download it again, or {_name_another_model(setting)}."
            reason = problem.message.removesuffix(".")
            if isinstance(problem, TruncatedModel) and not in_detail:
                reason = f"{model} is truncated"
            return Failure(Cause.BAD_MODEL, f"the model {reason}", hint, may_clear=True)
    absence = "cannot be read" if os.path.exists(model) else "does not exist"
    hint = f"Put it there, or {_name_another_model(setting)}."
    return model_refusal(model, setting) or Failure(Cause.MISSING_MODEL, f"the model {model} {absence}", hint)


def _name_another_model(setting: str) -> str:
    return f"run `ds4ctl config set {shlex.quote(setting)} FILE`"


def model_refusal(model: Path, setting: str = "server.model") -> Failure | None:
    """Whether the system refuses this process the model. A service may be refused what a terminal is not."""
    if error := _refusal(model):
        hint = privacy_hint(error) or f"Correct its permissions, or {_name_another_model(setting)}."
        return Failure(Cause.MISSING_MODEL, f"the model {model} cannot be read: {error.strerror}", hint)
    return None


def cache_refusal(folder: Path) -> Failure | None:
    """Whether macOS's privacy settings keep this process out, which a folder's permissions do not show."""
    error = _refusal(folder) or _refusal(_nearest(folder))
    if error and (hint := privacy_hint(error)):
        reason = f"the cache directory {folder} cannot be opened: {error.strerror}"
        return Failure(Cause.CACHE_UNUSABLE, reason, hint)
    return None


def _refusal(path: Path) -> PermissionError | None:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error if isinstance(error, PermissionError) else None
    return None


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


@lru_cache(maxsize=4)
def _model_problem(model: Path, *_state_of_file: int) -> BadInput | None:
    problem = find_model_problem(model)
    if isinstance(problem, UnreadableModel):
        # A read error may pass with no change to the file, so it must not be remembered.
        raise OSError(problem.message)
    return problem


def cache_failure(folder: Path | None) -> Failure | None:
    """The server would run on without a cache, and hardly say so. A full disk is an alert, not this."""
    if not folder:
        return None
    if refusal := cache_refusal(folder):
        return refusal
    # The server creates whatever is missing.
    nearest = _nearest(folder)
    if not os.path.exists(nearest):
        problem = "is a link to nothing"
    elif not os.path.isdir(nearest):
        problem = "is not a folder"
    elif not os.access(nearest, os.W_OK | os.X_OK):
        problem = "is not writable"
    elif nearest == folder and not os.access(folder, os.R_OK):
        problem = "cannot be listed"
    else:
        return None
    where = "" if nearest == folder else f"cannot be created: {nearest} "
    hint = "Mount its disk or correct its permissions, or run `ds4ctl config set cache.dir DIR`."
    return Failure(Cause.CACHE_UNUSABLE, f"the cache directory {folder} {where}{problem}", hint)


def lock_failure(path: Path, own_pid: int | None = None) -> Failure | None:
    """The file outlives its owner, so only trying the lock tells. It is never created or deleted here."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    except FileNotFoundError:
        if os.access(path.parent, os.W_OK | os.X_OK):
            return None
        hint = "Create that folder, or correct DS4_LOCK_FILE."
        reason = f"the lock file {path} cannot be created, since its folder is missing or not writable"
        return Failure(Cause.LOCK_HELD, reason, hint)
    except OSError as error:
        hint = "If another user left it, have them remove it."
        return Failure(Cause.LOCK_HELD, f"the lock file {path} cannot be opened: {error.strerror}", hint)
    try:
        if take_lock(descriptor):
            return None
        owner = os.read(descriptor, 16).strip()
        if owner.isdigit() and int(owner) == own_pid:
            return None
        holder = _describe(int(owner) if owner.isdigit() else None)
        hint = "Only one ds4 program may load a model at a time, so stop that one."
        return Failure(Cause.LOCK_HELD, f"the ds4 lock {path} is held by {holder}", hint)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def port_failure(host: str, port: int, only_address: bool = False) -> Failure | None:
    """`only_address` is for a port that the running server holds."""
    error = _bind_error(host, 0 if only_address else port)
    if not error and not only_address and sys.platform == "darwin":
        # macOS lets the wildcard and a specific address share a port, and the specific one gets the clients.
        clash = _bind_error("127.0.0.1" if host == "0.0.0.0" else "0.0.0.0", port)
        error = clash if clash and clash.errno == errno.EADDRINUSE else None
    if not error:
        return None
    if error.errno == errno.EADDRINUSE:
        reason = f"port {port} is in use by {_describe(_listener(port, time.monotonic() // 60))}"
        return Failure(
            Cause.PORT_TAKEN, reason, "Stop that program, or run `ds4ctl config set server.port N`."
        )
    # An address can be missing for a while after boot.
    reason = f"cannot listen on {host} port {port}: {error.strerror}"
    return Failure(Cause.PORT_TAKEN, reason, "Check server.host and server.port.")


def _bind_error(host: str, port: int) -> OSError | None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            return error
    return None


@lru_cache(maxsize=1)
def _listener(port: int, _period: float) -> int | None:
    """Searching every process is slow, and a blocked start asks every second, so an answer lasts a period."""
    return next((pid for pid in attempt(psutil.pids) or () if _listens(pid, port)), None)


def _listens(pid: int, port: int) -> bool | None:
    """None if the system will not say."""
    sockets = attempt(lambda: psutil.Process(pid).net_connections("tcp"))
    if sockets is None:
        return None
    return any(
        each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port for each in sockets
    )


def _describe(pid: int | None) -> str:
    if not pid:
        return "another process"
    name = attempt(lambda: psutil.Process(pid).name())
    return f"{name} (pid {pid})" if name else f"pid {pid}"
