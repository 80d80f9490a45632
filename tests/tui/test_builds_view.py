"""The Builds view: on builds laid out in a home, and on a real daemon."""

from asyncio import to_thread

import pytest
from msgspec.structs import replace

from ds4ctl.api.bench import BuildBench
from ds4ctl.api.builds import BuildEntry, Commit, PatchInfo, UpdateCheck
from ds4ctl.api.status import PinInfo
from ds4ctl.build.history import edit_history
from ds4ctl.build.store import Build, BuildStore
from ds4ctl.cache.indexer import Indexer
from ds4ctl.cache.target import CacheTarget
from ds4ctl.demo.repository import add_commit
from ds4ctl.ds4.source_features import Traits
from ds4ctl.home import Home
from ds4ctl.tui.app import Dashboard
from ds4ctl.tui.feeds.daemon import DaemonFeed
from ds4ctl.tui.feeds.feed import Outage, Report
from ds4ctl.tui.session import Session
from ds4ctl.tui.views.builds import wording as builds_wording
from tests.support.captures import capture_log
from tests.support.repos import git
from tests.support.waiting import until
from tests.tui.canned import COMMIT, NOW, CannedFeed, status
from tests.tui.driving import drive, eventually, screen, sees

BUILDS = [
    ("7d1e0c55aa" * 4, "Fuse the indexer kernels", "bad"),
    (COMMIT, "Speed up [bold]long[/] prefills", "verified"),
    ("b030961f27" * 4, "Log the cause of a miss", "served"),
]
WAITING = [
    Commit("c41f9be803" * 4, "Fix the fused kernels on older GPUs", NOW - 3600),
    Commit(BUILDS[0][0], BUILDS[0][1], NOW - 90_000),
]


@pytest.fixture
def feed():
    feed = CannedFeed(Report(status(), [], is_first=True))
    home = feed.home = Home.find()
    home.state.mkdir(parents=True)
    store = BuildStore(home.builds)
    with edit_history(home.build_history) as history:
        for days, (commit, subject, verdict) in enumerate(BUILDS, 1):
            with store.draft() as folder:
                build = Build(
                    commit[:12], commit, subject, "metal", {}, None, folder, NOW - days * 86400, Traits()
                )
                build.binary.touch(0o755)
                store.publish(build)
            history.verdicts[build.id] = verdict
        history.current, history.previous = COMMIT[:12], BUILDS[2][0][:12]
        history.replaced[history.current] = history.previous
        history.bad[BUILDS[0][0]] = "it exited with SIGABRT on its first request"
    logs = []
    for name, capture in ((history.previous, "may-mixed"), (history.current, "august-mixed")):
        logs.append(home.state / f"{len(logs)}.log")
        logs[-1].write_bytes(capture_log(capture))
        indexer = Indexer(home.database, logs.copy, CacheTarget(None, build=name))
        while not indexer.read_log():
            pass
        indexer.close()
    return feed


def on_builds(feed, scenario, size=(80, 24), **options):
    async def opened(pilot):
        await pilot.press("5")
        await scenario(pilot, pilot.app.view)

    drive(Dashboard(Session(feed, **options)), opened, size)


def checked(commits, patches=()):
    return UpdateCheck(COMMIT, commits[0].commit, commits, list(patches))


def offered(pilot):
    return set("cubpx") & set(pilot.app.screen.active_bindings)


async def agree(pilot, key, question):
    def endings():
        return sum(text.startswith(("✓", "✖")) for _, text, _ in view.output._kept)

    view = pilot.app.view
    before = endings()
    await pilot.press(key)
    await sees(pilot, question, "Runs: ds4ctl")
    await pilot.press("y")
    # A quick command can end between two looks.
    await eventually(pilot, lambda: offered(pilot) == {"x"} or endings() > before, "the command to start")


async def ended(pilot):
    await eventually(pilot, lambda: "u" in offered(pilot), "the command to end")


@pytest.mark.parametrize(("size", "keys"), [((80, 24), "5"), ((160, 40), "5t")], ids=["small", "light-large"])
def test_scene(feed, size, keys, snap_compare):
    async def arrange(pilot):
        await pilot.press(*keys)
        await sees(pilot, "● current", "✖ bad", "SIGABRT", "Press c")
        pilot.app.view.check = checked(WAITING)
        pilot.app.view.show_session()
        await sees(pilot, "2 commits waiting")

    assert snap_compare(Dashboard(Session(feed, clock=lambda: NOW)), terminal_size=size, run_before=arrange)


def test_patches_show_their_state_on_the_tip_and_a_bad_tip_is_not_waiting(feed):
    names = ("pr/489", "[bold]x.patch", "pr/7")
    carried = tuple(PatchInfo(name, "applied", "a" * 12, "Fix") for name in names)
    on_tip = [
        replace(carried[0], state="conflict", files=("ds4.c",)),
        replace(carried[1], state="merged"),
        replace(carried[2], moved_to="b" * 40),
    ]
    patched = replace(status(), pin=PinInfo(COMMIT, "pinned", None, "v2", carried))

    async def scenario(pilot, view):
        await sees(pilot, "from v2", "Patches (3)", "[bold]x.patch", "not checked")
        view.check = checked([replace(WAITING[1], bad="it crashed")], on_tip)
        await sees(pilot, "✖ conflict", "in ds4.c", "○ merged", "new head", "the tip is marked bad")
        assert "waiting" not in screen(pilot.app)

    patched_feed = CannedFeed(Report(patched, [], is_first=True))
    patched_feed.home = feed.home
    on_builds(patched_feed, scenario)


