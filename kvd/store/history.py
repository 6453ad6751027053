"""Learns from the traffic what a block is worth keeping.

Every key that was asked for is remembered for a while, held or not, with its time and its *kind*: which turn
of a conversation last used it, and how much that turn added. From how often and how soon each kind comes back
follows its worth at each age: the most hits per unit of time and room that keeping it longer can bring.
With no evidence yet, worth falls with age, which is LRU.

Time is the count of requests, never the clock, so a replay at any speed behaves as the traffic did.
"""

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Kinds = NDArray[np.uint8]
Times = NDArray[np.uint32]  # these wrap around, and so do their differences

_KEYS = 1 << 20  # remembered at most; a newcomer takes the place of whichever key it collides with
# Few kinds are learned quickly. A turn adds either little or much, measured against this traffic's own mean.
_TURNS, _GROWTHS = 4, 2
_LITTLE = 0.25
_KINDS = _TURNS * _GROWTHS
_IS_END = 0x80  # beside the kind: the key was the last of its request
_NEXT_TURN = np.minimum(np.arange(256) % _IS_END // _GROWTHS + 1, _TURNS - 1)  # by kind
_EDGES = np.concatenate(([0], 2 ** np.arange(4, 32.1, 0.5)))  # of the age groups
_AGES = len(_EDGES) - 1
_REFIT_EVERY = 64
_CENSUS = 1 << 15  # keys looked at in each refit
# How many requests' worth of evidence it takes to outweigh an assumption.
_DOUBT_OF_A_FACTOR, _DOUBT_OF_A_CELL = 1, 8


def hashes_of(keys: Sequence[bytes], seed: int) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(keys)) ^ np.uint64(seed)


