"""Every node at a glance. Each is asked apart from the others, so that a silent one holds up nothing."""

import asyncio
from collections import Counter
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.worker import Worker

from ds4ctl.fleet.node_status import NodeStatus, differing_pins
from ds4ctl.fleet.peers import LOCAL
from ds4ctl.fleet.poll import ask_node, pending_status
from ds4ctl.fleet.remote import NodeFailed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import View
from ds4ctl.tui.views import fleet_wording as say
from ds4ctl.tui.widgets.command_output import Output
from ds4ctl.tui.widgets.dialogs import Details
from ds4ctl.tui.widgets.panels import Lines, Prose
from ds4ctl.tui.widgets.table import Column, Table
from ds4ctl.tui.wording import ACCENT, WARN, facts, fields, words
from ds4ctl.units import counted

_ASK_EVERY_SECONDS = 5
_LOSS = "A request in flight is lost, and loading takes minutes."


class FleetView(View):
    DEFAULT_CSS = """
    FleetView #fleet-pins { height: auto; padding: 0 2; }
    FleetView #fleet-lower { height: 1fr; }
    FleetView #fleet-node { height: 1fr; }
    FleetView #fleet-groups { height: auto; max-height: 60%; }
    FleetView Output { display: none; }
    FleetView.busy Output { display: block; }
    FleetView.busy #fleet-lower { display: none; }
    FleetView.roomy #fleet-lower { layout: horizontal; }
    FleetView.roomy #fleet-lower Lines { width: 1fr; height: 100%; max-height: 100%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("u", "update", "Update all", tooltip="ds4ctl fleet update"),
        Binding("x", "cancel", "Cancel", tooltip="Ctrl-C to the running update"),
        # In this view, the frame's keys are for the node under the cursor.
        Binding("U", "start", "Start the selected node", show=False, tooltip="ds4ctl --node NAME up"),
        Binding("S", "stop", "Stop the selected node", show=False, tooltip="ds4ctl --node NAME stop"),
        Binding(
            "R", "restart", "Restart the selected node", show=False, tooltip="ds4ctl --node NAME restart"
        ),
    ]
    FILTER_HINT = "name, state, pin or finding"
    CHANGING_ACTIONS = frozenset({"update", "start", "stop", "restart"})

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._others = {name: pending_status(name, settings) for name, settings in session.nodes.items()}
        self._is_asking = self._is_updating = False
        self._update: Worker[None] | None = None
        self._usual_pin: str | None = None
        self._cursor = 0
        columns: list[Column[NodeStatus]] = [
            Column("Node", min(max(map(len, [LOCAL, *self._others])), 16), lambda node: node.name),
            Column("State", 13, say.state),
            Column("  Pin", 12, lambda node: say.pin(node, self._usual_pin)),
            Column("Cache", 21, say.cache),
            Column("Hit rate", 8, lambda node: node.hit_rate, right=True, needs=100),
            Column("Findings", None, say.findings),
        ]
        self.nodes = Table(columns, key=lambda node: node.name, id="fleet-nodes")
        self.nodes.styles.height, self.nodes.styles.max_height = len(self._others) + 4, "50%"
        self._pins = Prose(id="fleet-pins")
        self._node = Prose(id="fleet-node", classes="panel")
        self._groups = Lines("vLLM group coverage", id="fleet-groups", classes="panel")
        self.output = Output()

    def compose(self) -> ComposeResult:
        self.nodes.border_title, self.output.border_title = "Nodes", "Update"
        yield self.nodes
        yield self._pins
        yield Container(self._node, self._groups, id="fleet-lower")
        yield self.output

    def on_resize(self) -> None:
        self.set_class(self.size.width >= 160, "roomy")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "cancel":
            return self._is_updating
        return not (action == "update" and self._is_updating) and super().check_action(action, parameters)

    def catch_up(self) -> None:
        if not self._is_asking:
            self._is_asking = True
            for name in self._others:
                self.run_worker(self._watch(name), group="asking")
        self._draw()

    def leave(self) -> None:
        self._is_asking = False
        self.workers.cancel_group(self, "asking")

    def filter_changed(self) -> None:
        self._draw()

    async def _watch(self, name: str) -> None:
        assert self.session.feed.home
        while True:
            self._others[name] = await ask_node(self.session.feed.home, name, self.session.nodes[name])
            self._draw()
            await asyncio.sleep(_ASK_EVERY_SECONDS)

    def _local(self) -> NodeStatus:
        if outage := self.session.outage:
            return NodeStatus(LOCAL, error=NodeFailed("no-daemon", outage.message, outage.hint))
        return NodeStatus(LOCAL, status=self.session.status)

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
        working = sum(node.state in ("serving", "connected") for node in everyone)
        if self.nodes.border_subtitle != (tally := f"{working} of {counted(len(everyone), 'node')} up"):
            self.nodes.border_subtitle = tally
        difference = differing_pins(everyone)
        self._pins.display = difference is not None
        if difference:
            self._pins.show(words(f"≠ {difference}", WARN), resize=True)
        self._groups.display = any(node.vllm for node in shown)
        self._groups.show(say.coverage(shown), resize=True)
        self._draw_node()

    def _details(self, node: NodeStatus) -> list[tuple[str, str]]:
        way = "this node"
        if settings := self.session.nodes.get(node.name):
            way = facts(
                settings.ssh and f"ssh {settings.ssh}",
                settings.home and f"home {settings.home}",
                settings.vllm_events and f"events from {settings.vllm_events}",
            )
        return say.details(node, way)

    def _draw_node(self) -> None:
        node = self.nodes.current
        self._node.border_title = words(node.name) if node else None
        self._node.show(fields(self._details(node) if node else []))

    def on_table_moved(self) -> None:
        # The output moves its own cursor as it grows, which must not close it.
        if self.nodes.cursor != self._cursor and not self._is_updating:
            self.remove_class("busy")
        self._cursor = self.nodes.cursor
        self._draw_node()

    def on_table_chosen(self) -> None:
        if self.nodes.has_focus and (node := self.nodes.current):
            self.app.push_screen(Details(node.name, fields(self._details(node))))

    def _on_selected(self, command: str, question: str | None = None) -> None:
        node = self.nodes.current
        if not node or node.kind != "ds4":
            self.notify("Select a ds4 node first.")
            return
        self.dashboard.perform(
            ["--node", node.name, command], question and f"{question} {node.name}? {_LOSS}"
        )

    def action_start(self) -> None:
        self._on_selected("up")

    def action_stop(self) -> None:
        self._on_selected("stop", "Stop the server on")

    def action_restart(self) -> None:
        self._on_selected("restart", "Restart the server on")

    def action_update(self) -> None:
        def hear(line: str) -> None:
            if not self._is_updating:
                self._mark_update(running=True)
            self.output.add(line)

        def ended(code: int) -> None:
            self.output.add(*(("✖ Stopped.", "bad") if code else ("✓ Done.", "good")))
            self._mark_update(running=False)

        question = "Move every ds4 node to the newest commit, one at a time? Each restarts once it is idle."
        self._update = self.dashboard.perform(["fleet", "update"], question, hear, ended)

    def action_cancel(self) -> None:
        if self._update:
            self._update.cancel()
            self.output.add("■ Cancelled. A node that had already stopped for it goes on to switch.", "warn")
            self._mark_update(running=False)

    def _mark_update(self, running: bool) -> None:
        self._is_updating = running
        self.add_class("busy")
        self.output.border_subtitle = words("▸ running · x cancels", ACCENT) if running else "↑ ↓ closes"
        self.refresh_bindings()
