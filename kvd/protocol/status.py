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
    peer: PeerStatus | None