class History:
    def __init__(self) -> None:
        self.now = 0
        self._marks = np.zeros(_KEYS, np.uint32)
        self._times = np.zeros(_KEYS, np.uint32)
        self._kinds = np.zeros(_KEYS, np.uint8)
        self._returns = np.zeros((_KINDS, _AGES))  # keys that were asked for again
        self._waiting = np.zeros((_KINDS, _AGES))  # keys times the time that they waited
        self._typical_growth = self._typical_length = 1.0
        self._requests = self._refits = 0
        self._fit()

    def asked(self, hashes: Hashes) -> Kinds:
        """A request has come for these keys, in prefix order."""
        places, marks, known = self._find(hashes)
        before = self._kinds[places]
        if known:
            old = before[:known] % _IS_END
            np.add.at(self._returns, (old, self._age_groups(self._times[places[:known]])), 1)
        kinds = self._classify(before, known)
        self._note(places, marks, kinds)
        return kinds

    def saved(self, hashes: Hashes) -> Kinds:
        """A save is no new request. What it adds to one, such as the answer, is of that request's kind."""
        places, marks, known = self._find(hashes)
        kinds = self._kinds[places]
        if known and kinds[known - 1] & _IS_END:
            kinds[known:] = kinds[known - 1]
        else:
            kinds[known:] = self._classify(kinds, known)[known:]
        kinds %= _IS_END
        self._note(places[known:], marks[known:], kinds[known:])
        return kinds

    def worth(self, kinds: Kinds, times: Times) -> NDArray[np.float64]:
        """The older of two equals is worth a little less."""
        return self._worth[kinds, self._age_groups(times)] * (1 - 1e-12 * (np.uint32(self.now) - times))  # type: ignore[no-any-return]

    def _find(self, hashes: Hashes) -> tuple[NDArray[np.intp], NDArray[np.uint32], int]:
        """Where the keys are noted, how they are told from others there, and how long a prefix is known."""
        places = (hashes & np.uint64(_KEYS - 1)).astype(np.intp)
        marks = (hashes >> np.uint64(32)).astype(np.uint32) | np.uint32(1)
        (known,) = np.nonzero(self._marks[places] == marks)
        if not len(known):
            return places, marks, 0
        # A key's whole prefix was seen with it, so one that a collision has replaced is restored.
        nearest = places[known[np.searchsorted(known, np.arange(known[-1] + 1))]]
        prefix = slice(len(nearest))
        self._times[places[prefix]], self._kinds[places[prefix]] = self._times[nearest], self._kinds[nearest]
        self._marks[places[prefix]] = marks[prefix]
        return places, marks, len(nearest)

    def _classify(self, before: Kinds, known: int) -> Kinds:
        turns = np.zeros(len(before), np.uint8)
        turns[:known] = _NEXT_TURN[before[:known]]
        if known and before[known - 1] & _IS_END:  # it goes on where a request ended: the same conversation
            turns[known:] = turns[known - 1]
        growth = len(before) - known
        self._requests += 1
        weight = 1 / min(self._requests, 1024)
        self._typical_growth += (growth - self._typical_growth) * weight
        self._typical_length += (len(before) - self._typical_length) * weight
        return turns * np.uint8(_GROWTHS) + np.uint8(growth > _LITTLE * self._typical_growth)

    def _note(self, places: NDArray[np.intp], marks: NDArray[np.uint32], kinds: Kinds) -> None:
        self.now = (self.now + 1) % 2**32
        self._marks[places], self._times[places], self._kinds[places] = marks, self.now, kinds
        self._kinds[places[-1:]] |= _IS_END
        if self.now % _REFIT_EVERY == 0:
            self._take_census()
            self._fit()

    def _age_groups(self, times: Times) -> NDArray[np.intp]:
        return np.searchsorted(_EDGES, np.uint32(self.now) - times, "right") - 1

    def _take_census(self) -> None:
        self._refits += 1
        start = self._refits * _CENSUS % _KEYS
        sample = start + np.flatnonzero(self._marks[start : start + _CENSUS])
        cells = (self._kinds[sample] % _IS_END).astype(np.intp) * _AGES + self._age_groups(
            self._times[sample]
        )
        counts = np.bincount(cells, minlength=_KINDS * _AGES).reshape(_KINDS, _AGES)
        self._waiting += counts * (_REFIT_EVERY * _KEYS / _CENSUS)
        # Traffic changes, so evidence fades: within some thousands of requests, more slowly for great ages.
        fading = 1 - _REFIT_EVERY / (8192 + 4 * _EDGES[1:])
        self._returns *= fading
        self._waiting *= fading

    def _rates(self) -> NDArray[np.float64]:
        """Returns per key and unit of time, by kind and age.

        Age, turn and growth are first given a factor each, which takes little evidence. A single kind and age
        departs from their product only on much evidence of its own.
        """
        shape = _TURNS, _GROWTHS, _AGES
        returns, waiting = self._returns.reshape(shape), self._waiting.reshape(shape)
        request = max(1, self._typical_length)  # its keys return together, so they are one piece of evidence

        def revised(rates: NDArray[np.float64], over: tuple[int, ...], doubt: float) -> NDArray[np.float64]:
            seen, expected = (counts.sum(over, keepdims=True) for counts in (returns, rates * waiting))
            return rates * (seen + doubt * request) / (expected + doubt * request)  # type: ignore[no-any-return]

        rates = np.broadcast_to(0.1 / _EDGES[1:], shape)
        for over in ((0, 1), (1, 2), (0, 2), (0, 1), (2,)):
            rates = revised(rates, over, _DOUBT_OF_A_FACTOR)
        return revised(rates, (), _DOUBT_OF_A_CELL).reshape(_KINDS, _AGES)

    def _fit(self) -> None:
        rates = self._rates()
        # For a block in each age group: the hits to expect there, the time spent there, the chance to go on.
        stays = np.exp(-rates * np.diff(_EDGES))
        hits, time = 1 - stays, (1 - stays) / rates
        self._worth = rates.copy()
        total_hits, total_time, alive = hits.copy(), time.copy(), stays.copy()
        for further in range(1, 12):
            total_hits[:, :-further] += alive[:, :-further] * hits[:, further:]
            total_time[:, :-further] += alive[:, :-further] * time[:, further:]
            alive[:, :-further] *= stays[:, further:]
            np.maximum(self._worth, total_hits / total_time, out=self._worth)
