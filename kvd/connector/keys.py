"""A request's keys in the store, and the labels that go with them."""

import math

from vllm.v1.request import Request

from kvd.client.arguments import SaveOptions
from kvd.connector.batch import Section, labels_of
from kvd.connector.identity import block_keys
from kvd.protocol import limits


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
