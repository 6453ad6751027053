"""The client's counters, on their way to vLLM's log line and its /metrics."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec
from prometheus_client import Counter
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvd.protocol.status import OPERATIONS, Counters

_ABOUT = {
    "submitted": "Transfers that this engine asked of kvd.",
    "completed": "Transfers that ended with their bytes in place.",
    "failed": "Transfers that failed or were aborted.",
    "bytes": "Bytes of KV that completed transfers moved.",
}


@dataclass
class TransferStats(KVConnectorStats):
    """`data` is plain, since vLLM sends it between processes: each operation's counts by name."""

    @classmethod
    def of(cls, counters: dict[str, Counters]) -> Self:
        return cls(msgspec.to_builtins(counters))

    def reset(self) -> None:
        self.data: dict[str, dict[str, int]] = {}

    def aggregate(self, other: "TransferStats") -> Self:
        for operation, counts in other.data.items():
            before = self.data.get(operation, {})
            self.data = self.data | {operation: {name: before.get(name, 0) + counts[name] for name in _ABOUT}}
        return self

    def reduce(self) -> dict[str, int]:
        return {
            f"kvd {operation} {name}": counts[name]
            for operation, counts in self.data.items()
            for name in _ABOUT
        }

    def is_empty(self) -> bool:
        return not self.data


class TransferMetrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._counters = {
            name: metric_types[Counter](
                name=f"vllm:kvd_transfer_{name}_total",
                documentation=about,
                labelnames=[*labelnames, "operation"],
            )
            for name, about in _ABOUT.items()
        }
        for engine in per_engine_labelvalues:  # from 0 on, so that rates are right
            self.observe(dict.fromkeys(OPERATIONS, dict.fromkeys(_ABOUT, 0)), engine)

    def observe(self, transfer_stats_data: dict[str, dict[str, int]], engine_idx: int = 0) -> None:
        for operation, counts in transfer_stats_data.items():
            for name, counter in self._counters.items():
                counter.labels(*self.per_engine_labelvalues[engine_idx], operation).inc(counts[name])
