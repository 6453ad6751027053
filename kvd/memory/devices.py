"""Which kind of arena a device name stands for."""

from kvd.memory.arena import Arena
from kvd.memory.host import HostArena
from kvd.protocol.errors import InvalidRequestError


def arena_type(device: str) -> type[Arena]:
    if device != HostArena.device:
        raise InvalidRequestError(f"device {device!r} is not supported: kvd keeps caches on 'cpu' only")
    return HostArena
