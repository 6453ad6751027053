"""Arenas on a GPU: one allocation of CUDA's virtual memory API each, shared as a POSIX descriptor."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from kvd.memory.arena import Arena, Wait
from kvd.memory.cuda.driver import call, cuda, is_idle
from kvd.memory.cuda.mapping import Mapping
from kvd.memory.host import HostArena
from kvd.protocol.errors import InvalidRequestError, KvdError
from kvd.protocol.layout import require_int

if TYPE_CHECKING:
    import torch

_EVENT_FLAGS = int(cuda.CUevent_flags.CU_EVENT_BLOCKING_SYNC) | int(
    cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
)
_NOT_CAPTURING = cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


class CudaArena(Arena):
    on_host = False

    @classmethod
    def create(cls, nbytes: int, device: str = "cpu") -> Self:
        arena = cls.__new__(cls)
        with arena._opening(nbytes, device):
            arena._allocate()
        return arena

    def __init__(self, fd: int, nbytes: int = 0, device: str = "cpu") -> None:
        try:
            with self._opening(nbytes, device):
                self._mapping.map_shared(os.dup(fd))
        finally:
            os.close(fd)

    @contextmanager
    def _opening(self, nbytes: int, device: str) -> Iterator[None]:
        require_int("the size of an arena on a GPU", nbytes, least=1)
        self._mapping = mapping = Mapping(device, nbytes)
        self._close = weakref.finalize(self, mapping.close)
        self._close.atexit = False  # the driver may be gone by then
        self._kept: HostArena | None = None
        self.device, self.address, self.nbytes = device, mapping.address, mapping.nbytes
        try:
            yield
        except BaseException:
            self._close()
            raise
        self.fd = mapping.fd

    @property
    def mapping(self) -> Mapping:
        """For those who are about to touch the memory."""
        if self._mapping.fd < 0:
            raise InvalidRequestError(
                f"the cache on {self.device} is {'asleep' if self.asleep else 'closed'}"
            )
        return self._mapping

    def tensor(self, nbytes: int | None = None) -> "torch.Tensor":
        import torch  # the daemon does without it

        if not torch.cuda.is_available():
            raise KvdError(f"torch {torch.__version__} cannot use a GPU: it is not built for this driver")
        self.mapping.used_by_kernels = True
        shape = (min(nbytes or self.nbytes, self.nbytes),)
        interface = {"version": 2, "shape": shape, "typestr": "|i1", "data": (self.address, False)}
        view = SimpleNamespace(arena=self, __cuda_array_interface__=interface)  # which the tensor keeps alive
        tensor = torch.as_tensor(view, device=torch.device("cuda", self._mapping.gpu.ordinal))
        if tensor.data_ptr() != self.address:
            raise KvdError(f"torch copied the arena on {self.device}, where it should have shared it")
        return tensor

    def fence(self) -> Wait | None:
        if not self._mapping.used_by_kernels:
            return None
        import torch

        gpu = self._mapping.gpu
        stream = cuda.CUstream(torch.cuda.current_stream(gpu.ordinal).cuda_stream)
        with gpu:
            # Asking a capturing stream whether it is idle would spoil the caller's graph.
            if call(cuda.cuStreamIsCapturing, stream) != _NOT_CAPTURING:
                raise InvalidRequestError("a transfer cannot follow kernels that a CUDA graph is capturing")
            if is_idle(stream):
                return None
            event = call(cuda.cuEventCreate, _EVENT_FLAGS)
            call(cuda.cuEventRecord, event, stream)
        return partial(self._wait_for, event)

    def sleep(self, *, keep: bool) -> None:
        if self.asleep:
            return
        mapping = self.mapping
        if keep:
            kept = HostArena.create(self.nbytes)
            mapping.settle()
            with mapping.gpu.stream() as stream:
                call(cuda.cuMemcpyDtoHAsync, kept.address, self.address, self.nbytes, stream)
            self._kept = kept
        self.asleep, self.fd = True, -1
        mapping.unmap()

    def wake(self) -> None:
        if not self.asleep:
            return
        try:
            self._allocate()
        except BaseException:
            self._mapping.unmap()
            raise
        self.asleep, self.fd, self._kept = False, self._mapping.fd, None

    def detach(self) -> None:
        if self.asleep or self.fd >= 0:
            self.asleep, self.fd, self._kept = False, -1, None
            self._mapping.unmap()
            self._mapping.map_scrap()

    def revoke(self) -> None:
        self.fd = -1
        self._mapping.revoke()

    def close(self) -> None:
        self.asleep, self.fd, self._kept = False, -1, None
        self._close()

    def _allocate(self) -> None:
        self._mapping.map_new()
        with self._mapping.gpu.stream() as stream:
            if self._kept:
                call(cuda.cuMemcpyHtoDAsync, self.address, self._kept.address, self.nbytes, stream)
            else:
                call(cuda.cuMemsetD8Async, self.address, 0, self.nbytes, stream)

    def _wait_for(self, event: Any) -> None:
        with self._mapping.gpu:
            try:
                call(cuda.cuEventSynchronize, event)
            finally:
                cuda.cuEventDestroy(event)
