import asyncio
import json
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import pytest

from ds4ctl.api.host import Disk, Gpu, HostReading, Usage
from ds4ctl.daemon.http import MOST_CLIENTS, Response, Route, WebServer
from ds4ctl.daemon.monitoring import metrics
from tests.support.node import free_port

ROOT = Path(__file__).parents[2]
RULES = ROOT / "packaging/prometheus-rules.yml"
TOTALS = "requests prompt_tokens cached_tokens stores disk_hits live_misses evictions live_hits stored_bytes"
GPU = Gpu("nvidia", 'odd "name" \\ \n\udcff', 50, 1, 2, False, 1, 60, 100.5)
FULL = HostReading(12.5, 8, 4, 2, 0, 1, Usage(150, 3, 2), Disk(9, 5), [GPU, Gpu("amd", None, 0)])
needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")


def render(reading):
    status = {
        "daemon": {"version": "1.0", "started_at": 1.5},
        "server": {"state": "serving", "commit": None, "backend": "cuda", "restarts": 0, "started_at": 2},
        "cache": {"entries": 1, "bytes": 2, "budget_bytes": 2**40, "excursions": 0},
        "totals": dict.fromkeys([*TOTALS.split(), "deletions"], 1),
        "requests": [],
        "host": msgspec.to_builtins(reading),
    }
    return metrics.render_metrics(status, True, ["no-cache"], {"no-cache": 1})


def promtool(*args, text=None):
    done = subprocess.run(["promtool", *args], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_promtool
@pytest.mark.parametrize("reading", [FULL, HostReading()])
def test_the_metrics_are_valid(reading):
    promtool("check", "metrics", text=render(reading))


def test_zero_is_a_sample_and_unknown_is_none():
    lines = render(FULL).splitlines()
    assert "ds4ctl_server_cpu_ratio 1.5" in lines and "ds4ctl_host_swap_used_bytes 0" in lines
    assert [line for line in lines if "amd" in line] == ['ds4ctl_gpu_busy_ratio{gpu="1",name="amd"} 0.0']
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


def with_listener(trial, patience=30):
    async def echo(body):
        return Response(200, f"got {body.decode()}")

    async def run():
        server = WebServer({"/get": Route("GET", echo), "/post": Route("POST", echo, 8)}, patience)
        await server.open(("127.0.0.1", free_port()))
        try:
            return await trial(server.address)
        finally:
            server.close()

    return asyncio.run(run())


async def exchange(address, request):
    reader, writer = await asyncio.open_connection(*address)
    writer.write(request)
    answer = await reader.read()
    writer.close()
    return answer


@pytest.mark.parametrize(
    ("sent", "status", "ending"),
    [
        (b"GET /get?x=1 HTTP/1.1\r\nHost: x\r\n\r\n", 200, b"got "),
        (b"GET /get HTTP/1.0\n\n", 200, b"got "),
        (b"HEAD /get HTTP/1.1\r\n\r\n", 200, b"\r\n\r\n"),
        (b"POST /post HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", 200, b"got hi"),
        (b"POST /post HTTP/1.1\r\nContent-Length: 9\r\n\r\n", 413, b"8 bytes\n"),
        (b"POST /post HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 411, b"Content-Length\n"),
        (b"POST /post HTTP/1.1\r\nContent-Length: 1\r\n\r\n\xff", 500, b"cause\n"),
        (b"DELETE /get HTTP/1.1\r\n\r\n", 405, b"Use GET\n"),
        (b"GET / HTTP/1.1\r\n\r\n", 404, b"/get or /post\n"),
        (b"\x16\x03\x01\xff\n", 400, b"request\n"),
        pytest.param(b"GET /" + b"x" * 100_000, 400, b"\n", id="endless line"),
        pytest.param(b"GET /get HTTP/1.1\r\n" + b"A: b\r\n" * 9000, 400, b"too long\n", id="endless head"),
    ],
)
def test_answers(sent, status, ending):
    answer = with_listener(lambda address: exchange(address, sent))
    assert answer.startswith(b"HTTP/1.1 %d " % status) and answer.endswith(ending)


def test_a_slow_client_is_dropped():
    assert with_listener(lambda address: exchange(address, b"GET /get HTT"), patience=0.1) == b""


def test_idle_clients_make_room():
    async def trial(address):
        idle = [await asyncio.open_connection(*address) for _ in range(MOST_CLIENTS)]
        answer = await exchange(address, b"GET /get HTTP/1.1\r\n\r\n")
        assert answer.endswith(b"got ") and await idle[0][0].read() == b""
        for _, writer in idle:
            writer.close()

    with_listener(trial, patience=600)
