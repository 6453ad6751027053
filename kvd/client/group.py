"""A worker's group, for threads and for asyncio."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from kvd.client.member import Member

GROUP_SECONDS = 60.0


class BaseGroup:
    def __init__(self, member: "Member") -> None:
        self._member = member
        self.rank, self.size = member.rank, member.size

    def close(self) -> None:
        """Leave the group, which ends it for all."""
        self._member.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Group(BaseGroup):
    def broadcast(
        self,
        values: Mapping[str, Any] | None = None,
        src: int = 0,
        *,
        device: str | None = None,
        copy: bool = True,
        timeout: float = GROUP_SECONDS,
    ) -> dict[str, Any]:
        """Every rank calls it, and gets the `values` that rank `src` gave.

        Tensors that were on a GPU arrive on `device`, by default the current GPU. With `copy=False`
        the others are the group's own memory: only read them, and only until this rank's next broadcast.
        """
        return self._member.take(self._member.prepare(values, src, device, timeout, copy))


class AsyncGroup(BaseGroup):
    async def broadcast(
        self,
        values: Mapping[str, Any] | None = None,
        src: int = 0,
        *,
        device: str | None = None,
        copy: bool = True,
        timeout: float = GROUP_SECONDS,  # noqa: ASYNC109 (it names the silent rank)
    ) -> dict[str, Any]:
        """Cancelling it ends the group."""
        turn = self._member.prepare(values, src, device, timeout, copy)
        try:
            return await asyncio.to_thread(self._member.take, turn)
        except asyncio.CancelledError:
            self._member.end(f"rank {self.rank} cancelled a broadcast")
            raise
