import time


def wait_for(condition, what, seconds=90):
    """Return the first true value of `condition()`. A costly one is asked less often, to spare the cores."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(min(0.8, 0.04 + 4 * (time.monotonic() - asked)))
