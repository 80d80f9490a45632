from contextlib import suppress

import pytest

from tests.support.ports import free_port
from tests.support.proxied import fetch
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def test_a_server_whose_every_reply_fails_is_unhealthy_and_is_restarted(node):
    metrics = free_port()
    node.set("metrics.listen", f"127.0.0.1:{metrics}")
    server = node.up()
    length = node.ask().prompt_tokens + 5
    until(
        lambda: node.status()["context"] == {"tokens": length, "limit": server["ctx"]}, "the context's fill"
    )
    assert f"{length:,} of {server['ctx']:,} tokens" in node.run("status").stdout

    node.set_faults("error-on-request", "hold-load")
    for seed in range(3):
        with suppress(OSError):
            node.ask(seed=seed)
    until(lambda: fetch(metrics, "/health")[0] == 503, "/health to fail")
    node.set_faults()
    assert "3 replies in a row failed" in node.until_state("serving", other_than=server["pid"])["reason"]
    until(lambda: [each["id"] for each in node.status()["findings"]] == ["replies-failing"], "the finding")
    assert [each["id"] for each in node.json("doctor")["findings"]] == ["replies-failing"]
