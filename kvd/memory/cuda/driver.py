"""Calls into the CUDA driver, with its results turned into errors that name the cause."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

from kvd.protocol.errors import CapacityError, ConfigError, KvdError

cuda: Any = import_module("cuda.bindings.driver")  # it has no types

LEAST_VERSION = 12080  # the first with batched copies

_POISONED = KvdError, "a fault on the GPU has poisoned this process's CUDA context, so it must be restarted"
_LOST = KvdError, "the GPU is lost or faulty; see `nvidia-smi` and the kernel's log"
_MISMATCH = ConfigError, "the NVIDIA driver's library does not match its kernel module or this GPU"
_CAUSES: dict[str, tuple[type[KvdError], str]] = {
    "OUT_OF_MEMORY": (CapacityError, "the GPU or its driver is out of memory"),
    "NO_DEVICE": (ConfigError, "this process sees no GPU; check CUDA_VISIBLE_DEVICES and its container"),
    "STUB_LIBRARY": (ConfigError, "libcuda is the toolkit's stub, not the NVIDIA driver"),
    "DEVICE_UNAVAILABLE": (
        ConfigError,
        "the GPU is unavailable, or its compute mode allows one process only",
    ),
    "SYSTEM_NOT_READY": (ConfigError, "the driver's services, such as the fabric manager, are not running"),
    **dict.fromkeys(("SYSTEM_DRIVER_MISMATCH", "COMPAT_NOT_SUPPORTED_ON_DEVICE"), _MISMATCH),
    **dict.fromkeys(("UNKNOWN", "ECC_UNCORRECTABLE", "NVLINK_UNCORRECTABLE", "EXTERNAL_DEVICE"), _LOST),
    **dict.fromkeys(
        ("ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "ASSERT", "CONTAINED"),
        _POISONED,
    ),
}


def require_success(result: Any, function: str) -> None:
    if result != cuda.CUresult.CUDA_SUCCESS:
        name = next((known.name for known in cuda.CUresult if known == result), f"error {result}")
        kind, cause = _CAUSES.get(
            name.removeprefix("CUDA_ERROR_"), (KvdError, "the CUDA driver refused a call")
        )
        raise kind(f"{cause} ({function}: {name})")


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """What the function returns after its result code: a tuple, unless it is one value."""
    result, *values = function(*arguments)
    require_success(result, function.__name__)
    return values[0] if len(values) == 1 else tuple(values)


def is_idle(stream: Any) -> bool:
    """Never waits for the stream."""
    (result,) = cuda.cuStreamQuery(stream)
    if result == cuda.CUresult.CUDA_ERROR_NOT_READY:
        return False
    require_success(result, "cuStreamQuery")
    return True


@cache
def initialise() -> None:
    """This makes no context."""
    try:
        call(cuda.cuInit, 0)
    except RuntimeError as error:  # how cuda-bindings says that it found no library
        raise ConfigError(f"the NVIDIA driver cannot be loaded: {error}") from None
    if (version := call(cuda.cuDriverGetVersion)) < LEAST_VERSION:
        raise ConfigError(
            f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}; kvd needs 12.8 or later"
        )
