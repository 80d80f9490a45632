import json
from dataclasses import replace

import pytest

from ds4ctl.build.store import packaged_build
from ds4ctl.config.load import parse_config
from ds4ctl.ds4.flags import COLD_MAX_FLAG as COLD
from ds4ctl.ds4.flags import CONTINUED_FLAG as INTERVAL
from ds4ctl.home import Home
from ds4ctl.server.launch import plan_launch
from ds4ctl.server.preflight import program_failure, with_known_flags
from ds4ctl.server.setup import Setup

OLD_INIT = [INTERVAL, "12288", COLD, "100000"]


def plan(folder, args=(), preset=None, preset_args=None):
    """A preset is loaded as a request loads it, with no change to the config."""
    text = f'[server]\nmodel = "m.gguf"\nargs = {json.dumps(args)}\n[presets.big]\nctx = 250000\n'
    text += "" if preset_args is None else f"args = {json.dumps(preset_args)}"
    config, build = parse_config(text.encode(), folder / "config.toml"), packaged_build(folder / "ds4", "cpu")
    return plan_launch(Home(folder), Setup.of(config.with_preset(preset), build).on(config), build)


@pytest.mark.parametrize(
    ("args", "preset", "preset_args", "interval", "cold"),
    [
        ([], None, None, 12_288, 100_000),
        (["--threads", "4"], None, None, 12_288, 100_000),
        (["--prefill-chunk", "8192", "--ctx", "300"], None, None, 16_384, 512),
        ([INTERVAL, "0"], None, None, 0, 100_000),
        ([], "big", None, 12_288, 250_000),
        (OLD_INIT, None, None, 12_288, 100_000),
        (OLD_INIT, "big", None, 12_288, 250_000),
        (["--quality", *OLD_INIT], "big", ["--prefill-chunk", "8192"], 16_384, 250_000),
        (OLD_INIT, "big", [COLD, "100000"], 12_288, 100_000),
        ([INTERVAL, "12288", COLD, "60000"], "big", None, 12_288, 60_000),
        ([COLD, "100000"], "big", ["--quality"], 12_288, 100_000),
    ],
)
def test_the_tuned_flags_apply_unless_the_operator_chose_others(
    tmp_path, args, preset, preset_args, interval, cold
):
    launch = plan(tmp_path, args, preset, preset_args)
    assert (launch.flags.continued, launch.flags.cold_max) == (interval, cold)
    assert launch.args.count(COLD) == launch.args.count(INTERVAL) == 1


@pytest.mark.parametrize(("args", "preset"), [([], None), (OLD_INIT, "big")])
def test_a_server_of_an_earlier_release_is_not_restarted_for_them(tmp_path, args, preset):
    wanted = plan(tmp_path, args, preset)
    running = replace(wanted, tuned_args=(), resolved_args=None)
    assert running.args != wanted.args and running.differences(wanted) == []


def test_a_worker_gets_none(tmp_path):
    assert COLD not in plan(tmp_path, ["--role", "worker"]).args


@pytest.mark.parametrize("unknown", [COLD, INTERVAL, "--other"])
def test_a_build_that_lacks_one_still_starts(tmp_path, unknown):
    refusal = f'echo "ds4-server: unknown option: {unknown}" >&2; exit 2'
    (tmp_path / "ds4").write_text(f'#!/bin/sh\ncase "$*" in *{unknown}*) {refusal};; esac\necho ds4\n')
    (tmp_path / "ds4").chmod(0o755)
    launch = plan(tmp_path)
    assert program_failure(launch) is None
    assert (COLD in with_known_flags(launch).args) == (unknown == "--other")
