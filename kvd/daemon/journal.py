"""What the daemon records of each transfer: counts, a log line, and a step for `kvd explain`."""

import time
from collections import defaultdict, deque
from collections.abc import Callable

import structlog

from kvd.daemon.tracing import parse_traceparent
from kvd.protocol.errors import AbortedError, Failure, KvdError
from kvd.protocol.inspection import Step, Story
from kvd.protocol.messages import Request, Transfer
from kvd.protocol.status import OPERATIONS, Counters, Histogram

log = structlog.get_logger()

_REMEMBERED_STEPS = 16_384
_STORY_STEPS = 200
_ERROR_CHARACTERS = 500

Observer = Callable[[Step, str], None]  # of a transfer that has ended, and its traceparent


class Journal:
    def __init__(self) -> None:
        self.counters = defaultdict(Counters, {name: Counters() for name in OPERATIONS})
        self.latencies = defaultdict(Histogram, {name: Histogram() for name in OPERATIONS})
        self.observers: list[Observer] = []
        self._open: dict[int, tuple[Step, float]] = {}  # by id() of the request, which need not be hashable
        self._steps: deque[Step] = deque(maxlen=_REMEMBERED_STEPS)

    @property
    def moving(self) -> int:
        """The transfers under way, less the offers, which only wait to be read."""
        return sum(counted.under_way for name, counted in self.counters.items() if name != "offer")

    def began(self, request: Request) -> None:
        if not isinstance(request, Transfer):
            return
        step = Step(request.request_id, request.operation, time.time())
        if request.traceparent and (parent := parse_traceparent(request.traceparent)):
            step.trace_id = parent.trace_id
        self.counters[step.operation].submitted += 1
        self._open[id(request)] = step, time.monotonic()
        if step.request_id or step.trace_id:
            self._steps.append(step)

    def ended(self, request: Request, error: BaseException | None, nbytes: int) -> None:
        """Called once for each transfer, with the very object that began, and for some other requests."""
        context = self._close(request, error, nbytes) if isinstance(request, Transfer) else {}
        if error and not isinstance(error, AbortedError):
            kind, crash = type(request).__name__, None if isinstance(error, KvdError) else error
            log.warning("request failed", kind=kind, cause=str(error), **context, exc_info=crash)
        elif context:
            log.debug("transfer aborted" if error else "transfer done", **context)

    def story(self, part: str) -> Story:
        """A router puts a prefix before the caller's id, and an engine a suffix after it."""
        steps = [step for step in self._steps if part in step.request_id or part == step.trace_id]
        return Story(steps[-_STORY_STEPS:], left_out=max(0, len(steps) - _STORY_STEPS))

    def _close(self, request: Transfer, error: BaseException | None, nbytes: int) -> dict[str, object]:
        """Returns what the logs say of the transfer."""
        step, began = self._open.pop(id(request))
        step.seconds, step.bytes = time.monotonic() - began, nbytes
        counters = self.counters[step.operation]
        counters.bytes += nbytes
        if error:
            counters.failed += 1
            failure = Failure.of(error)
            step.error = f"{failure.kind}: {failure.message}"[:_ERROR_CHARACTERS]
        else:
            counters.completed += 1
            self.latencies[step.operation].observe(step.seconds)
        for observe in self.observers:
            observe(step, request.traceparent)
        context = {"operation": step.operation, "bytes": nbytes, "seconds": round(step.seconds, 6)}
        if step.request_id:
            context["request_id"] = step.request_id
        if step.trace_id and (parent := parse_traceparent(request.traceparent)):
            context |= parent._asdict()
        return context
