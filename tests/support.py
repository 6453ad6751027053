"""Helpers for all tests."""

import time
from pathlib import Path


def eventually(condition, seconds=20):
    """Wait for something that must happen. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return result


def holds_nothing(daemon):
    status = daemon.status()
    busy = [cache for cache in status.caches if cache.offered_blocks or cache.filling_blocks]
    return not (status.offers or status.claims or status.requests or busy)


def arena_files(pid):
    """The arenas that one of the test's own processes has open."""
    found = []
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        try:
            if "kvd-arena" in str(fd.readlink()):
                found.append(fd)
        except FileNotFoundError:
            continue
    return found
