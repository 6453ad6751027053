"""The store, as the scheduler uses it: hits are reserved on arrival, and blocks saved in the background.

A request is saved twice: its prompt when its first token is out, and the rest when it ends. Blocks under a
save are pinned in vLLM's pool, so neither preemption nor the request's end can let them be overwritten.
"""

import secrets
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

import psutil
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from kvd.client.core import Reservation
from kvd.client.sync import Client
from kvd.connector.adapters import Adapters
from kvd.connector.batch import RankHandle, StoreLoad
from kvd.connector.identity import block_keys, changed_since, weight_files
from kvd.connector.options import Options
from kvd.protocol import limits
from kvd.protocol.errors import DaemonDeadError

log = init_logger("vllm.kvd")

_PATIENCE_SECONDS = 0.002  # a lookup in RAM answers within this, which spares its request a whole step
_EARLY_LOOKUPS = 256  # with more requests than this, one is looked up only when its turn comes
_LONGEST_LOOKUP_SECONDS = 10  # then the disk is taken to hang, and the request is computed
_PINNED_SHARE = 0.5  # of vLLM's blocks, so that a stalled save leaves the engine room. Saves are cut to it.
_RESET_SECONDS = 2


@dataclass
class _Tracked:
    request: Request
    seed: bytes
    keys: list[bytes] = field(default_factory=list)
    reservation: Reservation | None = None
    asked_at: float = 0
    first_block: int = 0
    # Preemptions before its last admission. Each admission gets one load, of either kind: after a failed one,
    # vLLM 0.32 counts the request's own blocks against a second, and may then wait for ever.
    admitted_after: int = -1
    saved_blocks: int = 0

    def release(self) -> None:
        if self.reservation:
            self.reservation.release()
            self.reservation = None


