"""Carries out the update machine's decisions, and tells each client how its request ended."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable

from ds4ctl.daemon.node import Node
from ds4ctl.daemon.supervision import state_machine as supervision
from ds4ctl.daemon.supervision.state_machine import SupervisorState
from ds4ctl.daemon.tasks import start_task
from ds4ctl.daemon.updates import messages as m
from ds4ctl.daemon.updates.build_worker import BuildWorker
from ds4ctl.daemon.updates.config_loader import ConfigLoader
from ds4ctl.daemon.updates.messages import Work
from ds4ctl.daemon.updates.preset_stages import PresetStages
from ds4ctl.daemon.updates.requests import Kind, Request
from ds4ctl.daemon.updates.stages import Stages, needs_verification
from ds4ctl.daemon.updates.state_machine import Stage, UpdateState, step
from ds4ctl.daemon.updates.verification import Outcome
from ds4ctl.daemon.updates.working_args import WorkingArgs
from ds4ctl.ds4.failures import Cause, Failure
from ds4ctl.errors import Failed
from ds4ctl.server.home_identity import moved_away
from ds4ctl.server.presets import preset_of
from ds4ctl.server.stop_check import WouldNotStart
from ds4ctl.update.current_build import last_good_build
from ds4ctl.update.patch_set import PatchChange
from ds4ctl.update.provision import PreparedBuild
from ds4ctl.update.request import UpdateRequest

log = logging.getLogger(__name__)


class Updater:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.state = UpdateState(selected=node.build)
        self.build_worker = BuildWorker(node)
        self._config, self._args = ConfigLoader(node), WorkingArgs(node)
        self._stages = Stages(node, self.build_worker, self._config, self._args)
        self._preset_stages = PresetStages(node, self._config)
        self._ids = itertools.count(1)
        self._work: asyncio.Task[None] | None = None
        self._builds: dict[int, asyncio.Task[m.Result]] = {}
        """Each request's build, by its id. A build goes on while a restart takes the request's turn."""
        self._answers: dict[int, asyncio.Future[Failed | None]] = {}
        self._recording: asyncio.Task[None] | None = None
        self._runs_unverified = False
        """Whether the server was adopted or launched on a build that has yet to be verified."""
        self._adopted_other_preset = False
        """Whether the adopted server may be the trial of a `use` whose daemon died."""
        node.on_input.add(self._on_transition)

    def why_unavailable(self) -> str | None:
        """Why a server that is running should be sent no new request."""
        if self.state.is_draining:
            return "draining: it restarts once it is idle"
        return self._why_unverified()

    def _why_unverified(self) -> str | None:
        if reason := self.state.unverified_reason:
            return reason
        is_switching = self.state.stage == Stage.COMMITTING and self.state.outcome
        if self._runs_unverified or is_switching:
            return "the new build is being verified"
        return "the config names another preset" if self._adopted_other_preset else None

    def begin(self, reason: str) -> None:
        self._submit(Kind.DAEMON_START, reason)

    async def reload(self) -> None:
        pending = await self._load_config()
        self._submit(Kind.RELOAD, "the config was reloaded", pending=pending)

    async def start(self, restart: bool, confirmed: bool, when_idle: bool = False) -> None:
        """The operator's `start` or `restart`. It returns once the server answers."""
        pending = await self._load_config(confirmed)
        self._node.saved.set_wanted(True)
        kind, verb = (Kind.RESTART, "restarted") if restart else (Kind.START, "started")
        now = restart and not when_idle
        id = self._submit(kind, f"{verb} by the operator", now=now, confirmed=confirmed, pending=pending)
        if (error := await self._until_applied(id)) and restart:
            raise error
        await self._until_serving()

    async def until_started(self) -> None:
        """Waits for the start that a new daemon makes by itself."""
        for id in [
            id for request in self.state.requests if not request.kind.is_command for id in request.waiters
        ]:
            await self._until_applied(id)
        await self._until_serving()

    async def change(self, command: UpdateRequest) -> PreparedBuild:
        """If the client hangs up, this is called off, unless the server has been stopped for it already."""
        await self._load_config(command.yes, for_new_build=True)
        kind = Kind(command.command)
        id = self._submit(
            kind,
            f"`ds4ctl {kind}`",
            ref=command.ref,
            patches=command.patches,
            now=command.now,
            confirmed=command.yes,
        )
        await self._until_command_ends(id)
        assert self.state.committed
        return self.state.committed

    async def use(self, preset: str, now: bool, confirmed: bool) -> None:
        await self._load_config(confirmed)
        await self._until_command_ends(
            self._submit(Kind.USE, "`ds4ctl use`", preset=preset, now=now, confirmed=confirmed)
        )

    async def _until_command_ends(self, id: int) -> None:
        if any(request.id == id for request in self.state.queue):
            self._node.report("Waiting for the update that is under way")
        try:
            error = await asyncio.shield(self._answers[id])
        except asyncio.CancelledError:
            self._dispatch(m.Withdrawn(id))
            raise
        if error:
            raise error
        if self._node.saved.wanted:
            await self._until_serving()

    def call_off_starts(self) -> None:
        self._dispatch(m.Stopped())

    def close(self) -> None:
        self._dispatch(m.Closed())

    def require_open(self) -> None:
        if self.state.is_closed:
            raise Failed("The daemon is shutting down.", "Run `ds4ctl up` once it has.")

    async def _load_config(self, confirmed: bool = False, for_new_build: bool = False) -> tuple[str, ...]:
        self.require_open()
        if error := moved_away(self._node.home):
            raise error
        pending = await self._config.reload(confirmed, for_new_build)
        self.require_open()
        return pending

    def _submit(
        self,
        kind: Kind,
        reason: str,
        *,
        ref: str | None = None,
        patches: PatchChange | None = None,
        preset: str | None = None,
        now: bool = False,
        confirmed: bool = False,
        pending: tuple[str, ...] = (),
    ) -> int:
        id, config = next(self._ids), self._node.config
        self._answers[id] = asyncio.get_running_loop().create_future()
        request = Request(
            id,
            kind,
            reason,
            waiters=(id,),
            ref=ref,
            patches=patches,
            preset=preset,
            now=now,
            restarts=kind == Kind.RESTART,
            wakes=kind in (Kind.START, Kind.RESTART),
            confirmed=confirmed,
            build_settings=(config.source, config.build, config.server.env, config.server.binary),
            pending=pending,
        )
        self._dispatch(m.Submitted(request))
        return id

    async def _until_applied(self, id: int) -> Failed | None:
        """Waits for a request's answer, but not for a server in use to become idle for new settings."""
        node, answer = self._node, self._answers.get(id)

        def waits_with_settings() -> bool:
            state = self.state
            return state.stage == Stage.WAITING_FOR_IDLE and not (state.target or state.requests[0].restarts)

        while answer and not answer.done():
            await node.changes.until(lambda: answer.done() or waits_with_settings())
            await node.changes.until(
                lambda: not waits_with_settings() or node.index.requests, node.timings.idle + 1
            )
            if waits_with_settings() and not answer.done():
                return None
        return answer.result() if answer else None

    async def _until_serving(self) -> None:
        await self._node.until_serving()
        await self._until_recorded()

    async def _until_recorded(self) -> None:
        if self._recording:
            await asyncio.wait([self._recording])

    def _on_transition(self, given: supervision.Input, _before: SupervisorState) -> None:
        if isinstance(given, supervision.Ready) and (launch := self._node.supervisor.launch):
            self._recording = start_task(self._stages.record_serving(launch))
        elif isinstance(given, supervision.Launched):
            self._node.warn("restart-blocked", None)
            if self.state.owes_verification:
                self._runs_unverified = True
                self._submit(Kind.RELOAD, "the pin has changed")
        elif isinstance(given, supervision.Adopted) and (launch := self._node.supervisor.launch):
            self._runs_unverified = needs_verification(launch.build, last_good_build(self._node.home))
            config = self._node.config
            self._adopted_other_preset = preset_of(launch, config) != config.server.preset

    def _dispatch(self, given: m.Input) -> None:
        self.state, actions = step(self.state, given)
        self._select_build()
        live = {request.id for request in self.state.requests if request.kind != Kind.APPLY}
        for id in self._builds.keys() - live:
            self._builds.pop(id).cancel()
        if isinstance(given, m.Checked):
            self._node.warn("restart-blocked", None)
        for action in actions:
            self._carry_out(action)
        if isinstance(given, m.Passed) or self.state.stage == Stage.IDLE:
            self._runs_unverified = self._adopted_other_preset = False
        self._node.proxy.note_unverified(self._why_unverified() is not None)
        self._node.hold(self, self.why_unavailable())
        self._node.changes.announce()

    def _select_build(self) -> None:
        if not (build := self.state.selected):
            return
        args, warning = self._args.replacement_for(build), None
        self._node.select_build(build, args, self.state.trial_preset)
        if args is not None:
            warning = (
                f"{build.name} does not take the edited server.args, and runs with those that worked. "
                "Correct the config, and reload it."
            )
        self._node.warn("args-refused", warning)

    def _carry_out(self, action: m.Action) -> None:
        node = self._node
        has_server = node.server.has_process or node.server.is_asleep
        match action:
            case Work():
                self._begin_work(action)
            case m.Launch(reason, restarts):
                node.supervisor.dispatch(
                    supervision.Restart(reason) if restarts else supervision.Start(reason)
                )
            case m.ReportBlocked(error) if has_server:
                node.warn("restart-blocked", f"{error} Then run `ds4ctl restart`.")
            case m.FailStart(error) if has_server:
                node.report(f"Keeping the build that last ran. {error}")
            case m.FailStart(error) | m.ReportBlocked(error) if node.saved.wanted:
                failure = Failure(Cause.BAD_BUILD, error.message, error.hint)
                node.supervisor.dispatch(supervision.Prepare(error.message))
                node.supervisor.dispatch(
                    supervision.Blocked(error.failure if isinstance(error, WouldNotStart) else failure)
                )
            case m.Answer(waiters, error):
                for id in waiters:
                    self._answers.pop(id).set_result(error)

    def _begin_work(self, work: Work) -> None:
        node, state = self._node, self.state
        if self._work:
            self._work.cancel()
        self._work = None
        if work == Work.NONE or not (request := state.active):
            return
        if work == Work.BUILD and request.id not in self._builds:
            self._builds[request.id] = start_task(_result_of(self._build(request)))
            starts = request.wakes if node.server.is_asleep else not request.kind.is_command
            if starts and node.saved.wanted and not node.server.has_process:
                node.supervisor.dispatch(supervision.Prepare(f"preparing the build; {request.reason}"))
        self._work = start_task(self._do_work(work, request, state))

    async def _build(self, request: Request) -> m.Built:
        await self._until_recorded()
        return await (self._preset_stages if request.kind == Kind.USE else self._stages).build(request)

    async def _do_work(self, work: Work, request: Request, state: UpdateState) -> None:
        task = asyncio.current_task()

        def report(result: m.Result) -> None:
            if self._work is task:
                self._dispatch(result)

        report(await _result_of(self._stage_work(work, request, state, report)))

    def _stage_work(
        self, work: Work, request: Request, state: UpdateState, report: Callable[[Outcome], None]
    ) -> Awaitable[m.Result]:
        stages, target, outcome = self._stages, state.target, state.outcome
        if work == Work.BUILD:
            return asyncio.shield(self._builds[request.id])
        if work == Work.CHECK:
            return stages.check(request, target, self._select_build)
        if work == Work.WAIT_FOR_IDLE:
            return stages.wait_for_idle()
        assert target
        if request.kind == Kind.USE:
            return self._preset_stages.switch(work, request, target, outcome, report)
        if work == Work.VERIFY:
            return stages.verify(request, target, outcome is not None, report)
        if work == Work.COMMIT:
            return stages.commit(request, target, outcome)
        assert isinstance(outcome, m.NotPassed)
        return stages.roll_back(request, target, outcome)


async def _result_of(work: Awaitable[m.Result]) -> m.Result:
    """Every error becomes a result, so that the machine never stays in a stage whose work has died."""
    try:
        return await work
    except Failed as error:
        return m.WorkFailed(error)
    except Exception as error:
        log.exception("an update's work failed")
        return m.WorkFailed(
            Failed(f"Cannot prepare the server: {error!r}.", "The daemon's log has the details.")
        )
