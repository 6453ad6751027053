"""The store, as the scheduler uses it: hits are reserved ahead, and blocks saved in the background.

A request is saved twice: its prompt when its first token is out, and the rest when it ends.
"""

import secrets
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import psutil
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request

from kvd.client.sync import Client
from kvd.connector.adapters import Adapters
from kvd.connector.batch import StoreLoad, labels_of
from kvd.connector.cache import EngineCache
from kvd.connector.events import Events
from kvd.connector.identity import changed_since, weight_files
from kvd.connector.keys import Keys
from kvd.connector.lookups import Lookups
from kvd.connector.options import Options
from kvd.connector.saves import Saves
from kvd.protocol import limits

log = init_logger("vllm.kvd")

_RESET_SECONDS = 2
_FEW_REQUESTS = 16  # with more, holding them all up for one's lookup costs more than that one gains


@dataclass
class _Tracked:
    keys: Keys
    held: int = 0  # tokens that the engine had when it last asked
    # Preemptions before its last admission. Each admission gets one load, of either kind: after a failed one,
    # vLLM 0.32 counts the request's own blocks against a second, and may then wait for ever.
    admitted_after: int = -1
    saved: int = 0  # tokens


class Prefixes:
    def __init__(
        self, config: VllmConfig, options: Options, cache: EngineCache, client: Client, enabled: bool
    ) -> None:
        self._client = client
        self._cache = cache
        self._enabled = enabled and (cache.keeps_every_token or config.cache_config.enable_prefix_caching)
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
        self._lookups = Lookups(cache, client, on_asking=self._note)
        self._saves = Saves(config, cache, client)
        self._loaded_adapters: set[tuple[str, bytes]] = set()
        self._reports = bool(config.kv_events_config and config.kv_events_config.enable_kv_cache_events)
        self.events: Events | None = None

    def start(self) -> None:
        """Once the ranks are known. vLLM 0.36 names them again at each wake."""
        if self.events:
            return
        self._enabled &= self._cache.on_one_daemon
        if self._enabled and self._reports and len(self._cache.groups) == 1 and self._cache.keeps_every_token:
            self.events = Events(self._cache, self._client)

    def follow_resets(self) -> None:
        """vLLM has no hook before it resets its own prefix cache, which fails while any block is pinned."""

        def reset_prefix_cache(*arguments: Any, **options: Any) -> Any:
            self._saves.flush(_RESET_SECONDS)
            self._cache.unpin()
            if self._mutable:  # this is how vLLM is told of new weights
                self.reset()
            return original(*arguments, **options)

        original = self._cache.manager.reset_prefix_cache
        self._cache.manager.reset_prefix_cache = reset_prefix_cache

    def admit(self, request: Request, *, look_up: bool) -> None:
        if not self._enabled or request.resumable:
            return
        if (digest := self._adapters.identity(request.lora_request)) is None:
            return
        adapter = (request.lora_request.name[: limits.LABEL_CHARACTERS], digest) if digest else None
        if adapter and adapter not in self._loaded_adapters:  # which retires its predecessor's blocks
            self._loaded_adapters.add(adapter)
            self._client.load_adapter(self._cache.ranks[0].model, *adapter)
        keys = Keys(request, self._epoch + digest, self._cache.sections, adapter)
        self._tracked[request.request_id] = _Tracked(keys)
        if look_up:
            self._lookups.enqueue(keys)

    def may_hit(self, request: Request) -> bool:
        return request.request_id in self._tracked

    def tokens_to_load(self, request: Request, computed: int) -> int | None:
        """None: ask again later."""
        tracked, size = self._tracked.get(request.request_id), self._cache.block_size
        if not tracked or tracked.admitted_after == request.num_preemptions:
            return 0
        # The last token is always computed, for its logits.
        tracked.held, usable = computed, (int(request.num_tokens) - 1) // size * size
        if computed >= usable:
            return 0
        hit = self._lookups.hit(tracked.keys, computed, usable, patient=len(self._tracked) <= _FEW_REQUESTS)
        return None if hit is None else hit - computed

    def allocated(self, request: Request, granted: int) -> StoreLoad | None:
        if not (tracked := self._tracked.get(request.request_id)):
            return None
        tracked.admitted_after = request.num_preemptions
        if not granted:
            self._lookups.release(request.request_id)
            if not request.num_preemptions:
                self._awaiting_first_token[request.request_id] = tracked
            return None
        cache, tables = self._cache, self._cache.tables(request)
        missing = [
            (each, cache.needed(each, tracked.held + granted, tracked.held)) for each in cache.sections
        ]
        return StoreLoad(
            request.request_id,
            labels_of(request),
            request.priority,
            pages=[cache.page_ids(section, tables, pages) for section, pages in missing],
            keys=[tracked.keys.of(section, pages) for section, pages in missing],
        )

    def loaded(self, request_id: str) -> None:
        self._lookups.release(request_id)

    def step(self) -> None:
        for request_id, tracked in list(self._awaiting_first_token.items()):
            if tracked.keys.request.num_output_tokens:
                del self._awaiting_first_token[request_id]
                self._save(tracked)
        self._saves.step()
        self._lookups.look_ahead()

    def finish(self, request: Request) -> None:
        self._awaiting_first_token.pop(request.request_id, None)
        if tracked := self._tracked.pop(request.request_id, None):
            self._lookups.release(request.request_id)
            self._save(tracked)

    def reset(self) -> None:
        """Afterwards this engine hits nothing from before, even if the daemon could not be told."""
        for request_id in self._tracked:
            self._lookups.release(request_id)
        self._tracked.clear()
        self._awaiting_first_token.clear()
        self._saves.flush(0)
        if self._enabled and not self._mutable:
            reset = self._client.reset(model=self._cache.ranks[0].model)
            if wait([reset], _RESET_SECONDS).done and not reset.exception():
                return
            log.warning(
                "kvd's store could not be reset: from now on this engine shares no prefix with others"
            )
        self._epoch = secrets.token_bytes(16)

    def _note(self, keys: Keys) -> None:
        if self.events:
            self.events.note(keys)

    def _save(self, tracked: _Tracked) -> None:
        request = tracked.keys.request
        # vLLM counts tokens as computed once they are scheduled, or found in blocks that another request is
        # about to write. Only a token that has come out of these very blocks proves that they hold their KV.
        if request.num_output_tokens and not request.num_preemptions:
            proven = min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1)
            tracked.saved = self._saves.save(tracked.keys, proven, tracked.saved)
            self._note(tracked.keys)