class Prefixes:
    _manager: KVCacheManager  # these two are set while the engine starts
    ranks: list[RankHandle]

    def __init__(
        self, config: VllmConfig, block_size: int, client: Client, options: Options, enabled: bool
    ) -> None:
        self._client = client
        self._block_size = block_size
        self._enabled = enabled
        started = psutil.Process().create_time()
        self._adapters = Adapters(started)
        self._mutable = config.weight_transfer_config is not None
        # An engine that may have other weights than its fingerprint says shares nothing.
        replaced = not options.weights_id and changed_since(started, weight_files(config.model_config))
        if replaced:
            log.warning(
                "The weights' files changed while this engine started, so it shares no prefix with others"
            )
        self._epoch = secrets.token_bytes(16) if self._mutable or replaced else b""
        self._tracked: dict[str, _Tracked] = {}
        self._awaiting_first_token: dict[str, _Tracked] = {}
        self._dropped = 0
        self._saves: dict[Future[int], list[Any]] = {}

    @property
    def saving(self) -> bool:
        return bool(self._saves)

    def bind(self, manager: KVCacheManager) -> None:
        """vLLM has no hook before it resets its own prefix cache, which fails while any block is pinned."""

        def reset_prefix_cache(*arguments: Any, **options: Any) -> Any:
            wait(self._saves, _RESET_SECONDS)
            self._unpin()
            if self._mutable:  # this is how vLLM is told of new weights
                self.reset()
            return original(*arguments, **options)

        self._manager, original = manager, manager.reset_prefix_cache
        manager.reset_prefix_cache = reset_prefix_cache

    def admit(self, request: Request, *, look_up: bool) -> None:
        if not self._enabled or request.resumable:
            return
        if (adapter := self._adapters.identity(request.lora_request)) is not None:
            tracked = self._tracked[request.request_id] = _Tracked(request, self._epoch + adapter)
            if look_up and len(self._tracked) <= _EARLY_LOOKUPS:
                self._reserve(tracked)

    def may_hit(self, request: Request) -> bool:
        return request.request_id in self._tracked

    def tokens_to_load(self, request: Request, computed: int) -> int | None:
        """None: ask again later."""
        tracked = self._tracked.get(request.request_id)
        if not tracked or tracked.admitted_after == request.num_preemptions:
            return 0
        # The last token is always computed, for its logits.
        tracked.first_block, usable = (
            computed // self._block_size,
            (int(request.num_tokens) - 1) // self._block_size,
        )
        if tracked.first_block >= usable:
            return 0
        reservation = tracked.reservation
        if not reservation or (reservation.ended and not reservation.found.exception()):  # past its lease
            reservation = self._reserve(tracked)
        waited = time.monotonic() - tracked.asked_at
        if wait([reservation.found], _PATIENCE_SECONDS - waited).not_done:
            return None if waited < _LONGEST_LOOKUP_SECONDS else 0
        if reservation.found.exception():
            return 0
        return max(0, min(reservation.found.result(), usable) * self._block_size - computed)

    def allocated(self, request: Request, granted: int) -> StoreLoad | None:
        if not (tracked := self._tracked.get(request.request_id)):
            return None
        tracked.admitted_after = request.num_preemptions
        if not granted:
            tracked.release()
            if not request.num_preemptions:
                self._awaiting_first_token[request.request_id] = tracked
            return None
        span = slice(tracked.first_block, tracked.first_block + granted // self._block_size)
        block_ids = self._manager.get_block_ids(request.request_id)[0]
        return StoreLoad(request.request_id, block_ids[span], request.priority, tracked.keys[span])

    def loaded(self, request_id: str) -> None:
        if tracked := self._tracked.get(request_id):
            tracked.release()

    def step(self) -> None:
        for request_id, tracked in list(self._awaiting_first_token.items()):
            if tracked.request.num_output_tokens:
                del self._awaiting_first_token[request_id]
                self._save(tracked)
        self._unpin()

    def finish(self, request: Request) -> None:
        self._awaiting_first_token.pop(request.request_id, None)
        if tracked := self._tracked.pop(request.request_id, None):
            tracked.release()
            self._save(tracked)

    def reset(self) -> None:
        """Afterwards this engine hits nothing from before, even if the daemon could not be told."""
        for tracked in self._tracked.values():
            tracked.release()
        self._tracked.clear()
        self._awaiting_first_token.clear()
        if self._enabled and not self._mutable:
            reset = self._client.reset(model=self.ranks[0].model)
            if wait([reset], _RESET_SECONDS).done and not reset.exception():
                return
            log.warning(
                "kvd's store could not be reset: from now on this engine shares no prefix with others"
            )
        self._epoch = secrets.token_bytes(16)

    def _keys(self, tracked: _Tracked, tokens: int) -> list[bytes]:
        blocks = min(tokens // self._block_size, limits.KEYS_PER_REQUEST)
        if len(tracked.keys) < blocks:
            tracked.keys += block_keys(tracked.request, self._block_size, tracked.seed, tracked.keys, blocks)
        return tracked.keys[:blocks]

    def _reserve(self, tracked: _Tracked) -> Reservation:
        keys = self._keys(tracked, tracked.request.num_tokens)
        tracked.reservation = self._client.reserve(self.ranks[0].handle, keys)
        tracked.asked_at = time.monotonic()
        return tracked.reservation

    def _save(self, tracked: _Tracked) -> None:
        request, pool = tracked.request, self._manager.block_pool
        # vLLM counts tokens as computed once they are scheduled, or found in blocks that another request is
        # about to write. Only a token that has come out of these very blocks proves that they hold their KV.
        if not request.num_output_tokens or request.num_preemptions:
            return
        proven = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
        keys = self._keys(tracked, proven)
        if len(keys) <= tracked.saved_blocks:
            return
        blocks = self._manager.get_blocks(request.request_id).blocks[0][: len(keys)]
        pinned = {block.block_id for saving in self._saves.values() for block in saving}
        for position, block in enumerate(blocks):
            pinned.add(block.block_id)
            if len(pinned) > _PINNED_SHARE * pool.num_gpu_blocks:
                self._note_dropped(len(blocks) - position)
                keys, blocks = keys[:position], blocks[:position]
                break
        if len(keys) <= tracked.saved_blocks:
            return
        tracked.saved_blocks = len(keys)
        pool.touch(blocks)
        handles = [rank.handle for rank in self.ranks]
        self._saves[self._client.save(handles, keys, [block.block_id for block in blocks])] = blocks

    def _note_dropped(self, blocks: int) -> None:
        before, self._dropped = self._dropped, self._dropped + blocks
        if self._dropped.bit_length() > before.bit_length():  # each time that the count has doubled
            log.warning("%d blocks so far were not saved to kvd, as too many were under saves", self._dropped)

    def _unpin(self) -> None:
        for save in [save for save in self._saves if save.done()]:
            self._manager.block_pool.free_blocks(reversed(self._saves.pop(save)))
            if (error := save.exception()) and not isinstance(error, DaemonDeadError):
                log.warning("kvd could not save a prefix: %r", error)
