"""A request's keys in the store."""

import math

from vllm.v1.request import Request

from kvd.connector.batch import Section
from kvd.connector.identity import block_keys
from kvd.protocol import limits


class Keys:
    """One chain of hashes, in steps that suit every section. Each takes the keys at its own steps."""

    def __init__(self, request: Request, seed: bytes, sections: list[Section]) -> None:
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
