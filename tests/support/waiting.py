import time


def until(condition, what="the condition", timeout=30):
    """Poll until `condition()` is truthy, and return it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return result
