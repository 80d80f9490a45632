"""The Cache view: on captured caches, on hand-made ones, and on a real daemon."""

import asyncio
import random
from asyncio import to_thread

import pytest
from msgspec.structs import replace

from ds4ctl.api.cache import CacheEntry, CacheListing
from ds4ctl.errors import Failed
from ds4ctl.queries.cache import list_cache
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.feed import Outage, Report
from ds4ctl.tui.feeds.standalone import StandaloneFeed
from ds4ctl.tui.session import Session
from ds4ctl.tui.view import Refetch
from ds4ctl.tui.views.cache.catalog import ORDERS, Catalog
from ds4ctl.tui.views.cache.wording import split
from tests.support.captures import capture_log, restore_cache
from tests.support.checkpoints import MIB, write_checkpoint
from tests.tui.canned import NOW, CannedFeed, captured_feed, notice, status
from tests.tui.driving import drive, eventually, screen, sees


def entry(number, parent=None, **changes):
    usual = CacheEntry(
        name=f"{number:010x}{'0' * 30}.kv",
        parent=None if parent is None else entry(parent).name,
        size=MIB + number,
        valid=True,
        counted=True,
        tokens=1000 + number,
        hits=0,
        reason="cold",
        created_at=NOW - number,
        last_used=NOW - number,
        quant_bits=2,
        model_id=0,
        ctx_size=4096,
        payload_abi=2,
        payload_bytes=MIB - 200,
        text_bytes=100,
        role="tip",
        victim_rank=number + 1,
    )
    return replace(usual, **changes)


def listing(files):
    cache = status().cache
    ignored = (cache.ignored_files, cache.ignored_bytes)
    return CacheListing(cache.dir, len(files), cache.bytes, *ignored, cache.budget_bytes, "lineage", files)


class Listed(CannedFeed):
    def __init__(self, files, *news):
        super().__init__(*(news or [Report(status(), [], is_first=True)]))
        self.files, self.reads, self.may_answer = files, 0, asyncio.Event()
        self.may_answer.set()

    async def cache(self):
        await self.may_answer.wait()
        self.reads += 1
        if isinstance(self.files, Failed):
            raise self.files
        return listing(self.files)


def on_cache(feed, scenario, size=(80, 24), clock=lambda: NOW, keys="v", **options):
    async def opened(pilot):
        await pilot.press("3", *keys)
        await scenario(pilot, pilot.app.view)

    drive(Dashboard(Session(feed, clock=clock, **options)), opened, size)


def numbers(view):
    return [int(file.name[:10], 16) for file in view.table.rows]


async def select(pilot, name):
    table = pilot.app.view.table
    await eventually(pilot, lambda: any(file.name == name for file in table.rows), name)
    table.action_jump([file.name for file in table.rows].index(name))


@pytest.mark.parametrize(("size", "keys"), [((80, 24), ""), ((160, 40), "vvt")], ids=["small", "light-tree"])
def test_scene(keys, size, snap_compare):
    feed, now = captured_feed("august-mixed")

    async def arrange(pilot):
        await pilot.press("3")
        await sees(pilot, " checkpoints", "shared start")
        await pilot.press(*keys)
        await pilot.pause()
        pilot.app.view.tick()

    assert snap_compare(Dashboard(Session(feed, clock=lambda: now)), terminal_size=size, run_before=arrange)


def drawn(files, filter=""):
    catalog = Catalog(listing(files))
    rows, branches = catalog.tree(catalog.names("Name", False, filter))
    return [f"{branches[name]} {int(name[:10], 16)}" for name in rows]


def test_only_side_branches_and_conversations_under_an_anchor_step_right():
    files = [
        entry(0, role="anchor"),
        entry(1, 0),
        entry(2, 1),
        entry(3, 2),
        entry(4, 1),
        entry(5, 0),
        entry(6),
    ]
    assert drawn(files) == ["◆ 0", "├─● 1", "│ ├─● 4", "│ ● 2", "│ ● 3", "╰─● 5", "◆ 6"]
    assert drawn(files, "0000000004") == ["◆ 0", "● 1", "● 4"]


