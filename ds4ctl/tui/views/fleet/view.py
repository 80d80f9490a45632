"""Every node at a glance. Each node has its own worker, so a silent node does not delay the others."""

import asyncio
from collections import Counter
from typing import ClassVar

from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from ds4ctl.fleet.node_status import NodeStatus, differing_pins
from ds4ctl.fleet.peers import LOCAL
from ds4ctl.fleet.poll import ask_node, pending_status
from ds4ctl.fleet.remote import NodeFailed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import SessionChanged
from ds4ctl.tui.views.command_view import CommandView
from ds4ctl.tui.views.fleet import wording as say
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Lines, Prose
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import WARN, facts, fields, words
from ds4ctl.units import counted

_ASK_EVERY_SECONDS = 5


class FleetView(CommandView):
    NAME = "Fleet"
    LAYOUTS: ClassVar = {"roomy": (160, 0)}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("u", "update", "Update all", tooltip="ds4ctl fleet update"),
        Binding("x", "cancel", "Cancel", tooltip="Ctrl-C to the running update"),
    ]
    FILTER_HINT = "name, state, pin or finding"
    CHANGING_ACTIONS = frozenset({"update"})

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._others = {name: pending_status(name, settings) for name, settings in session.nodes.items()}
        self._usual_pin: str | None = None
        columns: list[Column[NodeStatus]] = [
            Column("Node", min(max(map(len, [LOCAL, *self._others])), 16), lambda node: node.name),
            Column("State", 13, say.state),
            Column("  Pin", 12, lambda node: say.pin(node, self._usual_pin)),
            Column("Cache", 21, say.cache),
            Column("Hit rate", 8, lambda node: node.hit_rate, right=True, min_table_width=100),
            Column("Findings", None, say.findings),
        ]
        self.nodes = Table(columns, key=lambda node: node.name, id="fleet-nodes")
        self.nodes.styles.height, self.nodes.styles.max_height = len(self._others) + 4, "50%"
        self._pins = Prose(id="fleet-pins")
        self._node = Prose(id="fleet-node", classes="panel")
        self._groups = Lines("vLLM group coverage", id="fleet-groups", classes="panel")

    def compose(self) -> ComposeResult:
        self.nodes.border_title = "Nodes"
        yield self.nodes
        yield self._pins
        yield Container(self._node, self._groups, id="fleet-lower")
        yield self.output

    @property
    def selected_node(self) -> str | None:
        return self.nodes.current.name if self.nodes.current else None

    def watch_is_current(self, is_current: bool) -> None:
        if is_current:
            for name in self._others:
                self._poll(name)
        else:
            self.workers.cancel_group(self, "asking")

    def watch_filter(self) -> None:
        self._draw()

    @work(group="asking")
    async def _poll(self, name: str) -> None:
        assert self.session.feed.home
        while True:
            self._others[name] = await ask_node(self.session.feed.home, name, self.session.nodes[name])
            self._draw()
            await asyncio.sleep(_ASK_EVERY_SECONDS)

    def _local(self) -> NodeStatus:
        if outage := self.session.outage:
            return NodeStatus(LOCAL, error=NodeFailed("no-daemon", outage.message, outage.hint))
        return NodeStatus(LOCAL, status=self.session.status)

    @on(SessionChanged)
    def _draw(self) -> None:
        everyone = [self._local(), *self._others.values()]
        pins = Counter(node.commit for node in everyone if node.commit)
        self._usual_pin = pins.most_common(1)[0][0] if pins else None
        wanted = self.filter.lower().split()
        shown = [
            node
            for node in everyone
            if all(word in facts(node.name, node.state, node.pin, node.findings).lower() for word in wanted)
        ]
        self.nodes.show(shown, "No node matches. Escape clears the filter.")
        working = sum(node.state in ("serving", "sleeping", "connected") for node in everyone)
        if self.nodes.border_subtitle != (count := f"{working} of {counted(len(everyone), 'node')} up"):
            self.nodes.border_subtitle = count
        difference = differing_pins(everyone)
        self._pins.display = difference is not None
        if difference:
            self._pins.show(words(f"≠ {difference}", WARN), resize=True)
        self._groups.display = any(node.vllm_status for node in shown)
        self._groups.show(say.coverage(shown), resize=True)
        self._draw_node()

    def _details(self, node: NodeStatus) -> list[tuple[str, str]]:
        route = "this node"
        if settings := self.session.nodes.get(node.name):
            route = facts(
                settings.ssh and f"ssh {settings.ssh}",
                settings.home and f"home {settings.home}",
                settings.vllm_events and f"events from {settings.vllm_events}",
            )
        return say.details(node, route)

    def _draw_node(self) -> None:
        node = self.nodes.current
        self._node.border_title = words(node.name) if node else None
        self._node.show(fields(self._details(node) if node else []))

    @on(Table.Moved, "#fleet-nodes")
    def _cursor_moved(self) -> None:
        if not self.is_running_command:
            self.remove_class("busy")
        self._draw_node()

    @on(Table.Chosen, "#fleet-nodes")
    def _open_details(self) -> None:
        if node := self.nodes.current:
            self.app.push_screen(Details(node.name, fields(self._details(node))))

    def action_update(self) -> None:
        question = "Move every ds4 node to the newest commit, one at a time? Each restarts once it is idle."
        self.run_after_asking(["fleet", "update"], question)
