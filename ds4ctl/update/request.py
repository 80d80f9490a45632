"""What `pin`, `update`, `rollback`, `build` and `patch` do, the same with a daemon and without."""

import os
import shlex
from dataclasses import replace

from ds4ctl.build.history import BuildHistory, edit_history, remove_old_builds
from ds4ctl.build.store import BuildStore
from ds4ctl.config.settings import Config
from ds4ctl.control.messages import Change
from ds4ctl.errors import Failed
from ds4ctl.home import Home
from ds4ctl.job import Job
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.state_file import SavedState
from ds4ctl.update.patch_set import PatchChange
from ds4ctl.update.prepared import PreparedBuild
from ds4ctl.update.provision import Provisioner


def prepare_change(change: Change, provisioner: Provisioner, home: Home) -> PreparedBuild:
    history = BuildHistory.read(home.build_history)
    if change.command == "pin":
        return provisioner.for_pin(change.ref or "")
    if change.command == "update":
        return provisioner.for_update(history.bad)
    if change.command == "patch":
        return provisioner.for_patches(PatchChange(change.add, change.remove))
    if change.command == "build":
        return provisioner.for_build()
    store = BuildStore(home.builds)
    current, previous = store.get(history.current or ""), store.get(history.previous or "")
    # A pin that has yet to run is what there is to take back.
    target = current if current and provisioner.asks_for_other_than(current) else previous
    if not target:
        raise Failed("There is no earlier build to go back to.", "`ds4ctl pin REF` builds any commit.")
    prepared = provisioner.for_rollback(target)
    # Another rollback cannot restore patches that never ran, so the operator is told how to.
    if target is current and (dropped := provisioner.patches_missing_from(target)):
        note = f"This drops patches. `ds4ctl patch add {shlex.join(dropped)}` brings them back."
        return replace(prepared, notes=(*prepared.notes, note))
    return prepared


def change_offline(change: Change, home: Home, config: Config, job: Job) -> PreparedBuild:
    """The next start verifies the result."""
    saved = SavedState.load(home.record)
    with Provisioner(home, config, os.environ, job, beside_server=saved.run is not None) as provisioner:
        prepared = prepare_change(change, provisioner, home)
        check_takeover(home, plan_launch(home, config, prepared.build), change.yes)
        provisioner.commit_pin(prepared)
        with edit_history(home.build_history) as history:
            if history.verdicts.get(prepared.build.id) == "bad":
                history.clear_verdict(prepared.build)
            if change.command == "rollback":
                # With a dirty tree the next start serves the last good build, so that must be this one.
                confirmed = history.confirmed
                history.promote(prepared.build, "served")
                history.confirmed = confirmed
        in_use = {prepared.build.id, *([saved.launch.build.id] if saved.launch else [])}
        remove_old_builds(BuildStore(home.builds), home.build_history, in_use)
    return prepared
