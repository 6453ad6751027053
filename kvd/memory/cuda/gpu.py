"""The GPUs in use. This process has a GPU's primary context, the one that torch uses, while it has an arena.

A context is current only within `with gpu`, so no caller's thread is left with another than it came with.
"""

import statistics
import threading
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvd.memory.cuda.driver import call, cuda, initialise, is_idle
from kvd.memory.pinning import PinnableArena
from kvd.protocol.errors import ConfigError, KvdError

_NEEDED = (
    "UNIFIED_ADDRESSING",
    "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
    "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
    "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM",
)


class Gpu:
    def __init__(self, name: str, ordinal: int) -> None:
        self.name = name
        self.ordinal = ordinal
        self.device = call(cuda.cuDeviceGet, ordinal)
        for feature in _NEEDED:
            if not self.attribute(feature):
                raise ConfigError(f"{name} lacks what kvd needs: CU_DEVICE_ATTRIBUTE_{feature}")
        self.most_pitch = self.attribute("MAX_PITCH")
        self.numa_node = node if (node := self.attribute("HOST_NUMA_ID")) >= 0 else None
        self._idle_streams: list[Any] = []
        self._pins: Counter[PinnableArena] = Counter()  # this also keeps pinned memory from being unmapped
        self._pins_lock = threading.Lock()
        self._context = call(cuda.cuDevicePrimaryCtxRetain, self.device)

    def __enter__(self) -> None:
        call(cuda.cuCtxPushCurrent, self._context)

    def __exit__(self, *_: object) -> None:
        cuda.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, attribute, self.device))

    def take_stream(self) -> Any:
        """An idle stream that waits for no other. There are only ever as many as were in use at once."""
        with suppress(IndexError):
            return self._idle_streams.pop()
        with self:
            return call(cuda.cuStreamCreate, int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def finish(self, stream: Any) -> None:
        """Wait for a stream from `take_stream`, and take it back."""
        try:
            with self:
                call(cuda.cuStreamSynchronize, stream)
        finally:
            self._idle_streams.append(stream)

    @contextmanager
    def stream(self) -> Iterator[Any]:
        """What is put on the stream is done when the `with` ends."""
        stream = self.take_stream()
        try:
            with self:
                yield stream
        finally:
            self.finish(stream)

    def pin(self, arena: PinnableArena, address: int, nbytes: int) -> None:
        flags = cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP
        with self:
            call(cuda.cuMemHostRegister, address, nbytes, flags)
        with self._pins_lock:
            self._pins[arena] += 1

    def unpin(self, arena: PinnableArena, address: int) -> None:
        # Only a dead context fails at this. It copies nothing any more, and must not stop the store.
        with suppress(KvdError), self:
            call(cuda.cuMemHostUnregister, address)
        with self._pins_lock:
            self._pins -= Counter([arena])

    def close(self) -> None:
        with self._pins_lock:
            pinned = list(self._pins)
        for arena in pinned:
            arena.unpin(self)
        with suppress(KvdError), self:
            while self._idle_streams:
                call(cuda.cuStreamDestroy, self._idle_streams.pop())
        cuda.cuDevicePrimaryCtxRelease(self.device)


class Gpus:
    def __init__(self) -> None:
        self._open: dict[str, Gpu] = {}
        self._users: Counter[str] = Counter()
        self._lock = threading.RLock()  # the garbage collector may release a GPU at any point

    def name_of(self, ordinal: int) -> str:
        if ordinal >= len(names := _names()):
            raise ConfigError(f"there is no cuda:{ordinal}: this process sees {len(names)} GPUs")
        return names[ordinal]

    def retain(self, name: str) -> Gpu:
        if name not in (names := _names()):
            raise ConfigError(f"this process cannot see {name}; check CUDA_VISIBLE_DEVICES and its container")
        if gpu := self._retain_open(name):
            return gpu
        made = Gpu(name, names.index(name))  # too slow to do under the lock
        with self._lock:
            self._users[name] += 1
            gpu = self._open.setdefault(name, made)
        if gpu is not made:
            made.close()
        return gpu

    def release(self, gpu: Gpu) -> None:
        with self._lock:
            self._users[gpu.name] -= 1
            if self._users[gpu.name]:
                return
            del self._open[gpu.name]
        gpu.close()

    @contextmanager
    def using(self, name: str) -> Iterator[Gpu]:
        gpu = self.retain(name)
        try:
            yield gpu
        finally:
            self.release(gpu)

    def check(self) -> None:
        """A poisoned context fails every call. This one waits for no copy."""
        for gpu in filter(None, map(self._retain_open, list(self._open))):
            try:
                with gpu:
                    is_idle(cuda.CUstream(0))
            except KvdError as error:
                raise type(error)(f"{gpu.name}: {error}") from None
            finally:
                self.release(gpu)

    def context_bytes(self, name: str) -> int:
        """What one more context takes. The median of three, since other processes allocate meanwhile."""
        with self.using(name) as gpu, gpu:
            return max(0, statistics.median_low(_cost_of_a_context(gpu) for _ in range(3)))

    def _retain_open(self, name: str) -> Gpu | None:
        with self._lock:
            if gpu := self._open.get(name):
                self._users[name] += 1
            return gpu


def _names() -> list[str]:
    initialise()
    devices = [call(cuda.cuDeviceGet, ordinal) for ordinal in range(call(cuda.cuDeviceGetCount))]
    get_uuid = _newest("cuDeviceGetUuid", "_v2")  # the older one gives all MIG instances one UUID
    return [f"cuda:GPU-{uuid.UUID(bytes=bytes(call(get_uuid, device).bytes))}" for device in devices]


def _cost_of_a_context(gpu: Gpu) -> int:
    before, _ = call(cuda.cuMemGetInfo)
    context = call(_newest("cuCtxCreate", "_v4"), None, 0, gpu.device)  # current until it is destroyed
    try:
        call(cuda.cuStreamCreate, int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        after, _ = call(cuda.cuMemGetInfo)
    finally:
        call(cuda.cuCtxDestroy, context)
    return int(before - after)


def _newest(function: str, suffix: str) -> Any:
    """cuda-bindings 13 has under the plain name what 12 has under the suffix. An engine pins either."""
    return getattr(cuda, function + suffix, None) or getattr(cuda, function)


gpus = Gpus()
