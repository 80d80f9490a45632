"""The `status` document."""

import os
from typing import Any

from ds4ctl import __version__
from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates.updater import Updater
from ds4ctl.pin.mode import read_source_spec
from ds4ctl.server.launch import configured_flags


def describe_node(node: Node, updater: Updater, host: dict[str, Any]) -> dict[str, Any]:
    problems = (*node.warnings.values(), node.record.problem, node.recorded.problem)
    return {
        "daemon": {
            "pid": os.getpid(),
            "version": __version__,
            "started_at": node.started_at,
            "activity": updater.build_worker.activity,
        },
        "server": _server(node, updater),
        "pin": _pin(node, updater),
        **node.recorded.view,
        "host": host,
        "findings": node.findings.view(),
        "warnings": list(dict.fromkeys(filter(None, problems))),
    }


def _server(node: Node, updater: Updater) -> dict[str, Any]:
    phase, process, launch = node.phase, node.supervisor.process, node.supervisor.launch
    build = launch.build if launch else node.build
    failure = phase.failure if phase.state in (State.FAILED, State.BACKOFF) else None
    return {
        "state": phase.state,
        "reason": phase.reason,
        "since": phase.since,
        "pid": process and process.pid,
        "started_at": node.record.run and node.record.run.started_at,
        "url": (launch.flags if launch else configured_flags(node.config, node.home.state)).url,
        "commit": build and build.commit,
        "backend": build and build.backend,
        "restarts": phase.restarts,
        "healthy": phase.state == State.SERVING and not (node.unhealthy or node.fault),
        "pending": updater.pending.names,
        "failure": failure and {"cause": failure.cause, "hint": failure.hint, "log": failure.log},
    }


def _pin(node: Node, updater: Updater) -> dict[str, Any]:
    prepared = updater.switch.prepared
    intent = read_source_spec(node.config.source, node.home.checkout, os.environ)
    reasons = (intent.reason, updater.refusal or (prepared and prepared.warning))
    return {
        "commit": prepared.commit if prepared else intent.pin,
        "mode": intent.mode,
        "reason": "\n".join(reason for reason in reasons if reason) or None,
    }
