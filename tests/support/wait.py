"""Waiting on conditions."""

import time

TIMEOUT = 90


def wait_for(condition, what, timeout=TIMEOUT):
    """Polls until `condition()` is truthy, and returns its value. `what` may be a callable."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        if waited > timeout:
            raise AssertionError(f"Waited {timeout} s in vain for {what() if callable(what) else what}")
        time.sleep(0.05 if waited < 1 else 0.2)
    return result
