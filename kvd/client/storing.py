"""A client's requests to the store."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from kvd.client.arguments import (
    Labels,
    SaveOptions,
    checked_adapter,
    checked_count,
    checked_keys,
    checked_labels,
    checked_priority,
    checked_tenant,
)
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
        options: SaveOptions,
    ) -> Future[int]:
        def request(id: int) -> m.Save:
            adapter = options.get("adapter")
            return m.Save(
                id,
                list(handles),
                *_checked(keys, block_ids, priority),
                tenant=checked_tenant(options.get("salt")),
                adapter=None if adapter is None else checked_adapter(adapter),
                images_from=checked_count("images_from", options.get("images_from", 0)),
                **checked_labels(options, others=SaveOptions.__optional_keys__),
            )

        return self._dispatch.transfer(request)

    def load(
        self, handle: str, keys: Sequence[bytes], block_ids: Sequence[int], priority: int, labels: Labels
    ) -> Future[None]:
        return self._dispatch.transfer(
            lambda id: m.Load(id, handle, *_checked(keys, block_ids, priority), **checked_labels(labels))
        )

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

    def reset_multimodal(self, tier: m.TierName | None, model: str | None) -> Future[int]:
        return self._dispatch.submit(lambda id: m.ResetMultimodal(id, tier, model), self._dispatch.in_turn)

    def load_adapter(self, model: str, name: str, digest: bytes) -> Future[int]:
        return self._dispatch.submit(
            lambda id: m.LoadAdapter(id, model, *checked_adapter((name, digest))), self._dispatch.in_turn
        )


def _checked(
    keys: Sequence[bytes], block_ids: Sequence[int], priority: int
) -> tuple[list[bytes], bytes, int]:
    return checked_keys(keys), pack_blocks(block_ids), checked_priority(priority)
