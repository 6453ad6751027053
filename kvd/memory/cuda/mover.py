"""Copies by a GPU's copy engines: one batch of boxes for each slice, on a stream that nothing else uses.

The batches ask for the copy engines, since a kernel of the daemon would take turns with the engine's kernels.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvd.memory.arena import Wait
from kvd.memory.boxes import Boxes, boxes
from kvd.memory.cuda.arena import CudaArena
from kvd.memory.cuda.driver import LEAST_VERSION, call, cuda, require_success
from kvd.memory.pinning import PinnableArena
from kvd.memory.plan import End
from kvd.protocol.errors import ConfigError, KvdError, TransferError

_BOXES_PER_CALL = 4096
# CUmemcpy3DOperand with a pointer in it, and CUDA_MEMCPY3D_BATCH_OP
_OPERAND = np.dtype(
    [("type", "i4"), ("ptr", "u8"), ("rowLength", "u8"), ("layerHeight", "u8"), ("locHint", "i4", 2)],
    align=True,
)
_OPERATION = np.dtype(
    [("src", _OPERAND), ("dst", _OPERAND), ("extent", "u8", 3), ("srcAccessOrder", "i4"), ("flags", "u4")],
    align=True,
)
_POINTER = int(cuda.CUmemcpy3DOperandType.CU_MEMCPY_OPERAND_TYPE_POINTER)
_IN_STREAM_ORDER = int(cuda.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM)
_BY_COPY_ENGINES = int(cuda.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)


def start(source: End, target: End) -> Wait | None:
    """None if the one end's GPU cannot reach the other: another GPU's, or unpinned host memory."""
    if not len(target.blocks):
        return lambda: None
    near, far = (source.arena, target.arena) if target.arena.on_host else (target.arena, source.arena)
    assert isinstance(near, CudaArena)
    with _as_transfer_errors(), near.mapping.held(), ExitStack() as under_way:
        gpu = near.mapping.gpu
        plan = boxes(source, target, gpu.most_pitch)
        if isinstance(far, CudaArena):
            under_way.enter_context(far.mapping.held())  # to the end: the copy may be in another context
            if far.mapping.gpu is not gpu and not far.mapping.is_shared_with(gpu):
                return None
        elif isinstance(far, PinnableArena) and (
            let_go := far.hold(plan.target if far is target.arena else plan.source, gpu)
        ):
            under_way.callback(let_go)
        else:
            return None
        stream = gpu.take_stream()
        under_way.callback(gpu.finish, stream)  # also after a refusal: part of the batch may have started
        with gpu:
            _submit(operations(plan, source.arena.address, target.arena.address), stream)
        started = under_way.pop_all()

    def wait() -> None:
        with _as_transfer_errors():
            started.close()

    return wait


def operations(plan: Boxes, source_address: int, target_address: int) -> NDArray[np.void]:
    """The boxes as the driver's own array, so that there is no Python object for each."""
    source, target = (
        (_POINTER, 0, side.pitch, side.plane_rows, (0, 0)) for side in (plan.source, plan.target)
    )
    extent = plan.width, plan.height, plan.depth
    one = np.zeros(1, _OPERATION)
    one[0] = source, target, extent, _IN_STREAM_ORDER, _BY_COPY_ENGINES
    batch = np.frombuffer(bytearray(one.tobytes()) * len(plan.source.starts), _OPERATION)
    batch["src"]["ptr"] = plan.source.starts + source_address
    batch["dst"]["ptr"] = plan.target.starts + target_address
    return batch


def _submit(batch: NDArray[np.void], stream: Any) -> None:
    failed = ctypes.c_size_t()
    for first in range(0, len(batch), _BOXES_PER_CALL):
        some = batch[first : first + _BOXES_PER_CALL]
        result = _copy_batch()(len(some), some.ctypes.data, ctypes.addressof(failed), 0, int(stream))
        require_success(result, "cuMemcpy3DBatchAsync")


@cache
def _copy_batch() -> Callable[..., int]:
    """cuda-bindings wants an object for each box. CUDA 13 changed the arguments, but keeps 12.8's form."""
    pointer, _ = call(cuda.cuGetProcAddress, b"cuMemcpy3DBatchAsync", LEAST_VERSION, 0)
    if not pointer:
        raise ConfigError("the NVIDIA driver lacks cuMemcpy3DBatchAsync")
    operations = failed_index = stream = ctypes.c_void_p
    count, flags = ctypes.c_size_t, ctypes.c_ulonglong
    return ctypes.CFUNCTYPE(ctypes.c_int, count, operations, failed_index, flags, stream)(int(pointer))


@contextmanager
def _as_transfer_errors() -> Iterator[None]:
    try:
        yield
    except KvdError as error:
        raise TransferError(f"a copy on a GPU failed: {error}") from None
