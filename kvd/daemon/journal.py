"""What the daemon records of each transfer."""

import structlog

from kvd.protocol.errors import AbortedError, KvdError
from kvd.protocol.messages import Request, Transfer
from kvd.protocol.status import Counters

log = structlog.get_logger()


class Journal:
    def __init__(self) -> None:
        self.counters = {name: Counters() for name in ("offer", "pull", "push", "expect", "save", "load")}

    def began(self, request: Request) -> None:
        if isinstance(request, Transfer):
            self.counters[request.operation].submitted += 1

    def ended(self, request: Request, error: BaseException | None, nbytes: int) -> None:
        """Called once for each transfer, and for other requests unless they are answered at once."""
        if isinstance(request, Transfer):
            counters = self.counters[request.operation]
            counters.failed += bool(error)
            counters.completed += not error
            counters.bytes += nbytes
        if error and not isinstance(error, AbortedError):
            crash = None if isinstance(error, KvdError) else error
            log.warning("request failed", kind=type(request).__name__, cause=str(error), exc_info=crash)
