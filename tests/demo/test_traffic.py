import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ds4ctl.demo.traffic import DEMO_BUDGET_MIB, DEMO_ERA, Conversation, filler, run_traffic


def test_a_failed_turn_is_not_remembered(server):
    server.start("--ctx", 200)
    talk = Conversation(server.url, "Be brief.")
    first = talk.say("hello")
    with pytest.raises(OSError, match="HTTP 400"):
        talk.say(filler(200))
    assert talk.say("again").cached_tokens == first.prompt_tokens + first.completion_tokens


def test_traffic_shows_everything_and_outlasts_a_restart(server):
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        traffic = pool.submit(run_traffic, server.url, stop)
        try:
            server.start("--kv-disk-space-mb", DEMO_BUDGET_MIB, era=DEMO_ERA)
            server.logs("kv cache evicted")
            log = server.log
            assert server.stop() == 0
            server.start(era=DEMO_ERA)
            server.logs("kv cache hit")
        finally:
            stop.set()
    traffic.result()
    assert "kv cache hit" in log.partition("kv cache evicted")[0]
    stored = re.findall(r"stored .* size=(\S+)", log.partition("kv cache evicted")[0])
    assert sum(map(float, stored)) > DEMO_BUDGET_MIB
