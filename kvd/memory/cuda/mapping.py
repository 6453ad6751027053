"""CUDA's virtual memory API: allocations, their descriptors, and the addresses at which they are mapped.

An allocation lives while any process has it mapped, or holds a handle or descriptor of it.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

from kvd.memory.cuda.driver import call, cuda
from kvd.memory.cuda.gpu import Gpu, gpus
from kvd.protocol.errors import CapacityError, KvdError, TransferError

_DESCRIPTOR = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_MOST_TILES = 2048


def properties(ordinal: int, *, rdma: bool) -> Any:
    wanted = cuda.CUmemAllocationProp()
    wanted.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.requestedHandleTypes = _DESCRIPTOR
    wanted.location.type, wanted.location.id = _ON_DEVICE, ordinal
    wanted.allocFlags.gpuDirectRDMACapable = int(rdma)
    return wanted


def read_write(ordinal: int) -> Any:
    access = cuda.CUmemAccessDesc()
    access.location.type, access.location.id = _ON_DEVICE, ordinal
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


class Mapping:
    """Reserved addresses on one GPU, and what is mapped at them. It keeps that GPU's context."""

    def __init__(self, device: str, nbytes: int) -> None:
        self.fd = -1
        self.used_by_kernels = False
        self._mapped: list[tuple[int, int]] = []  # addresses and sizes
        self._peers: WeakKeyDictionary[Gpu, bool] = WeakKeyDictionary()
        self._holders = 0
        self._revoked = False
        self._let_go = threading.Condition()
        with ExitStack() as opened:
            self.gpu = gpu = opened.enter_context(gpus.using(device))
            rdma = bool(gpu.attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"))
            self._properties = properties(gpu.ordinal, rdma=rdma)
            least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            with gpu:
                granule = call(cuda.cuMemGetAllocationGranularity, self._properties, least)
                if nbytes > (total := call(cuda.cuDeviceTotalMem, gpu.device)):
                    raise CapacityError(f"{nbytes:,} bytes are needed, but {device} has {total:,} in all")
                self.nbytes = _round_up(nbytes, granule)
                self._tile = _round_up(self.nbytes // _MOST_TILES, granule)
                self._reserved = _round_up(self.nbytes, self._tile)
                self.address = int(call(cuda.cuMemAddressReserve, self._reserved, granule, 0, 0))
            self._release_gpu = opened.pop_all().close

    def map_new(self) -> None:
        """Its contents are undefined."""
        with self.gpu, self._allocation(self.nbytes) as handle:
            self.fd = int(call(cuda.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))
            os.set_inheritable(self.fd, False)
            self._map(handle, self.nbytes, self.nbytes)

    def map_shared(self, fd: int) -> None:
        """Takes over the descriptor. The driver refuses a size that the allocation does not have."""
        self.fd = fd
        with self.gpu, _released(call(cuda.cuMemImportFromShareableHandle, fd, _DESCRIPTOR)) as handle:
            self._map(handle, self.nbytes, self.nbytes)

    def map_scrap(self) -> None:
        """One small private allocation, over and over: every address is valid, at almost no cost."""
        with self.gpu, self._allocation(self._tile) as handle:
            self._map(handle, self._tile, self._reserved)

    def is_shared_with(self, peer: Gpu) -> bool:
        """Lets another GPU read and write here, if the hardware can."""
        if peer not in self._peers:
            if able := bool(call(cuda.cuDeviceCanAccessPeer, peer.device, self.gpu.device)):
                with self.gpu:
                    call(cuda.cuMemSetAccess, self.address, self.nbytes, [read_write(peer.ordinal)], 1)
            self._peers[peer] = able
        return self._peers[peer]

    @contextmanager
    def held(self) -> Iterator[None]:
        """`revoke` waits for this to end, and then for the copies that were queued in this GPU's context."""
        with self._let_go:
            if self._revoked:
                raise TransferError(f"the cache on {self.gpu.name} has been given up")
            self._holders += 1
        try:
            yield
        finally:
            with self._let_go:
                self._holders -= 1
                self._let_go.notify_all()

    def revoke(self) -> None:
        with self._let_go:
            self._revoked = True
            self._let_go.wait_for(lambda: not self._holders)
            with suppress(KvdError), self.gpu:  # as in `close`
                call(cuda.cuCtxSynchronize)
                self.unmap()

    def settle(self) -> None:
        """Wait for the worker's kernels, on whichever streams. The daemon has none, and so never waits."""
        if self.used_by_kernels:
            with self.gpu:
                call(cuda.cuCtxSynchronize)

    def unmap(self) -> None:
        self._peers.clear()
        try:
            self.settle()  # a kernel that lost its memory would poison the context
            with self.gpu:
                while self._mapped:
                    call(cuda.cuMemUnmap, *self._mapped.pop())
        finally:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)

    def close(self) -> None:
        """A poisoned context refuses this, and keeps the memory until the process ends."""
        with suppress(KvdError):
            self.unmap()
            with self.gpu:
                call(cuda.cuMemAddressFree, self.address, self._reserved)
        self._release_gpu()

    def _map(self, handle: Any, handle_bytes: int, nbytes: int) -> None:
        for address in range(self.address, self.address + nbytes, handle_bytes):
            call(cuda.cuMemMap, address, handle_bytes, 0, handle, 0)
            self._mapped.append((address, handle_bytes))
        call(cuda.cuMemSetAccess, self.address, nbytes, [read_write(self.gpu.ordinal)], 1)

    @contextmanager
    def _allocation(self, nbytes: int) -> Iterator[Any]:
        try:
            handle = call(cuda.cuMemCreate, nbytes, self._properties, 0)
        except CapacityError:
            free, _ = call(cuda.cuMemGetInfo)
            raise CapacityError(
                f"{self.gpu.name} is out of memory: {nbytes:,} bytes are needed, but {free:,} are free"
            ) from None
        with _released(handle):
            yield handle


@contextmanager
def _released(handle: Any) -> Iterator[Any]:
    try:
        yield handle
    finally:
        call(cuda.cuMemRelease, handle)


def _round_up(nbytes: int, unit: int) -> int:
    return nbytes + -nbytes % unit
