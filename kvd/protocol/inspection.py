"""What an operator may ask on the health socket, beside a heartbeat and the status."""

import msgspec

from kvd.protocol.errors import Failure
from kvd.protocol.messages import Label, Message


class Explain(Message, frozen=True):
    """Answered with a Story."""

    part: Label  # of a request id, or a whole trace id


class Step(msgspec.Struct, gc=False):
    """One transfer of a request."""

    request_id: str
    operation: str
    began: float  # Unix time
    trace_id: str = ""
    seconds: float | None = None  # None: under way
    bytes: int = 0
    error: str | None = None


class Story(Message, frozen=True):
    steps: list[Step]  # the oldest first
    left_out: int  # earlier steps that match too


class StartProfile(Message, frozen=True):
    """Answered with a Profile that has no trace."""


class StopProfile(Message, frozen=True):
    """Answered with a Profile. The daemon writes no file: a caller must not choose where it writes."""


class Profile(Message, frozen=True):
    trace: bytes = b""  # JSON, in Chrome's trace event format
    failure: Failure | None = None
