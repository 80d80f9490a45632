"""Moves the node to a prepared build, so that it ends on that build or on the one before.

The pin is written last. So after a crash at any step, the next daemon goes back to the old build, or if the
pin already names the new one, verifies it again.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ds4ctl.build.book import Book, collect, editing
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.config.load import load_config
from ds4ctl.daemon import machine as m
from ds4ctl.daemon.cache_owner import check_takeover
from ds4ctl.daemon.launch import plan_launch
from ds4ctl.daemon.machine import State
from ds4ctl.daemon.node import Node, evidence
from ds4ctl.daemon.pending import Pending
from ds4ctl.daemon.preflight import flag_obstacle
from ds4ctl.daemon.provision import Prepared, Provisioner
from ds4ctl.daemon.trial import Trial
from ds4ctl.daemon.workshop import Workshop
from ds4ctl.errors import BadInput, Failed, Refused


class Rejected(Failed):
    """The new build is to blame, and the old one is the node's again."""


class Switch:
    def __init__(self, node: Node, workshop: Workshop, pending: Pending) -> None:
        self._node, self._workshop, self._pending = node, workshop, pending
        self.prepared: Prepared | None = None
        """What the node is set to run."""
        self.committed = False
        """From here on, cancelling would leave the switch half done."""

    def last_good(self) -> Build | None:
        home = self._node.home
        return BuildStore(home.builds).get(Book.read(home.build_book).current or "")

    def is_unproven(self, build: Build) -> bool:
        """Whether it has an earlier build to be checked against, and has not been."""
        last_good = self.last_good()
        return bool(last_good and last_good.id != build.id and not build.is_dev)

    async def to(self, prepared: Prepared, reason: str, *, now: bool, confirmed: bool, pinned: bool) -> bool:
        """`pinned` says that the config asks for this build already. True if the server was restarted."""
        node, fallback = self._node, self.last_good()
        if node.phase.has_process or not pinned or confirmed:
            check_takeover(node.home, plan_launch(node.home, node.config, prepared.build), confirmed)
        if prepared.built:
            await self._workshop.do(lambda _locked: self._collect(prepared.build))
        try:
            if not (fallback and node.record.wanted and self.is_unproven(prepared.build)):
                self.committed = True
                await self._settle(prepared, strict=not pinned)
                return False
            await self._try(prepared, fallback, reason, now, pinned)
            return True
        finally:
            self.committed = False

    async def _try(self, prepared: Prepared, fallback: Build, reason: str, now: bool, pinned: bool) -> None:
        node, build = self._node, prepared.build
        running, wanted = node.supervisor.launch, plan_launch(node.home, node.config, build)
        if running and running.build.id != build.id:
            if obstacle := await asyncio.to_thread(flag_obstacle, wanted):
                raise Failed(
                    f"{_name(build)} does not take this node's flags: {obstacle.reason}", obstacle.hint
                )
            self._pending.review(wanted)
            if not now:
                await node.until_idle()
        self.committed = True
        self._pending.forget()
        trial = Trial(node, build, fallback)
        await trial.run(f"to switch to {_name(build)}; {reason}")
        if trial.passed:
            # Before the book, so that a crash in between leads to a second verification and not back.
            await self._settle(prepared, strict=False)
            with editing(node.home.build_book) as book:
                book.promote(build, "verified")
            node.note("notice", message=f"{_name(build)} passed verification.")
        elif trial.blameless and pinned:
            await self._settle(prepared, strict=False)  # It is verified when it does get to start.
        else:
            await self._retreat(trial, build, fallback, pinned)

    async def _retreat(self, trial: Trial, build: Build, fallback: Build, pinned: bool) -> None:
        node, failure = self._node, trial.failure
        node.build, launch = fallback, node.supervisor.launch
        if failure and not trial.blameless:
            with editing(node.home.build_book) as book:
                book.condemn(build, fallback, failure.reason)
        if node.record.wanted and failure and not (launch and launch.build.id == fallback.id):
            node.supervisor.dispatch(m.Restart(f"to go back to {_name(fallback)}"))
        if pinned or node.config.source.pin == build.commit:
            await self._settle(
                await self._workshop.do(partial(Provisioner.for_return_to, build=fallback)), False
            )
        if not failure:
            raise Failed(
                f"The server was stopped before {_name(build)} was verified. The pin has not changed."
            )
        await node.changes.until(lambda: node.phase.state not in (State.STARTING, State.STOPPING))
        what = f"{_name(build)} did not work: {failure.reason}{evidence(failure)}"
        if trial.blameless or node.phase.state in (State.FAILED, State.BACKOFF):
            with editing(node.home.build_book) as book:
                book.acquit(build)
            raise Failed(
                what, f"That is not the build's fault. The pin stays at {_name(fallback)}. {failure.hint}"
            )
        node.alert(
            "update-failed",
            f"{_name(build)} failed verification ({failure.reason}); back on {_name(fallback)}.",
        )
        again = f"`ds4ctl update` skips that commit; `ds4ctl pin {_name(build)}` tries it again."
        raise Rejected(what, f"The node is back on {_name(fallback)}. {again}")

    async def _settle(self, prepared: Prepared, strict: bool) -> None:
        """Unless `strict`, a checkout or a config that cannot follow the build is only a warning."""
        node = self._node

        def settle(provisioner: Provisioner) -> Prepared:
            try:
                provisioner.settle(prepared)
            except Failed as error:
                if strict:
                    raise
                if isinstance(error, Refused):
                    with suppress(Failed):
                        provisioner.settle(replace(prepared, moves=False))
                warnings = (prepared.warning, f"Serving the pin, built apart from the checkout. {error}")
                return replace(prepared, warning="\n".join(filter(None, warnings)))
            return prepared

        self.prepared = (
            await self._workshop.do(settle, cancellable=False) if prepared.changes_pin else prepared
        )
        node.build = prepared.build
        # The pin that was just written, and no edit that has not been reloaded.
        with suppress(BadInput):
            pin = load_config(node.home.config).source.pin if prepared.writes_pin else node.config.source.pin
            node.config = replace(node.config, source=replace(node.config.source, pin=pin))

    def _collect(self, new: Build) -> None:
        node = self._node
        running = node.record.launch and node.record.launch.build
        in_use = {build.id for build in (new, node.build, running) if build}
        with editing(node.home.build_book) as book:
            collect(BuildStore(node.home.builds), book, in_use)


def _name(build: Build) -> str:
    return (build.commit or build.id)[:10]
