import threading

from ds4ctl.daemon.monitoring.profiler import Samples
from tests.support.waiting import until


def test_a_working_thread_is_told_from_a_waiting_one():
    samples, stop, spinning = Samples(), threading.Event(), [True]

    def spin():
        while spinning:
            pass

    threads = [threading.Thread(target=spin, name="works"), threading.Thread(target=stop.wait, name="waits")]
    for thread in threads:
        thread.start()
    for _ in range(50):
        samples.take()
        stop.wait(0.001)
    spinning.clear()
    stop.set()
    shares = {thread["name"]: thread["busy_share"] for thread in samples.threads()}
    assert shares["waits"] < 0.5 < shares["works"]
    assert any(f["name"].endswith(".spin") and f["own_share"] > 0.5 for f in samples.functions())


def test_profile_shows_what_a_running_daemon_holds(node):
    node.run("profile", expect=3)
    node.up()
    found = node.json("profile", "--seconds", 1)
    assert {"MainThread", "recording"} <= {thread["name"] for thread in found["threads"]}
    assert found["resident_bytes"] > 2**20 and found["descriptors"] > 3
    assert "click" in found["packages"] and not {"numpy", "textual", "tiktoken"} & set(found["packages"])
    assert "Descriptors" in node.run("profile", "--seconds", 0).stdout


def test_hanging_up_ends_the_sampling(node):
    def is_sampling():
        return "profiler" in (thread["name"] for thread in node.call("profile", seconds=0)["threads"])

    node.up()
    command = node.spawn("profile", "--seconds", "3600")
    until(is_sampling, "the sampling to begin")
    command.kill()
    until(lambda: not is_sampling(), "the sampling to end")
