"""Waiting on conditions."""

import time

TIMEOUT = 90


def wait_for(condition, what, timeout=TIMEOUT, longest_pause=0.8):
    """Polls until `condition()` is truthy, and returns its value. `what` may be a callable."""
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        if waited > timeout:
            raise AssertionError(f"Waited {timeout} s in vain for {what() if callable(what) else what}")
        # Ever more slowly: most conditions list objects, which takes CPU from what they wait for.
        time.sleep(min(0.05 + waited / 4, longest_pause))
    return result
