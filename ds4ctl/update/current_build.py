"""Which build runs on a node, or would run if it were started, read from the home alone."""

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.home import Home
from ds4ctl.server.process import ServerProcess
from ds4ctl.server.state_file import SavedState


def last_good_build(home: Home) -> Build | None:
    """The build that last proved itself, and that a failed update goes back to."""
    return BuildStore(home.builds).get(BuildHistory.read(home.build_history).current or "")


def build_that_would_run(home: Home, saved: SavedState) -> Build | None:
    """The running build, or else the last good one, the last one launched or the newest, in that order."""
    last_launched = saved.launch.build if saved.launch else None
    if last_launched and saved.run and ServerProcess.find(saved.run.identity):
        return last_launched
    return last_good_build(home) or last_launched or next(iter(BuildStore(home.builds).all()), None)
