"""The quick way of drawing a panel, against Textual's own."""

import pytest
from textual.geometry import Region
from textual.widget import Widget

from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.session import Session
from ds4ctl.tui.widgets.row_panel import RowPanel
from tests.tui.canned import captured_feed
from tests.tui.driving import drive, sees


def cells(strips):
    def look(letter, style):
        return (letter, style.bgcolor, letter != " " and (style.color, bool(style.bold)))

    return [[look(letter, part.style) for part in strip for letter in part.text] for strip in strips]


@pytest.mark.parametrize(("view", "shows"), [("1", "last 1h: 106"), ("3", "Fate"), ("4", "listed")])
def test_it_draws_what_textual_would_through_scrolling_resizing_and_a_change_of_theme(view, shows):
    feed, now = captured_feed("may-mixed")

    def compare(app):
        panels = [panel for panel in app.view.query(RowPanel) if panel.region]
        assert panels
        for panel in panels:
            whole = Region(0, 0, *panel.outer_size)
            quick = cells(panel.render_lines(whole))
            panel.notify_style_update()
            panel.refresh()
            assert quick == cells(Widget.render_lines(panel, whole))

    async def scenario(pilot):
        await pilot.press(view)
        await sees(pilot, shows)
        for key in ("j", "G", "t", "k", "t"):
            await pilot.press(key)
            compare(pilot.app)
        await pilot.resize_terminal(90, 30)
        await pilot.pause()
        compare(pilot.app)

    drive(Dashboard(Session(feed, clock=lambda: now)), scenario, (130, 44))
