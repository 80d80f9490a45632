import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ds4ctl.api.cache import CacheSummary
from ds4ctl.api.host import Disk, Gpu, HostReading, Usage
from ds4ctl.api.status import DaemonInfo, DaemonStatus, PinInfo, ProxyInfo, ServerInfo, Totals
from ds4ctl.api.usage import UsageRow
from ds4ctl.daemon.monitoring import metrics

ROOT = Path(__file__).parents[2]
RULES = ROOT / "packaging/prometheus-rules.yml"
GPU = Gpu("nvidia", 'odd "name" \\ \n\udcff', 50, 1, 2, False, 1, 60, 100.5)
FULL = HostReading(12.5, 8, 4, 2, 0, 1, Usage(150, 3, 2), Disk(9, 5), [GPU, Gpu("amd", None, 0)])
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def render(reading):
    status = DaemonStatus(
        daemon=DaemonInfo(1, "1.0", 1.5),
        server=ServerInfo("serving", "", backend="cuda", restarts=0, started_at=2),
        proxy=ProxyInfo(3, held=0),
        pin=PinInfo(None, "floating"),
        cache=CacheSummary(entries=1, bytes=2, budget_bytes=2**40, excursions=0),
        totals=Totals(),
        host=reading,
    )
    return metrics.render_metrics(
        status, True, ["no-cache"], {"no-cache": 1}, UsageRow(wait_seconds=2.5)
    ).decode()


def promtool(*args, text=None):
    done = subprocess.run(["promtool", *args], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
@pytest.mark.parametrize("reading", [FULL, HostReading()])
def test_the_metrics_are_valid(reading):
    promtool("check", "metrics", text=render(reading))


def test_zero_is_a_sample_and_unknown_is_none():
    lines = render(FULL).splitlines()
    assert "ds4ctl_server_cpu_ratio 1.5" in lines and "ds4ctl_host_swap_used_bytes 0.0" in lines
    assert [line for line in lines if "amd" in line] == ['ds4ctl_gpu_busy_ratio{gpu="1",name="amd"} 0.0']
    assert "ds4ctl_wait_seconds_total 2.5" in lines
    assert not re.search("_host_|_gpu_|_disk_free", render(HostReading()))


def test_the_rules_and_the_manual_name_the_metrics_that_are_served():
    served = set(re.findall(r"# TYPE (\w+)", render(FULL)))
    assert set(re.findall(r"ds4ctl_\w+", RULES.read_text())) <= served
    assert set(re.findall(r"ds4ctl_\w+", (ROOT / "docs/monitoring.md").read_text())) == served


@needs_promtool
def test_the_rules_page_for_a_broken_server_and_not_for_a_stopped_one(tmp_path):
    promtool("check", "rules", RULES)
    series = [
        {"series": name, "values": f"{value}+0x20"}
        for node, stopped in (("broken", 0), ("stopped", 1))
        for name, value in (
            (f'ds4ctl_healthy{{instance="{node}"}}', 0),
            (f'ds4ctl_server_state{{instance="{node}",state="stopped"}}', stopped),
        )
    ]
    firing = {
        "expr": 'count by (instance) (ALERTS{alertstate="firing"})',
        "eval_time": "16m",
        "exp_samples": [{"labels": '{instance="broken"}', "value": 1}],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")
