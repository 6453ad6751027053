"""A dict of tensors and plain values as bytes in shared memory, with no pickling.

A parcel is the length of its header, the header in msgpack, and then each tensor's elements, in the order in
which the header names them.
"""

import ctypes
import math
import struct
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec.msgpack import Ext

from kvd.memory.arena import Arena
from kvd.protocol import limits
from kvd.protocol.codec import encode
from kvd.protocol.errors import CapacityError, InvalidRequestError, TransferError

_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 64
_TUPLE, _TENSOR = 1, 2  # msgpack's extension codes
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
# Torch has no kernel to copy some of its narrow dtypes, but one for whole numbers of the same width.
_SAME_WIDTH = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_decode_tensor = msgspec.msgpack.Decoder(tuple[str, list[Annotated[int, msgspec.Meta(ge=0)]], bool]).decode


class Parcel:
    """Make it on the caller's thread, whose kernels the copies from a GPU must follow."""

    def __init__(self, values: Mapping[str, Any] | None, most_bytes: int) -> None:
        if not isinstance(values, Mapping):
            raise InvalidRequestError(f"the sender must give a dict, not a {type(values).__name__}")
        self._tensors: list[tuple[torch.Tensor, AbstractContextManager[Any]]] = []
        try:
            header = encode(self._describe(values, 0))
        except (OverflowError, UnicodeError) as error:
            raise InvalidRequestError(f"a value cannot be sent: {error}") from None
        self._header = _LENGTH.pack(len(header)) + header
        self.nbytes = _padded(len(self._header)) + sum(_padded(tensor.nbytes) for tensor, _ in self._tensors)
        if self.nbytes > most_bytes:
            raise CapacityError(f"the dict takes {self.nbytes:,} bytes; the limit is {most_bytes:,}")

    def lies_in(self, arena: Arena) -> bool:
        """If so, writing it there would overwrite its own tensors."""
        return any(0 <= tensor.data_ptr() - arena.address < arena.nbytes for tensor, _ in self._tensors)

    def write(self, arena: Arena) -> None:
        ctypes.memmove(arena.address, self._header, len(self._header))
        offset = _padded(len(self._header))
        for tensor, stream in self._tensors:
            if tensor.is_cpu and tensor.is_contiguous():  # `copy_` would wake a team of threads for this
                ctypes.memmove(arena.address + offset, tensor.data_ptr(), tensor.nbytes)
            elif tensor.nbytes:
                kind = _SAME_WIDTH[tensor.itemsize]
                target = arena.tensor()[offset : offset + tensor.nbytes].view(kind).view(tensor.shape)
                with stream:
                    target.copy_(tensor.detach().view(kind))
            offset += _padded(tensor.nbytes)

    def _describe(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            return self._add(value)
        if depth >= limits.DICT_DEPTH:
            raise InvalidRequestError(f"the dict is nested more than {limits.DICT_DEPTH} deep")
        if isinstance(value, list | tuple):
            is_flat = _SCALARS.issuperset(map(type, value))  # as a long list of tokens is
            items = list(value) if is_flat else [self._describe(item, depth + 1) for item in value]
            return items if isinstance(value, list) else Ext(_TUPLE, encode(items))
        if not isinstance(value, Mapping):
            raise InvalidRequestError(f"a {kind.__name__} is neither a tensor nor a plain value")
        if not _SCALARS.issuperset(map(type, value)):
            raise InvalidRequestError("a key must be a string, bytes, a number or None")
        return {key: self._describe(item, depth + 1) for key, item in value.items()}

    def _add(self, tensor: torch.Tensor) -> Ext:
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not (is_dense and (tensor.is_cpu or tensor.is_cuda)):
            raise InvalidRequestError("a tensor must be dense, with no quantizer, and on the host or a GPU")
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        stream = torch.cuda.stream(torch.cuda.current_stream(tensor.device)) if tensor.is_cuda else None
        self._tensors.append((tensor, stream or nullcontext()))
        return Ext(_TENSOR, encode((str(tensor.dtype), tuple(tensor.shape), tensor.is_cuda)))


def gpu_named(device: str | torch.device | None) -> torch.device:
    """Where tensors from a GPU arrive. Ask on the caller's thread, which has a current GPU of its own."""
    if device is None:
        return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise InvalidRequestError(f'device is {device!r}; write "cpu" or "cuda:N"') from None


def read_parcel(arena: Arena, gpu: torch.device, *, copy: bool = True) -> dict[str, Any]:
    """With `copy`, the result shares no memory with the arena."""
    try:
        values = _Reader(arena, gpu, copy).read()
    except (msgspec.DecodeError, KeyError, TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise TransferError(f"the dict cannot be read: {error}") from None
    if not isinstance(values, dict):
        raise TransferError("what was sent is not a dict")
    return values


class _Reader:
    def __init__(self, arena: Arena, gpu: torch.device, copy: bool) -> None:
        self._arena = arena
        self._gpu = gpu
        self._copy = copy
        self._bytes = np.asarray(arena)
        self._offset = 0

    def read(self) -> object:
        (length,) = _LENGTH.unpack(ctypes.string_at(self._arena.address, _LENGTH.size))
        header = ctypes.string_at(
            self._arena.address + self._take(_LENGTH.size + length) + _LENGTH.size, length
        )
        return msgspec.msgpack.decode(header, ext_hook=self._extension)

    def _extension(self, code: int, data: memoryview) -> object:
        if code == _TUPLE:
            return tuple(msgspec.msgpack.decode(data, ext_hook=self._extension))
        name, shape, was_on_gpu = _decode_tensor(data)
        dtype, count = _DTYPES[name], math.prod(shape)
        offset = self._take(count * dtype.itemsize)
        if count and (not self._copy or (was_on_gpu and self._gpu.type != "cpu")):
            tensor = torch.frombuffer(self._bytes, dtype=dtype, count=count, offset=offset).view(shape)
        else:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            ctypes.memmove(tensor.data_ptr(), self._arena.address + offset, tensor.nbytes)
        return tensor.to(self._gpu) if was_on_gpu else tensor

    def _take(self, nbytes: int) -> int:
        """The offset of the next bytes."""
        if self._offset + nbytes > self._arena.nbytes:
            raise ValueError("it names more bytes than it has")
        offset = self._offset
        self._offset += _padded(nbytes)
        return offset


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
