"""A polling helper for conditions that another process establishes."""

import time


def wait_until(condition, timeout=300):
    """Poll `condition` until it returns true. The test fails after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)
