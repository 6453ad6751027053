"""Counts a client's transfers as the daemon does: those that were sent, and the bytes that it reports."""

from collections import defaultdict

from kvd.client.calls import Call
from kvd.protocol.messages import Result, Transfer
from kvd.protocol.status import Counters


class Tally:
    """Its channel's lock guards it."""

    def __init__(self) -> None:
        self._counters: defaultdict[str, Counters] = defaultdict(Counters)

    def sent(self, call: Call) -> None:
        if isinstance(call.request, Transfer):
            self._counters[call.request.operation].submitted += 1

    def ended(self, call: Call, result: Result | None) -> None:
        """With no result, the daemon has gone or is silent."""
        if not isinstance(call.request, Transfer):
            return
        counters = self._counters[call.request.operation]
        if result and not result.failure:
            counters.completed += 1
            counters.bytes += result.nbytes
        else:
            counters.failed += 1

    def take(self) -> dict[str, Counters]:
        taken = dict(self._counters)
        self._counters.clear()
        return taken
