"""What the dashboard says about the operator's work, and the keys that act on it."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ds4ctl.api import events as ev
from ds4ctl.api.builds import PatchInfo
from ds4ctl.api.findings import SettingChange
from ds4ctl.api.status import ContextFill, ServerFailure
from ds4ctl.config.load import load_config
from ds4ctl.demo.repository import write_model
from ds4ctl.doctor.rules import RULES
from ds4ctl.home import Home
from ds4ctl.ledger.timeline import Bucket, Timeline
from ds4ctl.queries.recent_misses import explain_miss
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.feed import Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.terms import FINDINGS
from ds4ctl.tui.views.cache.catalog import Catalog
from ds4ctl.tui.views.cache.conversations import Owner, read_owners, side_requests
from ds4ctl.tui.views.cache.texts import describe_diff, first_line
from ds4ctl.tui.views.log.pane import shortened
from ds4ctl.tui.views.overview import wording as say
from ds4ctl.tui.views.overview.notices import minor_findings, notices
from tests.tui.canned import FINDING, NOW, CannedFeed, event, request, status
from tests.tui.driving import drive, eventually, sees
from tests.tui.test_cache_view import Listed, entry, listing, on_cache, select, write_checkpoint


def server_text(node):
    return say.server_lines(node, NOW, 76, None, False).plain


def test_the_server_panel_tells_of_a_full_context_sleep_and_loading():
    assert "▲ 99% of 100,000" in server_text(status(context=ContextFill(99_982, 100_000)))
    assert "▲" not in server_text(status(context=ContextFill(89_000, 100_000)))
    assert "next request wakes it" in server_text(status(server={"state": "sleeping"}))
    text = server_text(status(server={"state": "starting", "reason": "loading the model"}))
    assert "loading the model" in text and "idle" not in text


def test_a_patch_stays_in_sight_beside_long_names():
    patch = PatchInfo(name="fix/a-long-name-for-a-branch", state="applied")
    node = status(pin={"pinned_by": "main", "patches": (patch,)})
    first = server_text(node).splitlines()[0]
    assert first.endswith("+ 1 patch") and len(first) <= 76


def test_tiles_cover_one_period_and_have_a_colour_only_when_something_is_wrong():
    timeline = Timeline(1, [(NOW - 999, Bucket(evictions=50)), (NOW - 9, Bucket(evictions=3, deletions=26))])
    calm = say.figures(status(), timeline, timeline.total(NOW - 60))
    assert (calm["evictions"].value, calm["evictions"].remark) == ("3", "+26 deletions")
    assert {figure.tone for figure in calm.values()} == {"plain"}
    early = status(findings=[replace(FINDING, id="early-eviction")])
    assert say.figures(early, timeline, timeline.total(NOW - 60))["evictions"].tone == "warn"


@pytest.mark.slow
def test_a_legend_agrees_with_its_tile_at_the_edge_of_the_range():
    feed = CannedFeed(Report(status(), []))

    async def read(_query):
        return 3600, Timeline(1, [(NOW - 3599, Bucket(excursions=77))])

    feed.read = read
    app = Dashboard(Session(feed, clock=lambda: NOW))
    drive(app, lambda pilot: sees(pilot, "  77  ", "77 excursions in the last 1h"), (80, 34))


@pytest.mark.slow
def test_a_failure_on_a_low_screen_is_shown_whole():
    failure = ServerFailure("crash", "Try again.", ("one", "two", "the last line"))
    node = status(server={"state": "failed", "failure": failure}, findings=[FINDING])

    async def scenario(pilot):
        await sees(pilot, "Try again.", "the last line", FINDING.summary[:30])

    drive(Dashboard(Session(CannedFeed(Report(node, [])), clock=lambda: NOW)), scenario)


def test_a_small_loss_needs_no_attention():
    node = status(findings=[replace(FINDING, is_minor=True)])
    assert not notices(node)
    assert FINDING.summary in minor_findings(node).plain


def test_conversations_that_share_a_start_are_apart_and_keep_their_dead_branches():
    roles = ["ancestor", "ancestor", "tip", "dead-branch", "live"]
    files = [entry(n, parent, role=roles[n]) for n, parent in enumerate([None, 0, 1, 1, 0])]
    catalog = Catalog(listing(files))
    ends = catalog.conversation_ends("Size", False, list(catalog.files))
    assert ends == [files[n].name for n in (2, 4, 0)]
    found = [catalog.conversations[name] for name in ends]
    assert [(len(each.files), each.is_shared) for each in found] == [(3, False), (1, False), (1, True)]


def test_a_file_belongs_to_the_client_whose_conversation_it_holds():
    events = [
        event(1, ev.StoreEvent, file="a", tokens=900, reason="cold"),
        request(2, client="claude-cli/2.1", started_at=0, prompt_tokens=1000, cached_tokens=0),
        event(3, ev.StoreEvent, file="b", tokens=1000, reason="evict"),
        request(4, client="codex/1", file="c", started_at=0, prompt_tokens=5000),
        event(20, ev.StoreEvent, file="direct", tokens=100, reason="cold"),
        request(21, started_at=0, prompt_tokens=200, cached_tokens=0),
    ]
    ledger = SimpleNamespace(events=lambda limit, kinds: events)
    clients = {file: owner.client for file, owner in read_owners(ledger).items()}
    assert clients == {"a": "claude-cli", "b": "claude-cli", "c": "codex", "direct": None}


def test_a_single_request_is_on_the_side_only_while_its_clients_conversation_goes_on():
    sent = [("pi", "main"), ("pi", "title"), ("codex", "other"), ("pi", "main"), ("pi", "new")]
    requests = [request(n, client=client, conversation=name) for n, (client, name) in enumerate(sent)]
    assert side_requests(requests) == {"title": "main"}
    requests[3].started_at = NOW + 3600
    assert side_requests(requests) == {}


def test_side_requests_and_rewrites_fold_under_their_conversation_and_lose_no_file():
    owners = [Owner("pi", "title", "main"), Owner("codex", "other"), Owner("pi", "main"), Owner("pi", "main")]
    files = [entry(n) for n in range(4)]
    catalog = Catalog(listing(files), {file.name: owner for file, owner in zip(files, owners, strict=True)})

    def rows():
        ends = catalog.conversation_ends("Used", False, list(catalog.files))
        return [(row.owner.conversation, len(row.files)) for row in map(catalog.conversations.get, ends)]

    assert rows() == [("main", 3), ("other", 1)]
    catalog.fold_sides(opened={"main"})
    assert rows() == [("other", 1), ("main", 2), ("title", 1)]


@pytest.mark.slow
def test_a_missing_cache_is_no_error_during_the_first_start():
    feed = CannedFeed(Report(status(server={"state": "starting"}, cache={"dir": None}), []))
    on_cache(feed, lambda pilot, _view: sees(pilot, "appears once the server has started"), keys="")


def test_conversations_are_found_and_sorted_by_client():
    files = [entry(0), entry(1), entry(2)]
    catalog = Catalog(listing(files), {files[1].name: Owner("pi"), files[2].name: Owner("codex")})
    everything = catalog.names("Client", False, "")
    assert catalog.conversation_ends("Client", False, everything) == [file.name for file in files[::-1]]
    assert catalog.names("Client", False, "codex") == [files[2].name]


@pytest.mark.slow
def test_the_cursor_stays_on_a_conversation_that_grows_and_sorting_keeps_to_its_columns():
    feed = Listed([entry(1), entry(2), entry(3)])

    async def scenario(pilot, view):
        await select(pilot, entry(3).name)
        feed.files = [entry(0, 3, tokens=9000), entry(1), entry(2), entry(3, role="ancestor")]
        await pilot.press("ctrl+r")
        await sees(pilot, "9,000")
        assert view.table.current.name == entry(0).name
        for heading in ("Fate↑", "Size↓", "Tokens↓", "Client↑"):
            await pilot.press("s")
            await sees(pilot, heading)
        await pilot.press("v")
        await sees(pilot, "Checkpoints", "Used↓")

    on_cache(feed, scenario, keys="")


@pytest.mark.slow
def test_a_slow_requests_details_lead_to_its_diff_and_not_to_a_shell():
    remedy = "Keep the history. `ds4ctl doctor --show-text` shows the first difference."
    node = status(findings=[replace(FINDING, id="history-rewritten", remedy=remedy)])
    slow = request(1, cause="history-rewritten", live_tokens=900, common_tokens=4)
    feed = Listed([], Report(node, [slow], is_first=True))

    async def read(query):
        return query(SimpleNamespace(page=lambda *_, **__: []))

    async def scenario(pilot):
        await pilot.press("2")
        await sees(pilot, "▲ history-rewritten")
        await pilot.press("enter")
        await sees(pilot, "In Requests, `d` shows", "d shows where it parted")
        feed.read = read
        await pilot.press("d")
        await sees(pilot, "Where the prompt parted")

    drive(Dashboard(Session(feed, clock=lambda: NOW)), scenario)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("Rules<｜User｜><system-reminder>\nx</system-reminder>\nFix it\nnow<｜Assistant｜>", "Fix it"),
        ("<|user|><environment_context>x</environment_context><|user|>Hello<|assistant|>Hi", "Hello"),
        ("<|im_start|>user\nWhy?<|im_end|>\n", "Why?"),
        ("<｜begin▁of▁sentence｜>You are\nan agent", "You are an agent"),
    ],
)
def test_the_first_line_is_what_the_user_typed(text, line):
    assert first_line(text.encode()) == line


def test_a_request_shows_where_its_prompt_parted(tmp_path):
    old, new = (write_checkpoint(tmp_path, f"The time is {at}. Go on.").name for at in ("10:41", "10:52"))
    other = write_checkpoint(tmp_path, "Another agent's prompt.").name

    def turn(number, conversation, tokens):
        cold = {"source": "cold", "cached_tokens": 0, "output_tokens": 0, "started_at": 0}
        return request(
            number, request_id=str(number), conversation=conversation, prompt_tokens=tokens, **cold
        )

    events = [
        turn(1, "a", 900),
        event(2, ev.StoreEvent, file=old, tokens=900, reason="evict"),
        turn(3, "b", 2000),
        event(4, ev.StoreEvent, file=other, tokens=2000, reason="evict"),
        event(5, ev.StoreEvent, file=new, tokens=900, reason="cold"),
        turn(6, "a", 950),
    ]
    files = replace(
        listing([entry(0, name=old), entry(1, name=new), entry(2, name=other)]), dir=str(tmp_path)
    )
    shown = describe_diff(explain_miss(events[-1], events, files)).plain
    assert "41. Go on." in shown and "52. Go on." in shown
    assert "parted from nothing" in explain_miss(events[2], events, files)


@pytest.mark.parametrize(
    "rest",
    [
        "TOOLS prefill chunk 18192/60005 (30.3%) chunk=236.58 t/s avg=1236.58 t/s 34.626s",
        "gen=1500 TOOLS THINKING decoding chunk=30.00 t/s avg=1236.58 t/s 5.000s",
    ],
)
def test_a_progress_line_keeps_its_speed_at_80_columns(rest):
    short = shortened(f"0720 21:18:50 ds4-server: chat ctx=24576..84581:60005 {rest}")
    assert short.endswith("avg=1236.58 t/s") and len(short) < 75


def test_every_finding_has_a_meaning():
    assert set(FINDINGS) >= {rule.id for rule in RULES}


def test_keys_apply_a_remedy_dismiss_a_finding_and_switch_the_preset(tmp_path):
    home = Home(tmp_path / "home")
    home.create()
    write_model(model := tmp_path / "m.gguf")
    home.config.write_text(f'[server]\nmodel = "{model}"\n[presets.small]\nctx = 4096\n')
    change = SettingChange("server.args", "--kv-cache-cold-max-tokens 60000")
    findings = [replace(FINDING, id="early-eviction"), replace(FINDING, id="slot-stealing", change=change)]
    feed = CannedFeed(Report(status(findings=findings), []))
    feed.home = home

    async def scenario(pilot):
        await sees(pilot, "a applies")
        await pilot.press("a")
        await sees(pilot, "config set")
        assert not load_config(home.config).server.args
        await pilot.press("y")
        await eventually(pilot, lambda: "60000" in load_config(home.config).server.args, "the setting")
        await pilot.press("D")
        await sees(pilot, "enter chooses")
        await pilot.press("down", "enter")
        await sees(pilot, "doctor --dismiss slot-stealing")
        await pilot.press("y")
        notes = pilot.app._notifications
        await eventually(
            pilot, lambda: any("Dismissed slot-stealing" in n.message for n in notes), "dismissal"
        )
        await pilot.press("p")
        await sees(pilot, "small: context 4,096, m.gguf")
        await pilot.press("enter")
        await sees(pilot, "ds4ctl use small")
        await pilot.press("y")
        await eventually(pilot, lambda: load_config(home.config).server.preset == "small", "the preset")
        await pilot.press("p")
        await sees(pilot, "● small", "○ no preset")
        await pilot.press("down", "enter")
        await sees(pilot, "use default")
        await pilot.press("y")
        await eventually(pilot, lambda: load_config(home.config).server.preset is None, "no preset")
        await eventually(pilot, lambda: all(w.group != "commands" for w in pilot.app.workers), "its end")

    drive(Dashboard(Session(feed, clock=lambda: NOW)), scenario)
