"""The prefill side of hand-offs, in the scheduler: requests whose KV goes to a decode engine.

A router that waits for this engine's reply gets an offer, which the scheduler makes when the request ends.
Otherwise the ranks push as they compute. So they do where the scheduler cannot vouch for them.
"""

import secrets
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.request import Request, RequestStatus

from kvd.client.sync import Client
from kvd.connector.batch import labels_of
from kvd.connector.cache import EngineCache
from kvd.connector.keys import prompt_digest
from kvd.connector.options import Options
from kvd.connector.params import meetings, named_meeting, params_of, reply_with, transfer_id_of
from kvd.connector.pushes import Pushes
from kvd.connector.support import rewrites_its_kv
from kvd.protocol.errors import KvdError
from kvd.protocol.ticket import Meeting, TicketDict

log = init_logger("vllm.kvd")

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class Departures:
    def __init__(self, config: VllmConfig, options: Options, cache: EngineCache, client: Client) -> None:
        self._config = config
        self._options = options
        self._cache = cache
        self._client = client
        # vLLM 0.32 reports a step before its drafter's kernels have run, and only a rank can wait for them.
        self._drafts_on_a_gpu = rewrites_its_kv(config) and config.device_config.device_type != "cpu"
        self._to_offer: set[str] = set()
        self.pushes = Pushes(config, cache, client)

    def admit(self, request: Request) -> None:
        params = params_of(request)
        if not (self._config.kv_transfer_config.is_kv_producer and params.get("do_remote_decode")):
            return
        if request.resumable:  # its prompt goes on growing, over blocks that would be on their way
            return
        if not self._cache.keeps_every_token:
            self._stop_a_token_early(request)
        try:
            if "transfer_id" in params and not self._options.read_mode:
                meeting = named_meeting(request, self._options.host) or self._here(transfer_id_of(params))
            elif not self._cache.on_one_daemon or self._drafts_on_a_gpu:
                meeting = self._here(secrets.token_hex(16))
            else:
                self._to_offer.add(request.request_id)
                return
            self.pushes.admit(request, meetings(meeting, len(self._cache.sections)))
        except KvdError as error:
            log.warning("kvd cannot push the KV of request %r: %r", request.request_id, error)

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The params for the decode engine, if it can have the request's KV."""
        answered = request.status in _ANSWERED and request.num_computed_tokens >= request.num_prompt_tokens
        if request.request_id in self._to_offer:
            self._to_offer.remove(request.request_id)
            tickets = self._offer(request) if answered else []
        else:
            tickets = self.pushes.finish(request, answered)
        return reply_with(tickets) if tickets else None

    def _here(self, transfer_id: str) -> Meeting:
        return Meeting(**self._client.meeting(transfer_id))

    def _stop_a_token_early(self, request: Request) -> None:
        """The decode engine runs the last token, so it needs states and windows as they were before it."""
        request.max_tokens = 1
        if (
            request.num_prompt_tokens < 2
            or getattr(request.sampling_params, "prompt_logprobs", 0) is not None
        ):
            return  # it will load nothing
        for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
            if (by_token := getattr(request, name)) is not None:
                setattr(request, name, by_token[:-1])
        del request._all_token_ids[-1:]
        request.num_prompt_tokens -= 1
        if hasattr(request, "truncate_block_hashes"):  # on vLLM 0.36, a hash may cover the token after it
            hashed = self._cache.manager.block_pool.hash_block_size
            request.truncate_block_hashes(hashed, self._config.num_hash_lookahead_tokens)

    def _offer(self, request: Request) -> list[TicketDict]:
        cache, tokens, tickets = self._cache, request.num_prompt_tokens, []
        tables, digest, labels = cache.tables(request), prompt_digest(request, tokens), labels_of(request)
        try:
            for section, handles in zip(cache.sections, cache.handles, strict=True):
                pages = cache.needed(section, tokens)
                ids = cache.page_ids(section, tables, pages)
                tickets.append(ticket := self._client.offer(handles, ids, prompt=digest, **labels))
                cache.pin(cache.blocks(section, tables, pages), until=self._client.freed(ticket))
        except KvdError as error:
            log.warning("kvd cannot offer the KV of request %r: %s", request.request_id, error)
            for ticket in tickets:
                self._client.abort(ticket)
            return []
        return tickets
