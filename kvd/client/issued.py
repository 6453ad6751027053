"""The calls that a client knows by their tickets."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from kvd.client.calls import Call, new_future
from kvd.protocol import limits
from kvd.protocol.errors import Failure, TicketError
from kvd.protocol.ticket import Meeting, Ticket

# Several caches of one client may take part in one push, so a meeting goes with a handle.
Name = Ticket | tuple[Meeting, str | None]


class Issued:
    def __init__(self) -> None:
        self._sending: dict[Name, Call] = {}  # a cache that pushes to itself has two calls under one name
        self._lock = threading.Lock()
        self._live: dict[Name, Call] = {}
        # Not as exceptions: one that has been raised keeps its callers' frames, and their tensors, alive.
        self._ended: OrderedDict[Name, Failure | None] = OrderedDict()

    def add(self, name: Name, call: Call) -> None:
        if call.reads and self._sending.setdefault(name, call) is call:
            call.end.add_done_callback(lambda _: self._sending.pop(name))
        with self._lock:
            if self._live.setdefault(name, call) is not call:
                return  # the daemon refuses the second
        call.end.add_done_callback(lambda end: self._end(name, end.exception()))

    def live(self, name: Name) -> Call | None:
        return self._sending.get(name) or self._live.get(name)

    def finished(self, name: Name) -> Future[None]:
        with self._lock:
            if call := self._live.get(name):
                return call.end
            unknown = TicketError("this client did not issue the ticket, or its transfer ended long ago")
            outcome = self._ended.get(name, Failure.of(unknown))
        future = new_future()
        future.set_exception(outcome.error()) if outcome else future.set_result(None)
        return future

    def freed(self, name: Name) -> Future[None]:
        if call := self.live(name):
            return call.freed
        future = new_future()
        future.set_result(None)
        return future

    def _end(self, name: Name, error: BaseException | None) -> None:
        with self._lock:
            del self._live[name]
            self._ended[name] = Failure.of(error) if error else None
            if len(self._ended) > limits.REQUESTS_PER_CLIENT:
                self._ended.popitem(last=False)
