"""What `pin`, `update` and `build` ask for and report, the same with a daemon and without."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from ds4ctl.daemon.provision import Prepared, Provisioner


def preparation(command: str, ref: str | None) -> Callable[[Provisioner], Prepared]:
    if command == "pin":
        return lambda provisioner: provisioner.for_pin(ref or "")
    return Provisioner.for_update if command == "update" else Provisioner.for_build


def describe_prepared(prepared: Prepared, serving: bool) -> dict[str, Any]:
    return {
        "commit": prepared.commit,
        "subject": prepared.build.subject,
        "mode": prepared.mode,
        "backend": prepared.build.backend,
        "built": prepared.built,
        "serving": serving,
        "warning": prepared.warning,
    }


def list_new_commits(provisioner: Provisioner) -> dict[str, Any]:
    return asdict(provisioner.check_update())