def test_a_long_chain_with_a_dead_end_at_every_turn_stays_narrow():
    chain = [entry(n, n - 1 if n else None) for n in range(3000)]
    rows = drawn(chain + [entry(3000 + n, n) for n in range(3000)])
    assert len(rows) == 6000
    assert max(row.index(" ", row.index("●")) for row in rows[1:]) == 3


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_has_each_file_once_and_below_its_parent(seed):
    chance = random.Random(seed)
    files = [
        entry(n, chance.choice([None, 999, *range(n)]), role=chance.choice(["anchor", "tip"]))
        for n in range(80)
    ]
    catalog = Catalog(listing(files))
    rows, branches = catalog.tree(catalog.names(chance.choice(list(ORDERS)), seed % 2 == 1, ""))
    places = {name: at for at, name in enumerate(rows)}
    assert len(rows) == len(places) == 80
    assert all(places.get(file.parent, -1) < places[file.name] for file in files)
    assert max(map(len, branches.values())) <= 11


def test_the_split_of_real_files_adds_up(tmp_path):
    files = [
        file for file in list_cache(None, restore_cache("august-mixed", tmp_path / "kv")).files if file.valid
    ]
    assert files
    for file in files:
        assert set(split(file)) == {"compressed", "indexer", "sliding window", "text and rest"}
        assert 0 < split(file)["text and rest"] - file.text_bytes < MIB
    assert set(split(entry(1))) == {"payload", "text and rest"}


def test_sorting_by_key_and_by_heading_and_filtering():
    files = [entry(0, victim_rank=9), entry(1, kept=True, victim_rank=None), entry(2, victim_rank=1)]

    async def scenario(pilot, view):
        await sees(pilot, "Used↓", "★ kept", "▼ next 1")
        assert numbers(view) == [0, 1, 2]
        await pilot.press("s")
        assert numbers(view) == [2, 0, 1]
        await pilot.press("r")
        assert numbers(view) == [1, 0, 2]
        lines = screen(pilot.app).splitlines()
        spot = next((line.index("Size"), y) for y, line in enumerate(lines) if "Size" in line)
        for heading, order in (("Size↓", [2, 1, 0]), ("Size↑", [0, 1, 2])):
            await pilot.click(offset=spot)
            await sees(pilot, heading)
            assert numbers(view) == order
        await pilot.press("slash", *"kept", "enter")
        await sees(pilot, "1 of 3 match")
        assert numbers(view) == [1]
        await pilot.press("slash", "end", "z", "enter")
        await sees(pilot, "No file matches")

    on_cache(Listed(files), scenario)


def test_it_reads_again_only_after_a_change_and_the_cursor_stays_put():
    feed = Listed([entry(n) for n in range(10, 110)])

    async def scenario(pilot, view):
        await sees(pilot, "100 checkpoints")
        await pilot.press("pagedown", "pagedown", "k", "k")

        def cursor_line():
            return next(y for y, line in enumerate(screen(pilot.app).splitlines()) if "▌" in line)

        before = view.table.current.name, cursor_line()
        feed.push(Report(status(server={"restarts": 5}), []))
        await eventually(pilot, lambda: view.session.status.server.restarts == 5, "the report")
        assert feed.reads == 1
        feed.files = [entry(n) for n in range(110)]
        feed.push(Report(status(cache={"entries": 110}), [notice(1)]))
        await sees(pilot, "110 checkpoints")
        assert (view.table.current.name, cursor_line()) == before
        assert feed.reads == 2

    on_cache(feed, scenario)


def test_a_costly_load_earns_a_long_pause_unless_the_change_is_urgent():
    now, loads = [0.0], []

    class Owner:
        def run_worker(self, work, group):
            asyncio.run(work)

    async def load():
        loads.append(now[0])
        now[0] += 1

    refetch = Refetch(Owner(), load, lambda: now[0])
    for second in range(0, 30, 2):
        now[0] = second
        refetch.load_if_changed("same", second)
    assert loads == [0, 12, 24]
    refetch.load_if_changed("new", 28)
    now[0] = 1000
    refetch.load_if_changed("new", 28)
    assert loads == [0, 12, 24, 28]


def test_a_guard_counts_down_and_its_lapse_brings_a_new_listing():
    now, feed = [NOW], Listed([entry(0, guarded_until=NOW + 42)])

    async def scenario(pilot, view):
        await sees(pilot, "guarded 42s", "1 guarded")
        now[0] += 40
        await sees(pilot, "guarded 2s")
        assert feed.reads == 1
        now[0], feed.files = NOW + 43, [entry(0, victim_rank=3)]
        await sees(pilot, "▼ next 3")

    on_cache(feed, scenario, clock=lambda: now[0])


