"""An arena is a file descriptor, mapped. The kernel keeps it while any process holds it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Self

if TYPE_CHECKING:
    import torch

Wait = Callable[[], None]  # blocks until some work has ended, and raises if it failed. Call it exactly once.


class Arena(ABC):
    on_host: ClassVar[bool]  # whether the processor can read and write at `address`
    device: str  # means the same in every process of the node
    fd: int
    nbytes: int
    address: int
    asleep = False

    @classmethod
    @abstractmethod
    def create(cls, nbytes: int, device: str = "cpu") -> Self:
        """At least `nbytes` of zeroed memory, all of it present, or a CapacityError."""

    @abstractmethod
    def __init__(self, fd: int, nbytes: int = 0, device: str = "cpu") -> None:
        """Map an arena that any process made. Takes over the descriptor, also when it fails.

        A GPU's descriptor tells neither its size nor its device, so give those that it was made with.
        """

    @abstractmethod
    def tensor(self, nbytes: int | None = None) -> "torch.Tensor":
        """The arena, or its first `nbytes`, as int8. The tensor keeps the mapping alive."""

    @abstractmethod
    def fence(self) -> Wait | None:
        """A wait for the work that this thread has queued on the device so far. None if there is none."""

    @abstractmethod
    def sleep(self, *, keep: bool) -> None:
        """Let the device's memory go, but not the addresses. With `keep`, the contents wait in host memory.

        The memory is free once no other process holds it. Until `wake`, touch neither `fd` nor a tensor.
        """

    @abstractmethod
    def wake(self) -> None:
        """Put memory at the same addresses: what was kept, or zeros. Share `fd` anew afterwards.

        If it fails, the arena sleeps on and has lost nothing.
        """

    @abstractmethod
    def detach(self) -> None:
        """Stop sharing: tensors stay valid, but what is written to them no longer reaches others.

        A GPU cannot copy on write, so there the tensors' contents are undefined afterwards.
        """

    @abstractmethod
    def revoke(self) -> None:
        """Let a GPU's memory go although transfers still hold the arena: their next copy fails.

        On the host it does nothing, since a socket reads and writes the memory itself.
        """

    @abstractmethod
    def close(self) -> None:
        """Let the memory go. Nothing may touch it afterwards. Slow for large arenas."""
