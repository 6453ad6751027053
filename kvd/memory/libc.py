"""System calls that the standard library lacks, or makes while holding the GIL."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_int, c_long, c_size_t, c_ssize_t, c_void_p
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)


def _raise_on_error(result: Any, *_: Any) -> Any:
    if result == -1:
        errno = ctypes.get_errno()
        raise OSError(errno, os.strerror(errno))
    return result


def _bind(name: str, returns: Any, *takes: Any) -> Callable[..., int]:
    function = _libc[name]
    function.restype, function.argtypes, function.errcheck = returns, takes, _raise_on_error
    return function


class MessageHeader(ctypes.Structure):
    """struct msghdr"""

    _fields_ = (
        ("name", c_void_p),
        ("name_length", c_int),
        ("vectors", c_void_p),
        ("vector_count", c_size_t),
        ("control", c_void_p),
        ("control_length", c_size_t),
        ("flags", c_int),
    )


mmap = _bind("mmap", c_ssize_t, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
munmap = _bind("munmap", c_int, c_void_p, c_size_t)
madvise = _bind("madvise", c_int, c_void_p, c_size_t, c_int)
_fallocate = _bind("fallocate", c_int, c_int, c_int, c_long, c_long)
sendmsg = _bind("sendmsg", c_ssize_t, c_int, ctypes.POINTER(MessageHeader), c_int)
recvmsg = _bind("recvmsg", c_ssize_t, c_int, ctypes.POINTER(MessageHeader), c_int)

PROT_NONE = 0
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_POPULATE_WRITE = 23  # Linux 5.14
MADV_COLLAPSE = 25  # Linux 6.1
IOV_MAX = 1024
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2


def punch_hole(fd: int, offset: int, nbytes: int) -> None:
    """Give a part of a file's room back. It reads as zeros afterwards."""
    _fallocate(fd, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, offset, nbytes)
