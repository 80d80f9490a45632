import random
from pathlib import Path

from textual.app import App

from ds4ctl.tui import themes
from ds4ctl.tui.widgets.table import Column, Table
from tests.tui.driving import drive, screen, sees


class Host(App):
    CSS_PATH = Path(themes.__file__).with_name("dashboard.tcss")

    def __init__(self, **options):
        super().__init__()
        columns = [
            Column("Number", 6, str, right=True),
            Column("Extra", 9, lambda row: ("extra", "warn"), min_table_width=100),
            Column("Words", None, lambda row: f"row {row}: [b]\x1b]0;t\x07" + "漢" * 99),
        ]
        self.table, self.received = Table(columns, lambda row: row, **options), []

    def get_theme_variable_defaults(self):
        return dict(themes.DARK.variables)

    def compose(self):
        yield self.table

    def on_table_chosen(self):
        self.received.append(self.table.current)

    def on_table_heading_clicked(self, message):
        self.received.append(message.column.title)


def test_cells_are_plain_text_cut_to_the_room_there_is():
    async def scenario(pilot):
        pilot.app.table.show([], "Nothing yet. " + "Words go on. " * 8 + "Do this next.")
        await sees(pilot, "Nothing yet.", "Do this next.")
        pilot.app.table.show([1])
        await sees(pilot, "▌     1  row 1: [b]\ufffd]0;t\ufffd漢", "…")
        assert "Extra" not in screen(pilot.app)
        await pilot.resize_terminal(120, 24)
        await sees(pilot, "Extra")

    drive(Host(), scenario)


def test_keys_and_clicks_move_and_choose():
    async def scenario(pilot):
        table = pilot.app.table
        table.show(range(100))
        await pilot.press("G")
        await sees(pilot, "▌    99")
        await pilot.press("k", "enter", "g", "j")
        await sees(pilot, "▌     1")
        for spot in ((9, 7), (9, 7), (20, 1)):
            await pilot.click(table, offset=spot)
        await pilot.pause()
        assert pilot.app.received == [98, 5, "Words"]

    drive(Host(), scenario)


def test_the_cursor_keeps_its_row_and_its_place_on_screen_as_rows_come_and_go():
    async def scenario(pilot):
        table, chance, newest = pilot.app.table, random.Random(1), 100

        def place():
            return next((y, line[:12]) for y, line in enumerate(screen(pilot.app).split("\n")) if "▌" in line)

        table.show(range(newest, 0, -1))
        await pilot.press("j")
        for _ in range(12):
            await pilot.press(chance.choice(["j", "G", "pagedown"]))
            before = place()
            newest += chance.randrange(1, 60)
            table.show(range(newest, 0, -1))
            await pilot.pause()
            assert place() == before
        await pilot.press("g")
        table.show(range(newest + 5, 0, -1))
        assert table.current == newest + 5

    drive(Host(follows_top=True), scenario)
