"""What the store tells those who watch it."""

from typing import Literal

import msgspec


class Change(msgspec.Struct):
    """Changes come in the order in which they happened.

    stored   `keys` are a run of one prefix, under `parent`
    evicted  `keys` have left the tier, for whatever cause
    cleared  all of the model's blocks have left the tier
    lost     the watcher fell behind: what it knows of any model and tier may be stale
    """

    kind: Literal["stored", "evicted", "cleared", "lost"]
    model: str = ""  # its identity
    tier: str = ""
    keys: list[bytes] = []
    depths: list[int] = []  # each key's position in its prefix
    parent: bytes | None = None
