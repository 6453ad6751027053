"""Every error that kvd raises, and the form in which one crosses a socket."""

import msgspec


class KvdError(Exception):
    """The base of all of kvd's errors."""


class ConfigError(KvdError):
    """A setting cannot be used."""


class InvalidRequestError(KvdError, ValueError):
    """An argument or message is malformed. Nothing was done."""


class CapacityError(KvdError):
    """There is not enough memory, or one of kvd's limits is reached. Nothing was done."""


class HandshakeError(KvdError):
    """The two sides differ in something that cannot be converted, or do not trust each other."""


class TransferError(KvdError):
    """The bytes did not arrive. What the receiving blocks hold is undefined."""


class TicketError(TransferError):
    """The ticket is malformed, used, expired, or for another prompt."""


class AbortedError(TransferError):
    """One of the two sides gave the transfer up."""


class AsleepError(KvdError):
    """The cache is asleep. Nothing was done."""

    @classmethod
    def of_cache(cls) -> "AsleepError":
        return cls("the cache is asleep, and takes no requests until its worker wakes it")


class DaemonDeadError(KvdError):
    """The daemon is absent, has stopped, or does not answer."""


_KINDS = {kind.__name__: kind for kind in (*KvdError.__subclasses__(), *TransferError.__subclasses__())}
# A message may quote its input. A socket drops a peer that sends too much, and with it all of its transfers.
_MESSAGE_CHARACTERS = 4000


class Failure(msgspec.Struct, frozen=True):
    kind: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, KvdError):
            return cls(type(error).__name__, str(error)[:_MESSAGE_CHARACTERS])
        return cls(KvdError.__name__, f"internal error in kvd: {error!r}"[:_MESSAGE_CHARACTERS])

    def error(self) -> KvdError:
        return _KINDS.get(self.kind, KvdError)(self.message)