def test_loading_empty_failed_and_disconnected_each_say_what_next():
    feed = Listed([])
    feed.may_answer.clear()

    async def scenario(pilot, view):
        await sees(pilot, "Reading the cache")
        await pilot.press(*"wvvvvsrKDmdp", "enter")
        feed.may_answer.set()
        await sees(pilot, "No checkpoints yet")
        feed.files = Failed("Cannot list [b]/kv.", "Mount it.")
        await pilot.press("ctrl+r")
        await sees(pilot, "✖ Cannot list [b]/kv.", "→ Mount it.")
        feed.files = [entry(1)]
        feed.push(Outage("The daemon went away.", ""))
        await sees(pilot, "not live", "ds4ctl up", "0000000001")

    on_cache(feed, scenario)


def test_readonly_has_no_keep_or_delete():
    async def scenario(pilot, view):
        await sees(pilot, "0000000001", "v View")
        assert not {"K", "D"} & set(pilot.app.screen.active_bindings)

    on_cache(Listed([entry(1)]), scenario, readonly=True)


def test_prompts_appear_only_on_request_bounded_and_as_plain_text(tmp_path):
    directory = tmp_path / "kv"
    directory.mkdir()
    start = "secret [bold red]x[/] [/nope] \x1b[2J\x1b]0;title\x07 "
    first = write_checkpoint(directory, f"{start}at 10:41:07 today " + "long " * 100_000)
    second = write_checkpoint(directory, f"{start}at 10:42:19 today")
    other = write_checkpoint(directory, "unrelated")
    (directory / "[red]odd\x1b[2J").write_text("x")

    async def scenario(pilot, view):
        await select(pilot, "[red]odd\x1b[2J")
        await sees(pilot, "[red]odd", "foreign", "1 ignored")
        await select(pilot, first.name)
        await pilot.press("enter")
        await sees(pilot, "Leads to")
        assert "secret" not in screen(pilot.app)
        await pilot.press("escape", "p")
        await sees(pilot, "secret [bold red]x[/] [/nope] ␛[2J", "bytes left out")
        assert "\x1b" not in screen(pilot.app) and "\x07" not in screen(pilot.app)
        assert len(pilot.app.screen.query_one("Prose").render().plain) < 7000
        await pilot.press("escape", "m")
        await select(pilot, second.name)
        await pilot.press("d")
        await sees(pilot, second.name, "1:07 today", "2:19 today")
        await pilot.press("escape")
        await select(pilot, other.name)
        await pilot.press("d")
        await sees(pilot, "byte 0", '"unrelated"')
        await pilot.press("escape")
        assert "secret" not in screen(pilot.app)
        assert not {"K", "D"} & set(pilot.app.screen.active_bindings)
        other.unlink()
        view.action_prompt()
        await eventually(
            pilot, lambda: any("may have been evicted" in n.message for n in pilot.app._notifications), "why"
        )

    on_cache(StandaloneFeed.checked(directory, None), scenario, size=(120, 50))


def test_a_log_alone_asks_for_the_directory(tmp_path):
    (log := tmp_path / "server.log").write_bytes(capture_log("may-mixed"))
    on_cache(StandaloneFeed.checked(None, log), lambda pilot, _: sees(pilot, "Add --dir DIR"))


@pytest.mark.soak
def test_keep_release_and_delete_on_a_real_daemon(node):
    node.up()
    node.ask(3000)

    async def scenario(pilot, view):
        await eventually(pilot, lambda: view.table.rows and view.table.current.valid, "a checkpoint")
        name = view.table.current.name
        await pilot.press("K")
        await sees(pilot, "★ kept")
        assert [file["name"] for file in await to_thread(node.json, "cache", "keep")] == [name]
        await pilot.press("D")
        await eventually(
            pilot, lambda: any("Release it" in n.message for n in pilot.app._notifications), "why"
        )
        await pilot.press("K")
        await eventually(pilot, lambda: not view.table.current.kept, "the release")
        await pilot.press("D")
        await sees(pilot, f"Delete {name[:10]}", "ds4ctl cache prune")
        await pilot.press("n")
        await to_thread(node.run, "cache", "keep", name)
        await sees(pilot, "★ kept")
        await to_thread(node.run, "cache", "keep", "--release", name)
        await eventually(pilot, lambda: not view.table.current.kept, "a release from outside")
        await pilot.press("D")
        await sees(pilot, f"Delete {name[:10]}")
        await pilot.press("y")
        await eventually(pilot, lambda: all(file.name != name for file in view.table.rows), "the deletion")
        assert [(event["file"], event["by"]) for event in node.events("deletion")] == [(name, "operator")]

    on_cache(DaemonFeed(node.home, "test"), scenario)
