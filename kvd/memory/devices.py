"""Device names, and the kinds of arena that they stand for.

A GPU's number differs from process to process, so between processes it goes by its UUID: "cuda:GPU-...".
Nothing of CUDA is imported until a GPU is named.
"""

import re
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from kvd.memory.arena import Arena
from kvd.memory.host import HostArena
from kvd.protocol.errors import ConfigError, InvalidRequestError

if TYPE_CHECKING:
    from kvd.memory.cuda.gpu import Gpus

_NUMBERED = re.compile(r"cuda:([0-9]{1,4})")
_SHARED = re.compile(r"cuda:GPU-[0-9a-f-]{36}")


def shared_name(device: str) -> str:
    """What every process of the node calls the device that this one calls "cpu" or "cuda:N"."""
    if isinstance(device, str) and (numbered := _NUMBERED.fullmatch(device)):
        return _gpus().name_of(int(numbered[1]))
    arena_type(device)
    return device


def arena_type(device: str) -> type[Arena]:
    """For a name from `shared_name`."""
    if device == HostArena.device:
        return HostArena
    if not (isinstance(device, str) and _SHARED.fullmatch(device)):
        raise InvalidRequestError(f"device {device!r} is not supported: write 'cpu' or 'cuda:N'")
    _gpus()
    from kvd.memory.cuda.arena import CudaArena

    return CudaArena


def context_bytes(device: str) -> int:
    """The memory that the daemon takes on a device, beyond arenas. On a GPU it is measured, slowly."""
    return 0 if device == HostArena.device else _gpus().context_bytes(shared_name(device))


def context_on(device: str) -> AbstractContextManager[object]:
    """Keeps a GPU's context, which is slow to make, while it has no arena. For a name from `shared_name`."""
    return nullcontext() if arena_type(device).on_host else _gpus().using(device)


def check_devices() -> None:
    """Raises if a GPU in use is lost or its context is poisoned. May wait for the driver."""
    if _gpus.cache_info().currsize:
        _gpus().check()


@cache
def _gpus() -> "Gpus":
    try:
        from kvd.memory.cuda.gpu import gpus
    except ImportError as error:
        raise ConfigError(
            f"a GPU needs the package cuda-bindings, which kvd's extra 'cuda' installs: {error}"
        ) from None
    return gpus
