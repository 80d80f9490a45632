"""Arguments that a build has served with, for when it refuses the configured `server.args`."""

from ds4ctl.build.history import BuildHistory
from ds4ctl.build.store import Build
from ds4ctl.daemon.node import Node
from ds4ctl.ds4.failures import Failure
from ds4ctl.server.preflight import flag_failure

Args = tuple[str, ...]


class WorkingArgs:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._replacements: dict[tuple[str, Args], Args] = {}
        """Maps a build's id and the arguments that it refuses to those that it last served with."""

    def replacement_for(self, build: Build) -> Args | None:
        """None unless `review` has found that the build refuses the configured arguments."""
        return self._replacements.get((build.id, self._node.config.server.args))

    async def review(self, build: Build) -> Failure | None:
        """Returns the build's refusal of the configured arguments, if others are known to work."""
        node, config = self._node, self._node.config
        known = BuildHistory.read(node.home.build_history).args.get(build.id)
        if known is None and (launch := node.supervisor.launch) and launch.build.id == build.id:
            known = launch.settings["server.args"]
        if known is None or known == config.server.args:
            return None
        refusal = await node.on_disk(flag_failure, await node.plan_launch(config, build))
        if refusal:
            self._replacements[build.id, config.server.args] = known
        return refusal
