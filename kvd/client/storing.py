"""A client's requests to the store."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from kvd.client.arguments import Labels, checked_keys, checked_labels, checked_priority
from kvd.client.calls import Call
from kvd.client.dispatch import Dispatch
from kvd.client.memories import Memories
from kvd.memory.blocks import pack_blocks
from kvd.protocol import messages as m


class Reservation:
    """Hits that the store keeps until they are released, or a lease has passed."""

    def __init__(self, dispatch: Dispatch, call: Call) -> None:
        self._dispatch = dispatch
        self._end = call.end
        self.found: Future[Any] = call.answer  # how many leading keys are held, or a flag for each key

    @property
    def ended(self) -> bool:
        return self._end.done()

    def release(self) -> None:
        self._dispatch.abort(self._end)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class StoreCalls:
    def __init__(self, memories: Memories, dispatch: Dispatch) -> None:
        self._memories = memories
        self._dispatch = dispatch

    def save(
        self,
        handles: Sequence[str],
        keys: Sequence[bytes],
        block_ids: Sequence[int],
        priority: int,
        labels: Labels,
    ) -> Future[int]:
        return self._dispatch.transfer(
            partial(_storing, m.Save, list(handles), keys, block_ids, priority, labels)
        )

    def load(
        self, handle: str, keys: Sequence[bytes], block_ids: Sequence[int], priority: int, labels: Labels
    ) -> Future[None]:
        return self._dispatch.transfer(partial(_storing, m.Load, handle, keys, block_ids, priority, labels))

    def lookup(self, handle: str, keys: Sequence[bytes]) -> Future[int]:
        self._memories.require_other_thread()
        return self._dispatch.submit(lambda id: m.Lookup(id, handle, checked_keys(keys)), self._dispatch.now)

    def reserve(self, handle: str, keys: Sequence[bytes], leading: bool) -> Reservation:
        request = (m.Reserve if leading else m.ReserveAny)(
            next(self._memories.channel.ids), handle, checked_keys(keys)
        )
        return Reservation(self._dispatch, self._dispatch.now(Call(request)))

    def reset(self, tier: m.TierName | None, model: str | None) -> Future[int]:
        return self._dispatch.submit(lambda id: m.Reset(id, tier, model), self._dispatch.in_turn)


def _storing(
    kind: type[m.Save] | type[m.Load],
    caches: Any,
    keys: Sequence[bytes],
    block_ids: Sequence[int],
    priority: int,
    labels: Labels,
    id: int,
) -> m.Save | m.Load:
    blocks = pack_blocks(block_ids)
    return kind(id, caches, checked_keys(keys), blocks, checked_priority(priority), **checked_labels(labels))
