"""A node that an earlier release is running is handed to this one, with no restart of the server."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest

from ds4ctl.demo.repository import add_commit
from tests.support.command import ds4ctl
from tests.support.soak import variants
from tests.support.stored_home import as_far_as

ROOT = Path(__file__).parent.parent
RELEASES = {"0.2.0": "021861a", "0.1.0": "df180a2"}
DOCUMENTS = (["status"], ["builds"], ["pin"], ["events"], ["cache", "ls"], ["cache", "stats"], ["doctor"])


@pytest.fixture(params=variants(*RELEASES.values()), ids=RELEASES)
def release(request, tmp_path):
    """A folder that holds the release's package."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", request.param, "ds4ctl"], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this clone's history does not reach {request.param}")
    folder = tmp_path / "release"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def field_paths(value, path=()):
    """The path of every field in a JSON document, with a list's items taken together."""
    if isinstance(value, dict):
        return {path}.union(*(field_paths(item, (*path, key)) for key, item in value.items()))
    if isinstance(value, list):
        return {path}.union(*(field_paths(item, path) for item in value))
    return {path}


def test_a_running_node_is_taken_over_from_a_release(node, release, request):
    has_proxy = "0.1.0" not in request.node.name
    old_env = {name: value for name, value in node.env.items() if name != "DS4CTL_TIMINGS"}
    old_env["PYTHONPATH"] = str(release)

    def run_old(*args):
        return ds4ctl(*args, env=old_env, cwd=release).stdout

    node.set("cache.budget", "128MiB")
    node.set("cache.guard_seconds", 0)
    if has_proxy:
        node.set("proxy.enabled", True)
    run_old("up")
    add_commit(node.repo, "A second build")
    run_old("update", "--now")
    # The old daemons pair a store with its file by length, and mix up instant stores of one length.
    for seed in (1, 2, 1, 3, 4):
        node.ask(1500 + 20 * seed, seed)
    before = {" ".join(args): json.loads(run_old(*args, "--json")) for args in DOCUMENTS}
    old_status = before["status"]
    assert psutil.Process(old_status["daemon"]["pid"]).environ()["PYTHONPATH"] == str(release)
    assert old_status["totals"]["stores"] and len(before["builds"]) == 2
    # The package is upgraded first, so its commands meet the old daemon.
    assert "`ds4ctl restart --daemon`" in node.run("status", expect=1).stderr

    node.run("restart", "--daemon")

    after = {" ".join(args): node.json(*args) for args in DOCUMENTS}
    status = after["status"]
    assert psutil.Process(status["daemon"]["pid"]).environ().get("PYTHONPATH") != str(release)
    assert node.server_pids() == [old_status["server"]["pid"]]
    for field in ("pid", "state", "commit", "url", "started_at", "restarts", "pending", "healthy"):
        assert status["server"][field] == old_status["server"][field], field
    assert as_far_as(old_status["totals"], status["totals"]) == old_status["totals"]
    assert as_far_as(before["builds"], after["builds"]) == before["builds"]
    assert as_far_as(before["pin"], after["pin"]) == before["pin"]
    assert as_far_as(before["events"], after["events"][: len(before["events"])]) == before["events"]
    assert status["warnings"] == old_status["warnings"]
    for name, document in before.items():
        assert field_paths(document) <= field_paths(after[name]), name

    node.ask(1500, 5)
    assert node.status()["totals"]["requests"] == old_status["totals"]["requests"] + 1
    node.run("rollback", "--now")
    assert node.until_state("serving")["commit"] == node.first_commit
    # A node that had no proxy gets one at its server's next start.
    assert bool(status["proxy"]) == has_proxy and node.status()["proxy"]
