"""The Fleet view: on canned answers, and on real nodes."""

import asyncio
from asyncio import to_thread

import pytest

from ds4ctl.api.routing import BlockGroup, VllmStatus
from ds4ctl.config.load import load_config
from ds4ctl.config.settings import NodeSettings
from ds4ctl.demo.repository import add_commit
from ds4ctl.fleet.node_status import NodeStatus
from ds4ctl.fleet.remote import NodeFailed
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.feed import Outage, Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.fleet import view as fleet
from ds4ctl.units import GIB
from tests.support.fleet import beside
from tests.tui.canned import FINDING, NOW, CannedFeed, status
from tests.tui.driving import drive, eventually, screen, sees
from tests.tui.terminals import on_terminal

OLDER = "b030961f27" * 4
NODES = {
    "spark": NodeSettings(ssh="me@spark"),
    "rack": NodeSettings(ssh="rack", home="~/ds4"),
    "attic": NodeSettings(ssh="attic"),
    "gpu": NodeSettings(vllm_events="tcp://gpu:5557"),
}
VLLM = VllmStatus(
    index="whole",
    blocks=12_000,
    tiers={"GPU": 12_000},
    partial_evictions=341,
    batches=5200,
    gaps=1,
    groups=[
        BlockGroup(0, "full_attention", window=0, block_size=16, blocks=12_000, coverage=1.0),
        BlockGroup(1, "sliding_window", window=4096, block_size=16, blocks=3000, coverage=0.25),
    ],
)


@pytest.fixture
def answers(monkeypatch):
    """A node that is taken out of this stays silent."""
    behind = status(pin={"commit": OLDER}, server={"commit": OLDER}, findings=[FINDING])
    away = NodeFailed("unreachable", "ssh: connect to host attic: No route to host", "Check the network.")
    known = {
        "spark": NodeStatus("spark", status=behind),
        "rack": NodeStatus("rack", status=status(cache={"bytes": 33 * GIB, "over_budget": True})),
        "attic": NodeStatus("attic", error=away),
        "gpu": NodeStatus("gpu", "vllm", VLLM),
    }

    async def ask(_home, name, _settings):
        return known.get(name) or await asyncio.Future()

    monkeypatch.setattr(fleet, "ask_node", ask)
    return known


def canned(**options):
    feed = CannedFeed(Report(status(), [], is_first=True))
    return Dashboard(Session(feed, clock=lambda: NOW, **{"nodes": NODES} | options))


def test_scene(answers, snap_compare):
    async def arrange(pilot):
        await pilot.press("7", "j")
        await sees(pilot, "Pins differ", "unreachable", "OVER", "341 partial evictions", "25%", "me@spark")

    assert snap_compare(canned(), run_before=arrange)


def test_a_view_has_its_layout_before_it_is_first_drawn(answers):
    async def scenario(pilot):
        assert fleet.FleetView(pilot.app.session).has_class("roomy")

    drive(canned(), scenario, (160, 24))


def test_there_is_no_tab_without_nodes():
    async def scenario(pilot):
        await pilot.press("7", "h")
        await eventually(pilot, lambda: type(pilot.app.view).__name__ == "LogView", "the last view")
        assert "Fleet" not in screen(pilot.app)

    drive(canned(nodes={}), scenario)


def test_the_command_takes_its_nodes_from_the_config(node):
    node.set("nodes.second.home", str(node.folder / "second"))
    with on_terminal("tui") as terminal:
        terminal.shows("7 Fleet")


def test_a_silent_node_an_outage_and_hostile_text_disturb_nothing(answers, monkeypatch):
    monkeypatch.setattr(fleet, "_ASK_EVERY_SECONDS", 0.1)
    del answers["spark"]

    async def scenario(pilot):
        await pilot.press("7", "j", "j")
        await sees(pilot, "… asking", "OVER", "home ~/ds4")
        answers["rack"] = NodeStatus("rack", error=NodeFailed("failed", "[/bold] \x1b[2Jodd"))
        pilot.app.session.feed.push(Outage("The daemon went away.", ""))
        await sees(pilot, "[/bold] \ufffd[2Jodd", "no daemon")
        assert pilot.app.view.nodes.current.name == "rack"
        assert not set("uUSR") & set(pilot.app.screen.active_bindings)
        await pilot.press("slash", *"unreach", "enter")
        assert [row.name for row in pilot.app.view.nodes.rows] == ["attic"]
        await pilot.press("1")
        await eventually(pilot, lambda: all(w.group != "asking" for w in pilot.app.workers), "quiet")

    drive(canned(readonly=True), scenario)


@pytest.mark.soak
def test_actions_reach_the_selected_node_and_update_them_all(node, monkeypatch):
    monkeypatch.setattr(fleet, "_ASK_EVERY_SECONDS", 0.2)

    async def scenario(pilot):
        await pilot.press("7", "j")
        await sees(pilot, "2 of 2 nodes up")
        await pilot.press("S")
        await sees(pilot, "Runs: ds4ctl --node second stop")
        await pilot.press("y")
        await sees(pilot, "○ stopped", "1 of 2 nodes up")
        await pilot.press("U")
        await sees(pilot, "2 of 2 nodes up")
        assert node.server()["pid"] == pid

        commit = await to_thread(add_commit, node.repo, "Newer")
        await pilot.press("u")
        await sees(pilot, "Runs: ds4ctl fleet update")
        await pilot.press("y")
        await sees(pilot, "second: Moving to")
        await sees(pilot, "✓ Done.")
        assert node.pin == second.pin == commit

    with beside(node, "second") as second:
        pid = node.up()["pid"]
        second.up()
        session = Session(DaemonFeed(node.home, "test"), nodes=load_config(node.home.config).nodes)
        drive(Dashboard(session), scenario, (120, 50))
