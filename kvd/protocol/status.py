"""What `kvd status` shows. It holds no secret."""

import msgspec


class CacheStatus(msgspec.Struct):
    generation: int
    model: str
    device: str
    rank: int
    ranks: int
    nbytes: int
    blocks: int
    offered_blocks: int
    filling_blocks: int
    attached: bool  # False: its worker has gone, and its offers keep it


class Counters(msgspec.Struct):
    submitted: int = 0
    completed: int = 0
    failed: int = 0
    bytes: int = 0


class PeerStatus(msgspec.Struct):
    address: str
    links: list[str]  # the daemons that this one has dialled
    inbound_lanes: int


class TierStatus(msgspec.Struct):
    """The counts are of blocks."""

    capacity: int
    bytes: int = 0
    blocks: int = 0
    hits: int = 0
    evicted: int = 0
    dropped: int = 0  # not stored, for want of room or through an error
    damaged: int = 0
    models: list[str] = []


class StoreStatus(msgspec.Struct):
    looked_up: int  # blocks
    unwritten: int  # saves that have not reached the disk yet
    recovering: bool
    tiers: dict[str, TierStatus]


class Status(msgspec.Struct):
    version: str
    boot: str
    pid: int
    uptime: float
    clients: int
    caches: list[CacheStatus]
    offers: int
    claims: int
    requests: int
    operations: dict[str, Counters]
    store: StoreStatus
    peer: PeerStatus | None
