"""The daemon's status as Prometheus metrics. No label holds a caller's text, so the series are few."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from kvd.protocol.status import BOUNDS, DirectoryStatus, Histogram, SharingStatus, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A metric whose name ends in _total is a counter. Each table gives a metric's field and its meaning.
_OF_OPERATIONS = {
    "kvd_transfer_submitted_total": ("submitted", "Transfers asked for"),
    "kvd_transfer_completed_total": ("completed", "Transfers that ended well"),
    "kvd_transfer_failed_total": ("failed", "Transfers that failed, expired or were aborted"),
    "kvd_transfer_bytes_total": ("bytes", "Bytes of completed transfers"),
}
_OF_TIERS = {
    "kvd_store_hit_tokens_total": ("hit_tokens", "Tokens that lookups found"),
    "kvd_store_capacity_bytes": ("capacity", "The size of the tier"),
    "kvd_store_used_bytes": ("bytes", "Bytes in the tier"),
    "kvd_store_blocks": ("blocks", "Blocks in the tier"),
    "kvd_store_evicted_blocks_total": ("evicted", "Blocks that made room for others"),
    "kvd_store_dropped_blocks_total": ("dropped", "Blocks not stored, for want of room or through an error"),
    "kvd_store_damaged_blocks_total": ("damaged", "Blocks that could not be read back"),
}
_OF_QUOTAS = {
    "kvd_quota_limit_bytes": ("limit", "What a model or tenant may hold"),
    "kvd_quota_used_bytes": ("bytes", "What it holds"),
    "kvd_quota_evicted_blocks_total": ("evicted", "Its blocks that went because it was at its quota"),
}
_OF_DIRECTORY = {
    "kvd_directory_published_total": ("published", "Entries written to the directory, or withdrawn"),
    "kvd_directory_lookups_total": ("lookups", "Questions for the directory"),
    "kvd_directory_hits_total": ("hits", "Those that found a peer"),
    "kvd_directory_unanswered_total": ("unanswered", "Those that it did not answer in time"),
}
_OF_SHARING = {
    "kvd_shared_hit_tokens_total": ("hit_tokens", "Tokens that lookups found on peers"),
    "kvd_shared_borrowed_bytes_total": ("borrowed_bytes", "Bytes loaded from peers' stores"),
    "kvd_shared_lent_bytes_total": ("lent_bytes", "Bytes that peers loaded from this store"),
    "kvd_shared_failed_total": ("failed", "Loans from peers that failed or were late"),
}
_OF_STORE = {
    "kvd_store_lookup_tokens_total": ("looked_up_tokens", "Tokens looked up"),
    "kvd_store_recovering": ("recovering", "1 while the store's index is being read back"),
}
_OF_DAEMON = {
    "kvd_clients": ("clients", "Attached clients"),
    "kvd_leases": ("offers", "Offers that hold blocks under a lease"),
    "kvd_claims": ("claims", "Pulls that are reading this daemon's offers"),
    "kvd_draining": ("draining", "1 after SIGTERM"),
}


def render(status: Status, *, healthy: bool) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status, healthy))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: Status, healthy: bool) -> None:
        self._status = status
        self._healthy = healthy

    def collect(self) -> Iterable[Metric]:
        status = self._status
        yield _labelled("kvd_info", "The daemon's version", "version", {status.version: 1})
        yield _single("kvd_healthy", "1 if `kvd health` would pass", self._healthy)
        for table, label, rows in (
            (_OF_OPERATIONS, "operation", status.operations),
            (_OF_TIERS, "tier", status.store.tiers),
        ):
            for name, (field, meaning) in table.items():
                yield _labelled(name, meaning, label, {key: getattr(row, field) for key, row in rows.items()})
        sharing = status.sharing or SharingStatus()
        yield _single("kvd_shared_avoided_peers", "Peers that no lookup waits for", len(sharing.avoided))
        for table, source in ((_OF_STORE, status.store), (_OF_SHARING, sharing), (_OF_DAEMON, status)):
            for name, (field, meaning) in table.items():
                yield _single(name, meaning, getattr(source, field))
        yield from _histograms(status)
        yield from _caches(status)
        yield from _quotas(status)
        yield from _directory(status.directory)
        queues = {"requests": status.requests, "movers": status.mover_queue, "disk": status.store.unwritten}
        yield _labelled("kvd_queue_depth", "Work that is unfinished or waits", "queue", queues)
        peer = status.peer
        yield _single("kvd_peer_links", "Daemons that this one has dialled", len(peer.links) if peer else 0)
        yield _single("kvd_peer_inbound_lanes", "Lanes that peers opened", peer.inbound_lanes if peer else 0)
        used = peer.transport + "-encrypted" * peer.encrypted if peer else "none"
        yield _labelled("kvd_peer_transport_info", "How KV travels between nodes", "transport", {used: 1})
        yield _labelled("kvd_actor_crashes_total", "Crashes of the daemon's actors", "actor", status.crashes)


def _histograms(status: Status) -> Iterator[Metric]:
    durations = HistogramMetricFamily(
        "kvd_transfer_duration_seconds",
        "From arrival to the end, of completed transfers",
        labels=["operation"],
    )
    for operation, latency in status.latencies.items():
        durations.add_metric([operation], _buckets(latency), latency.total)
    yield durations
    lag = status.loop_lag
    yield HistogramMetricFamily("kvd_loop_lag_seconds", "How late the loop wakes", _buckets(lag), lag.total)


def _buckets(histogram: Histogram) -> list[tuple[str, int]]:
    bounds = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
    return list(zip(bounds, accumulate(histogram.counts), strict=True))


def _caches(status: Status) -> Iterator[Metric]:
    caches = status.caches
    attached = sum(cache.attached for cache in caches)
    workers = {"attached": attached, "gone": len(caches) - attached}
    yield _labelled("kvd_caches", "Engines' caches", "worker", workers)
    yield _single("kvd_cache_bytes", "The size of engines' caches", sum(cache.nbytes for cache in caches))
    yield _single("kvd_cache_blocks", "Blocks in engines' caches", sum(cache.blocks for cache in caches))
    busy = {
        "offered": sum(cache.offered_blocks for cache in caches),
        "filling": sum(cache.filling_blocks for cache in caches),
    }
    yield _labelled("kvd_cache_busy_blocks", "Blocks that transfers hold", "state", busy)


def _quotas(status: Status) -> Iterator[Metric]:
    for name, (field, meaning) in _OF_QUOTAS.items():
        family = _kind(name)(name, meaning, labels=["tier", "kind", "name"])
        for tier, held in status.store.tiers.items():
            for quota in held.quotas:
                family.add_metric([tier, quota.kind, quota.name], getattr(quota, field))
        yield family


def _directory(directory: DirectoryStatus | None) -> Iterator[Metric]:
    directory = directory or DirectoryStatus("", fault=None)
    yield _single("kvd_directory_down", "1 while the directory cannot be used", directory.fault is not None)
    for name, (field, meaning) in _OF_DIRECTORY.items():
        yield _single(name, meaning, getattr(directory, field))


def _kind(name: str) -> type[CounterMetricFamily | GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily


def _single(name: str, meaning: str, value: float) -> Metric:
    return _kind(name)(name, meaning, value)


def _labelled(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = _kind(name)(name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
