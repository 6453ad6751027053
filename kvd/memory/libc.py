"""System calls that the standard library lacks, if only in conda's builds, or makes with the GIL."""

import ctypes
import fcntl
import os
import platform
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_char_p, c_int, c_long, c_size_t, c_ssize_t, c_void_p
from mmap import PAGESIZE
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


mmap = _bind("mmap", c_ssize_t, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
munmap = _bind("munmap", c_int, c_void_p, c_size_t)
madvise = _bind("madvise", c_int, c_void_p, c_size_t, c_int)
sched_yield = _bind("sched_yield", c_int)  # `os.sched_yield` keeps the GIL before Python 3.12
_memfd_create = _bind("memfd_create", c_int, c_char_p, c_int)
_fallocate = _bind("fallocate", c_int, c_int, c_int, c_long, c_long)
_mincore = _bind("mincore", c_int, c_void_p, c_size_t, c_void_p)
_syscall = _bind("syscall", c_long, c_long, c_void_p, c_size_t, c_long, c_void_p, c_long, c_long)

PROT_NONE = 0
MAP_FIXED = 0x10
MAP_NORESERVE = 0x4000
MADV_POPULATE_WRITE = 23  # Linux 5.14
MADV_COLLAPSE = 25  # Linux 6.1
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEALS = 1 | 2 | 4  # F_SEAL_SEAL, F_SEAL_SHRINK and F_SEAL_GROW
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_MBIND = {"x86_64": 237, "aarch64": 235}  # glibc has no wrapper. CUDA runs on no other processor.
_MPOL_PREFERRED, _MPOL_MF_MOVE = 1, 2


def sealed_memfd(name: str, nbytes: int) -> int:
    """A file in memory whose size nobody can change."""
    fd = _memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    os.ftruncate(fd, nbytes)
    fcntl.fcntl(fd, _F_ADD_SEALS, _SEALS)
    return fd


def is_sealed(fd: int) -> bool:
    with suppress(OSError):  # as for any file that is not in memory
        return fcntl.fcntl(fd, _F_GET_SEALS) & _SEALS == _SEALS
    return False


def punch_hole(fd: int, offset: int, nbytes: int) -> None:
    """Give a part of a file's room back. It reads as zeros afterwards."""
    _fallocate(fd, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, offset, nbytes)


def is_resident(address: int, nbytes: int) -> bool:
    """Whether every page of the range is in memory. `address` is that of a page."""
    pages = ctypes.create_string_buffer(-(-nbytes // PAGESIZE))
    _mincore(address, nbytes, pages)
    return b"\0" not in pages.raw


def prefer_node(address: int, nbytes: int, node: int, *, move: bool) -> None:
    """Have the range's future pages on this NUMA node while it has room, and with `move` its present ones."""
    mask = (ctypes.c_uint64 * (node // 64 + 2))()
    mask[node // 64] = 1 << node % 64
    flags = _MPOL_MF_MOVE if move else 0
    _syscall(_MBIND[platform.machine()], address, nbytes, _MPOL_PREFERRED, mask, len(mask) * 64, flags)
