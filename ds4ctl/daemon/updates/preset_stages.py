"""The work of the update machine's stages for `ds4ctl use`, which keeps the build and changes the preset.

The config is written last. So after a crash in any stage, the next daemon goes back to the old preset.
"""

import asyncio
from collections.abc import Callable

from ds4ctl.config.edit import set_setting
from ds4ctl.daemon.node import Node, evidence
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.state_machine import State
from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.config_loader import ConfigLoader
from ds4ctl.daemon.updates.requests import Request
from ds4ctl.daemon.updates.verification import Outcome, Verification
from ds4ctl.errors import Failed
from ds4ctl.server.cache_dirs import check_takeover
from ds4ctl.server.preflight import model_failure
from ds4ctl.server.presets import require_preset
from ds4ctl.update.provision import PreparedBuild


class PresetStages:
    def __init__(self, node: Node, config: ConfigLoader) -> None:
        self._node, self._config = node, config

    async def build(self, request: Request) -> m.Built:
        node, build = self._node, self._node.build
        assert request.preset
        if not build:
            raise Failed("There is no build to try the preset on.", "Run `ds4ctl start` first.")
        wanted = await node.plan_launch(require_preset(node.config, request.preset))
        if failure := await node.on_disk(model_failure, wanted):
            hint = failure.hint
            if node.config.presets[request.preset].model:
                hint = hint.replace("server.model", f"presets.{request.preset}.model")
            raise Failed(f"The preset {request.preset} would not start: {failure.reason}.", hint)
        await node.on_disk(check_takeover, node.home, wanted, request.confirmed)
        return m.Built(PreparedBuild(build, "pinned", build.commit), fallback=build)

    async def switch(
        self,
        work: m.Work,
        request: Request,
        target: m.Built,
        outcome: Outcome | None,
        on_end: Callable[[Outcome], None],
    ) -> m.Result:
        """The stages that follow the check."""
        if work == m.Work.VERIFY:
            return await self._verify(request, target, on_end)
        if work == m.Work.COMMIT:
            return await self._commit(request, target)
        assert isinstance(outcome, m.NotPassed)
        return await self._roll_back(request, outcome)

    async def _verify(self, request: Request, target: m.Built, on_end: Callable[[Outcome], None]) -> Outcome:
        name = self._label(request.preset)
        verification = Verification(self._node, target.prepared.build, name, on_end)
        return await verification.run(f"to switch to the preset {request.preset}", needs_new_process=True)

    async def _commit(self, request: Request, target: m.Built) -> m.Committed:
        node = self._node
        assert request.preset
        await asyncio.to_thread(set_setting, node.home.config, "server.preset", request.preset)
        await self._config.take_preset(request.preset)
        node.notice(f"Switched to {self._label(request.preset)}.")
        return m.Committed(target.prepared)

    async def _roll_back(self, request: Request, outcome: m.NotPassed) -> m.WorkFailed:
        """The machine has ended the trial already, so the next launch has the config's own preset."""
        node, failure = self._node, outcome.failure
        new, old = self._label(request.preset), self._label(node.config.server.preset)
        if node.saved.wanted and (failure or request.error):
            node.supervisor.dispatch(supervision.Restart(f"to go back from the preset {request.preset}"))
        await node.changes.until(
            lambda: node.server.state not in (State.STARTING, State.STOPPING), node.timings.verify_timeout
        )
        if not failure:
            return m.WorkFailed(Failed(f"The server was stopped before {new} was verified."))
        if node.server.state == State.SERVING:
            result = f"The node is back on {old}."
        else:
            result = f"The config still names {old}, and the server is {node.server.state}."
        node.alert("update-failed", f"The switch to {new} failed ({failure.reason}). {result}")
        message = f"The server did not work with {new}: {failure.reason}{evidence(failure)}"
        # The failure's own hint is about [server], unless the cause lies outside the config.
        advice = failure.hint if failure.is_transient else f"Check [presets.{request.preset}], and try again."
        return m.WorkFailed(Failed(message, f"{result} {advice}"))

    def _label(self, preset: str | None) -> str:
        config = self._node.config
        if preset and preset not in config.presets:
            return f"the preset {preset}"
        file = config.with_preset(preset).server.model.name
        return f"the preset {preset} ({file})" if preset else file
