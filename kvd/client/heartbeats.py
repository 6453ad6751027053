"""When a client asks whether its daemon lives, and when it takes it for silent."""

import time

_SECONDS = 0.5
_MOST_MISSED = 4  # counted, not timed, so that a client that was itself frozen blames nobody


class Heartbeats:
    def __init__(self) -> None:
        self._missed = 0
        self._next = _next_beat()

    @property
    def silent(self) -> bool:
        return self._missed > _MOST_MISSED

    @property
    def seconds_left(self) -> float:
        return max(0, self._next - time.monotonic())

    def beat(self) -> bool:
        """Whether to send one: one at a time, so that none pile up before a frozen daemon."""
        self._next = _next_beat()
        self._missed += 1
        return self._missed == 1

    def answered(self) -> None:
        self._missed = 0


def _next_beat() -> float:
    """On a beat that all of a node's clients share, so that an idle daemon wakes once for all of them."""
    return (time.monotonic() // _SECONDS + 1) * _SECONDS