def test_what_bench_found_is_shown(feed):
    found = BuildBench(NOW, "model.gguf", 255.5, 21.5, "15% slower than b030961f27", is_slower=True)
    with edit_history(feed.home.build_history) as history:
        history.note_bench(BuildStore(feed.home.builds).get(history.current), found)

    async def scenario(pilot, view):
        view.check = checked([replace(WAITING[0], slow="9% slower than abc")])
        await sees(pilot, "255.5", "21.5", "bench: 15% slower than", "▼ 9% slower than abc")

    on_builds(feed, scenario, size=(120, 34))


def test_a_slower_build_is_marked_in_words():
    build = BuildEntry("id", COMMIT, "", "metal", NOW, slower=True, prefill_speed=250.0, prefill_ratio=0.7)
    assert builds_wording.speed(build, "prefill") == ("▼ 250.0", "warn")
    assert builds_wording.speed(build, "decode")[0] == "n/a"
    assert builds_wording.change(build, "prefill")[0] == "-30%"
    assert builds_wording.problem(build) == "prefill is 30% slower than the build before"


def test_guard_rails_outages_and_hostile_text_leave_the_cursor_alone(feed):
    reason = "The checkout has [/changes]:\n" + "\n".join(f" M \x1b[2Jfile{n}" for n in range(20))

    async def scenario(pilot, view):
        await sees(pilot, "Speed up [bold]long[/]")
        await pilot.press("j")
        feed.push(Report(status(pin={"mode": "frozen", "reason": reason}, daemon={"activity": "[b]cc"}), []))
        await sees(pilot, "frozen", "▲ The checkout has [/changes]:", "has the rest", "▸ [b]cc", "Press c")
        assert "\x1b" not in screen(pilot.app)
        feed.push(Outage("The daemon went away.", ""))
        await sees(pilot, "No daemon", "ds4ctl up")
        assert view.builds.current.commit == COMMIT
        await pilot.press("enter")
        await sees(pilot, COMMIT, "Build id")

    on_builds(feed, scenario, size=(100, 24))


def test_output_follows_its_end_until_the_operator_moves_up(feed):
    async def scenario(pilot, view):
        for number in range(100):
            view.output.add(f"[line {number}] \x1b[31mred")
        await sees(pilot, "[line 99] red")
        view.output.action_move(-5)
        view.output.add("newest")
        await eventually(pilot, lambda: len(view.output.rows) == 101, "the line")
        assert view.output.current[1] == "[line 94] red" and "newest" not in screen(pilot.app)

    on_builds(feed, scenario, size=(140, 30))


def test_readonly_can_only_check_and_an_empty_home_says_what_to_do():
    async def scenario(pilot, view):
        await sees(pilot, "Waiting for the daemon", "Reading the builds")
        view.session.feed.push(Outage("No daemon.", ""))
        await sees(pilot, "Nothing is built yet")
        assert offered(pilot) == {"c"}

    on_builds(CannedFeed(), scenario, readonly=True)


@pytest.mark.soak
def test_check_pin_update_and_roll_back_on_a_real_daemon(node):
    # An instant prefill can be logged as 0.000s, which gives no speed.
    node.env["DS4_SIM_PREFILL_TPS"] = "100000"
    node.up()
    node.ask()
    second, third = add_commit(node.repo, "Second [/x]"), add_commit(node.repo, "Third")

    async def scenario(pilot, view):
        await sees(pilot, "● current", "Press c")
        await eventually(pilot, lambda: view.builds.current.prefill_speed, "the speed of the build")
        assert not git(node.home.checkout, "for-each-ref", "--format=%(objectname)").count(third)
        await pilot.press("c")
        await sees(pilot, "2 commits waiting", "Second [/x]", "Third")
        assert git(node.home.checkout, "for-each-ref", "--format=%(objectname)").count(third)
        await pilot.press("tab", "j")
        await agree(pilot, "p", f"Pin {second[:10]}")
        await ended(pilot)
        await sees(pilot, "✓ Done", "Press c", "✓ verified")
        assert node.pin == second
        await agree(pilot, "u", "newest upstream commit")
        await pilot.press("3")
        await to_thread(until, lambda: node.pin == third)
        await pilot.press("5")
        await sees(pilot, "(Third) is serving")
        await ended(pilot)
        await pilot.press("b")
        await sees(pilot, "previous build?")
        await pilot.press("n")
        assert "u" in offered(pilot)
        await agree(pilot, "b", "previous build?")
        await ended(pilot)
        assert node.pin == node.server()["commit"] == second

    on_builds(DaemonFeed(node.home, "test"), scenario)


@pytest.mark.soak
def test_an_update_can_be_cancelled_and_a_refusal_or_a_failed_fetch_is_shown(node):
    pid = node.up()["pid"]
    add_commit(node.repo, "Second")
    node.set_faults("hold")
    reply = node.ask_in_background()

    async def scenario(pilot, view):
        await sees(pilot, "● current")
        await agree(pilot, "u", "newest upstream commit")
        await sees(pilot, "Pending until the server is idle", "Waiting for open requests")
        assert offered(pilot) == {"x"}
        await pilot.press("x")
        await sees(pilot, "Cancelled")
        await eventually(pilot, lambda: not node.server()["pending"], "the daemon to let go")
        assert (node.server()["pid"], node.pin) == (pid, node.first_commit)
        (node.home.checkout / "notes.txt").write_text("mine")
        await agree(pilot, "u", "newest upstream commit")
        await sees(pilot, "Refused by a guard rail", "notes.txt")
        node.repo.rename(node.folder / "moved")
        await pilot.press("c")
        await sees(pilot, "Failed, with exit code", "not checked")

    on_builds(DaemonFeed(node.home, "test"), scenario, size=(160, 50))
    node.set_faults()
    reply.result()
