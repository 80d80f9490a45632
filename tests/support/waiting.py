import time


def until(condition, what="the condition", timeout=30):
    """Poll until `condition()` is truthy, and return it."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(pause)
        # Most conditions ask a daemon, and so take CPU time from what they wait for.
        pause = min(pause * 1.2, 0.06)
    return result
