"""The names of a request's KV: its prompt's digest in a hand-off, and its blocks' keys in the store."""

import math
from hashlib import sha256
from struct import pack

from msgspec.msgpack import encode
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys
from vllm.v1.request import Request

from kvd.client.arguments import SaveOptions
from kvd.connector.batch import Section, labels_of
from kvd.protocol import limits

_TOKEN_BYTES = 8


def prompt_digest(request: Request, tokens: int) -> bytes:
    """Covers those tokens, and what vLLM's own block hashes add: salt, adapter, images, embeddings."""
    extras, _ = generate_block_hash_extra_keys(request, 0, tokens, 0)
    return sha256(encode((_packed(request.all_token_ids[:tokens]), extras))).digest()


def block_keys(request: Request, block_size: int, seed: bytes, known: list[bytes], stop: int) -> list[bytes]:
    """The store's keys for the blocks after `known`, up to `stop`. They are on disk, so must never change.

    vLLM's own block hashes depend on PYTHONHASHSEED, the hash setting and the version of pickle.
    """
    first, end = len(known) * block_size, stop * block_size
    tokens, size = _packed(request.all_token_ids[first:end]), block_size * _TOKEN_BYTES
    any_extras, _ = generate_block_hash_extra_keys(request, first, end, 0)
    keys, key, extras, image = [], known[-1] if known else seed, None, 0
    for block, start in enumerate(range(first, end, block_size)):
        if any_extras:  # asking takes as long as hashing
            extras, image = generate_block_hash_extra_keys(request, start, start + block_size, image)
        key = sha256(encode((key, tokens[block * size : (block + 1) * size], extras))).digest()
        keys.append(key)
    return keys


def _packed(tokens: list[int]) -> bytes:
    return pack(f"<{len(tokens)}q", *tokens)


class Keys:
    """One chain of hashes, in steps that suit every section. Each takes the keys at its own steps."""

    def __init__(
        self, request: Request, seed: bytes, sections: list[Section], adapter: tuple[str, bytes] | None
    ) -> None:
        self._adapter = adapter
        self.request = request
        self._seed = seed
        self._step = math.gcd(*(section.key_tokens for section in sections))
        self._chain: list[bytes] = []
        self.most_tokens = self._step * limits.KEYS_PER_REQUEST

    def of(self, section: Section, pages: range) -> list[bytes]:
        start, stop = (page * section.page_tokens // self._step for page in (pages.start, pages.stop))
        if len(self._chain) < stop:
            self._chain += block_keys(self.request, self._step, self._seed, self._chain, stop)
        each = section.key_tokens // self._step
        return self._chain[start + each - 1 : stop : each]

    def origin(self, section: Section, pages: range) -> SaveOptions:
        request, images_from = self.request, None
        if request.mm_features:
            first_token = min(feature.mm_position.offset for feature in request.mm_features)
            images_from = max(0, first_token - pages.start * section.page_tokens) // section.key_tokens
        return SaveOptions(
            salt=request.cache_salt, adapter=self._adapter, images_from=images_from, **labels_of(request)
        )
