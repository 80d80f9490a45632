"""The one decision whether a running server may be stopped, so that another can start in its place."""

import os

from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.server import preflight
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.cache_mounts import unmounted_failure
from ds4ctl.server.launch import LaunchSpec, missing_input
from ds4ctl.server.launch_warnings import family_advice, not_a_model


class WouldNotStart(Failed):
    def __init__(self, failure: Failure, message: str, hint: str) -> None:
        super().__init__(message, hint)
        self.failure = failure


def check_may_stop(
    home: Home,
    running: LaunchSpec,
    wanted: LaunchSpec,
    confirmed: bool,
    proxy_port: int | None,
    ask_build: bool = True,
) -> None:
    """Raises if anything that can be known now would keep `wanted` from starting. It blocks.

    The error is `Refused` for a cache directory that is somebody else's, and else `WouldNotStart`.
    `proxy_port` is the port that this node's proxy holds.
    `ask_build` is false when the flags may be meant for a build that has yet to be compiled.
    """
    failure = preflight.build_failure(wanted) or preflight.model_failure(wanted)
    if not failure and wanted.weights != running.weights and (wrong_file := not_a_model(wanted)):
        failure = Failure(Cause.BAD_MODEL, wrong_file.problem, wrong_file.hint)
    # A later build may accept more, so a start with no server to lose is left to try.
    if not failure and (refusal := family_advice(wanted)) and refusal != family_advice(running):
        hint = "Change that setting. If this build does accept it, run `ds4ctl stop` first."
        failure = Failure(Cause.REFUSED, refusal.problem, hint)
    # The running server holds its own lock and port, and releases them as it exits.
    if wanted.lock_file != running.lock_file or not os.path.exists(wanted.lock_file):
        failure = failure or preflight.lock_failure(wanted.lock_file)
    flags = wanted.flags
    if not (flags.is_worker or wanted.is_proxied):
        holds_port = flags.port == running.flags.port and not running.flags.is_worker
        failure = failure or preflight.port_failure(
            flags.host, flags.port, only_address=holds_port or flags.port == proxy_port
        )
    if not flags.is_worker:
        failure = (
            failure or preflight.cache_failure(flags.cache_dir) or unmounted_failure(home, flags.cache_dir)
        )
    # Even the running program may not start again, since a system upgrade can remove its libraries.
    if ask_build:
        failure = failure or preflight.program_failure(wanted)
    if not failure and (missing := missing_input(wanted.args, wanted.build.dir)):
        failure = Failure(Cause.MISSING_MODEL, missing, "Put it there, or correct server.args.")
    if failure:
        message = f"The server keeps running, since the next one would not start: {failure.reason}."
        raise WouldNotStart(failure, message, failure.hint)
    check_takeover(home, wanted, confirmed, is_imminent=True)
