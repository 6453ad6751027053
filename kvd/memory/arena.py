"""An arena is a file descriptor, mapped. The kernel keeps it while any process holds it."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import torch


class Arena(ABC):
    device: str
    fd: int
    nbytes: int
    address: int

    @classmethod
    @abstractmethod
    def create(cls, nbytes: int) -> Self:
        """Zeroed memory, all of it present, or a CapacityError."""

    @abstractmethod
    def __init__(self, fd: int) -> None:
        """Map an arena that any process made. Takes over the descriptor, also when it fails."""

    @abstractmethod
    def tensor(self) -> "torch.Tensor":
        """All of the arena as int8. The tensor keeps the mapping alive."""

    @abstractmethod
    def detach(self) -> None:
        """Stop sharing: tensors stay valid, but what is written to them no longer reaches others."""

    @abstractmethod
    def close(self) -> None:
        """Let the memory go. Nothing may touch it afterwards. Slow for large arenas."""
