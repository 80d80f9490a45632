"""Brings up to date what an earlier release stored, or what was stored before the home moved.

The database has its own migrations, in ledger/schema.py. The other files read as they are.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4ctl.build.store import BuildStore
from ds4ctl.config.settings import Config
from ds4ctl.home import Home
from ds4ctl.server.cache_dirs import CacheOwnership, alone_in, hide_checkpoints, hide_trace
from ds4ctl.server.cache_mounts import remember_mount
from ds4ctl.server.cache_record import Contents, write_record
from ds4ctl.server.last_good_config import read_copy
from ds4ctl.server.launch import NOT_WHOLE, LaunchSpec, tensors_of, weights_of
from ds4ctl.server.setup import Setup, Trials
from ds4ctl.server.state_file import SavedState, last_good_build


def known_trials(home: Home, config: Config, saved: SavedState) -> Trials:
    """Releases before 0.3.0 kept no setup that worked, but a last good build and a last good config."""
    trials, launch, store = saved.trials, saved.launch, BuildStore(home.builds)
    if worked := trials.worked:
        build = store.get(worked.build.id) if worked.build.is_kept else worked.build
        return replace(trials, worked=replace(worked, build=build) if build else None)
    if build := last_good_build(home):
        is_open = bool(launch and launch.build.is_kept and launch.build.id != build.id)
        return Trials(Setup.of(read_copy(home) or config, build), is_open=is_open)
    return trials


def record_known_caches(home: Home, last: LaunchSpec, presets: Iterable[Path] = ()) -> None:
    """Writes the records that 0.1.0 did not, and the new place of a moved home. Checkpoints become private.

    0.1.0 kept one cache for all settings, so each is taken to be for those of the last launch. 0.2.0 did
    not record tensors, so those are taken from the last model, or else from the first of `presets` that fits.
    """
    ownership, directory = CacheOwnership(home), last.flags.cache_dir
    folders = ownership.folders()
    hide_trace(last)
    for folder in ownership.named_directories() | ({directory} if directory else set()):
        hide_checkpoints(folder)
    if directory and (record := ownership.record_of(directory)) and ownership.is_own(directory, record):
        folders.append((directory, record))
        if os.path.isdir(directory):
            remember_mount(home, directory)
    unknown = {record.contents.weights for _, record in folders if not record.contents.tensors}
    tensors: dict[str, str] = {}
    for model in (last.flags.model, *presets):
        weights = (weights_of(model) or "")[:16] if unknown else ""
        if weights in unknown and (found := tensors_of(model)) != NOT_WHOLE:
            tensors[weights] = found
            unknown.remove(weights)
    for folder, record in folders:
        old = record.contents
        settings = last.state_settings if old.settings is None else old.settings
        contents = Contents(old.weights, old.payload_abi, settings, old.tensors or tensors.get(old.weights))
        with alone_in(folder) as is_alone, suppress(OSError):
            # If this call has timed out, a start may have claimed the folder since.
            if is_alone and ownership.record_of(folder) == record:
                write_record(folder, ownership.new_record(contents))
