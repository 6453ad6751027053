"""A client's unfinished requests."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from kvd.protocol import limits
from kvd.protocol import messages as m
from kvd.protocol.changes import Change
from kvd.protocol.codec import encode
from kvd.protocol.errors import CapacityError, InvalidRequestError, KvdError

_READERS = m.Offer | m.Push | m.Save  # of a cache's blocks
_WRITERS = m.Pull | m.Expect | m.Load
_ANSWERED = m.Offer | m.Expect | m.Reserve  # before their end
_PARKED = m.Offer | m.Push  # perhaps


def new_future() -> Future[Any]:
    """A future that cannot be cancelled: it would then be done while its blocks are still in use."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def succeeded() -> Future[None]:
    future = new_future()
    future.set_result(None)
    return future


def failed(error: KvdError) -> Future[Any]:
    future = new_future()
    future.set_exception(error)
    return future


class Call:
    """One request. `answer` is its first result and `end` its last; most requests have only one.

    `freed` is done when its blocks are: for an offer that moves to RAM, that is before its end.
    """

    def __init__(self, request: m.Request | m.MemoryRequest, *, fd: int | None = None) -> None:
        self.request = request
        self.fd = fd
        try:
            self.data = encode(request)
        except (TypeError, UnicodeError) as error:
            raise InvalidRequestError(f"the request cannot be sent: {error}") from None
        if len(self.data) > limits.MESSAGE_BYTES:
            raise CapacityError(f"the request is larger than {limits.MESSAGE_BYTES:,} bytes")
        self.end = new_future()
        self.answer = new_future() if isinstance(request, _ANSWERED) else self.end
        self.freed = new_future() if isinstance(request, _PARKED) else self.end
        self.advances: list[m.Advance | m.Retell] = []  # that came while it waited for a daemon
        self.deadline: float | None = None  # while it waits for a daemon
        self.aborted = False
        self.handles = _handles(request)
        self.reads = isinstance(request, _READERS)
        self.writes = isinstance(request, _WRITERS)
        self.borrows = False  # it reads the blocks of another client's cache
        self.fills_gpu = False
        self.cause: KvdError | None = None  # why the client itself aborted it
        self.on_changes: Callable[[list[Change]], None] = lambda _: None  # for a watch

    @property
    def harmless_to_drop(self) -> bool:
        """Whether the caller may stop waiting for a silent daemon: no block can be touched for this call."""
        if isinstance(self.request, m.Offer):
            return not self.answer.done()  # nobody has its ticket
        return isinstance(self.request, m.Create | m.Adopt | m.Free | m.Lookup | m.Reserve)

    def finish(self, error: KvdError | None, value: object = None) -> None:
        for future in (self.end,) if self.answer is self.end else (self.answer, self.end):
            if not future.done():
                if error:
                    future.set_exception(self.cause or error)
                else:
                    future.set_result(value)
        if self.freed is not self.end:
            self.free()

    def free(self) -> None:
        if not self.freed.done():
            self.freed.set_result(None)


def _handles(request: m.Request | m.MemoryRequest) -> tuple[str, ...]:
    if handle := getattr(request, "handle", None):
        return (handle,)
    return tuple(getattr(request, "handles", ()))
