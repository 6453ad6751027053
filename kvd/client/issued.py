"""The calls that a client knows by their tickets."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from kvd.client.calls import Call, failed, succeeded
from kvd.protocol import limits
from kvd.protocol.errors import Failure, TicketError
from kvd.protocol.ticket import Meeting, Ticket

# Several caches of one client may take part in one push, so a meeting goes with a handle.
Name = Ticket | tuple[Meeting, str | None]
_Key = tuple[Name, bool]  # and whether the call sends: one cache may be both sides of a push


class Issued:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._live: dict[_Key, Call] = {}
        # Not as exceptions: one that has been raised keeps its callers' frames, and their tensors, alive.
        self._ended: OrderedDict[_Key, Failure | None] = OrderedDict()

    def add(self, name: Name, call: Call) -> None:
        key = name, call.reads
        with self._lock:
            if self._live.setdefault(key, call) is not call:
                return  # the daemon refuses the second
        call.end.add_done_callback(lambda end: self._end(key, end.exception()))

    def sending(self, name: Name) -> Call | None:
        return self._live.get((name, True))

    def receiving(self, name: Name) -> Call | None:
        return self._live.get((name, False))

    def finished(self, name: Name) -> Future[None]:
        with self._lock:
            if call := self.receiving(name) or self.sending(name):
                return call.end
            for key in ((name, False), (name, True)):
                if key in self._ended:
                    return failed(failure.error()) if (failure := self._ended[key]) else succeeded()
        return failed(TicketError("this client did not issue the ticket, or its transfer ended long ago"))

    def freed(self, name: Name) -> Future[None]:
        call = self.sending(name) or self.receiving(name)
        return call.freed if call else succeeded()

    def _end(self, key: _Key, error: BaseException | None) -> None:
        with self._lock:
            del self._live[key]
            self._ended[key] = Failure.of(error) if error else None
            if len(self._ended) > limits.REQUESTS_PER_CLIENT:
                self._ended.popitem(last=False)
