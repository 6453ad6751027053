"""Whose a block is, and what it depends on.

A label is digests alone, so it needs no table beside it, however many tenants and adapters come and go. One
of all zeros says that nothing is known: no tenant, no adapter, and maybe images.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

LABEL = np.dtype([("tenant", "<u4"), ("adapter", "<u4"), ("weights", "<u4"), ("text_only", "?")])
NOBODY = 0
Labels = NDArray[np.void]
Choice = Callable[[Labels], NDArray[np.bool_]]


def short(digest: bytes) -> int:
    return xxhash.xxh32_intdigest(digest) or 1


class Adapter(NamedTuple):
    name: str
    digest: bytes  # of its contents

    @property
    def marks(self) -> tuple[int, int]:
        return short(self.name.encode()), short(self.digest)

    def replaces(self, labels: Labels) -> NDArray[np.bool_]:
        name, weights = self.marks
        return (labels["adapter"] == name) & (labels["weights"] != weights)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Origin:
    """What a save says of its prefix."""

    tenant: bytes | None = field(default=None, repr=False)  # the SHA-256 of its cache salt
    adapter: Adapter | None = None
    images_from: int | None = 0  # the first key that may depend on an image. None: no key does

    def labels(self, keys: int) -> Labels:
        labels = np.zeros(keys, LABEL)
        if self.tenant:
            labels["tenant"] = short(self.tenant)
        if self.adapter:
            labels["adapter"], labels["weights"] = self.adapter.marks
        labels["text_only"][: self.images_from] = True
        return labels


UNKNOWN = Origin()


def with_images(labels: Labels) -> NDArray[np.bool_]:
    return ~labels["text_only"]


def inherit(children: Labels, parent: np.void) -> None:
    """A block depends on all that its parent does, so no reset takes a parent and leaves its child."""
    if not parent["text_only"]:
        children["text_only"] = False
    if parent["adapter"]:
        children["adapter"], children["weights"] = parent["adapter"], parent["weights"]
