"""Which checkpoints a change of settings or build would put out of the server's reach."""

from dataclasses import dataclass

from ds4ctl.cache.index import DirectoryIndex
from ds4ctl.server.cache_record import read_record
from ds4ctl.server.home_identity import is_same_folder
from ds4ctl.server.launch import LaunchSpec
from ds4ctl.units import counted, format_size


@dataclass(frozen=True)
class Loss:
    message: str
    leads_to_deletion: bool
    """False if the checkpoints stay in a folder of their own, and are warm when the change is undone."""


def find_loss(last: LaunchSpec, wanted: LaunchSpec) -> Loss | None:
    """It blocks."""
    before, after = last.flags, wanted.flags
    if not (before.cache_dir and after.cache_dir and wanted.cache_contents):
        return None
    record = read_record(before.cache_dir)
    held = record.contents if record else last.cache_contents
    other = held.difference(wanted.cache_contents) if held else None
    stays = not other and is_same_folder(before.cache_dir, after.cache_dir)
    if stays and after.ctx >= before.ctx and after.min_tokens <= before.min_tokens:
        return None
    index = DirectoryIndex(before.cache_dir)
    index.rescan()
    sizes = [
        file.size
        for file in index.files.values()
        if file.valid and file.header and not file.is_agents
        if file.header.ctx_size <= before.ctx and file.header.tokens >= before.min_tokens
        if not stays or file.header.ctx_size > after.ctx or file.header.tokens < after.min_tokens
    ]
    if not sizes:
        return None
    lost = f"This makes {counted(len(sizes), 'checkpoint')} ({format_size(sum(sizes))}) unusable"
    if not stays:
        why = f"made with {other}" if other else "in another cache.dir"
        return Loss(f"{lost}, as {why}. Nothing is deleted, so going back finds the cache warm.", False)
    if after.ctx < before.ctx:
        why = f"the server loads none that was made with a context above {after.ctx:,}"
    else:
        why = f"the server loads none of fewer than {after.min_tokens:,} tokens"
    return Loss(f"{lost}: {why}. They are deleted when the cache needs room.", True)
