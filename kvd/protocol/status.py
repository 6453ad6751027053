"""What `kvd status` shows. It holds no secret."""

from bisect import bisect_left
from itertools import accumulate

import msgspec

# The upper bounds of a histogram's buckets, in seconds. One more bucket takes the rest.
BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Histogram(msgspec.Struct):
    counts: list[int] = msgspec.field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    total: float = 0  # seconds

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def since(self, earlier: "Histogram") -> "Histogram":
        counts = [now - then for now, then in zip(self.counts, earlier.counts, strict=True)]
        return Histogram(counts, self.total - earlier.total)

    def bound(self, share: float) -> float | None:
        """The lowest bound that this share of the observations stay within. None if there are none."""
        running = list(accumulate(self.counts))
        return (*BOUNDS, float("inf"))[bisect_left(running, share * running[-1])] if running[-1] else None


# Counted from 0 on, so that rates are right.
OPERATIONS = ("offer", "pull", "push", "expect", "save", "load")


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

    @property
    def under_way(self) -> int:
        return self.submitted - self.completed - self.failed


class PeerStatus(msgspec.Struct):
    address: str
    links: list[str]  # the daemons that this one has dialled
    inbound_lanes: int
    transport: str = "tcp"
    encrypted: bool = False
    keys: list[str] = []  # the names of the cluster keys, the newest first
    keys_in_use: list[str] = []  # by the lanes that peers have opened


class QuotaStatus(msgspec.Struct):
    kind: str  # "model" or "tenant"
    name: str  # from the config. "*" stands for each other tenant, and has the bytes of the largest
    limit: int
    bytes: int
    evicted: int  # blocks


class DirectoryStatus(msgspec.Struct):
    address: str
    fault: str | None = "not reached yet"
    published: int = 0  # entries written or withdrawn
    lookups: int = 0
    hits: int = 0
    unanswered: int = 0  # lookups


class SharingStatus(msgspec.Struct):
    hits: int = 0  # blocks that lookups found on peers
    hit_tokens: int = 0
    borrowed_bytes: int = 0
    lent_bytes: int = 0
    failed: int = 0  # loans from peers, the late ones too
    borrowing: int = 0  # loans under way
    lending: int = 0
    avoided: list[str] = []  # peers that no lookup waits for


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
    hit_tokens: int = 0
    quotas: list[QuotaStatus] = []


class StoreStatus(msgspec.Struct):
    looked_up: int  # blocks
    unwritten: int  # saves that have not reached the disk yet
    recovering: bool
    tiers: dict[str, TierStatus]
    looked_up_tokens: int = 0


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
    latencies: dict[str, Histogram] = {}  # of completed transfers, by operation
    loop_lag: Histogram = msgspec.field(default_factory=Histogram)
    mover_queue: int = 0  # jobs that wait for a mover
    crashes: dict[str, int] = {}  # by actor
    draining: bool = False
    profiling: bool = False
    directory: DirectoryStatus | None = None
    sharing: SharingStatus | None = None
