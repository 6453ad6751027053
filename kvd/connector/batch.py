"""What passes between an engine's scheduler and its ranks."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)


def this_node() -> str:
    """Equal in all containers of one machine."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


@dataclass
class RankHandle(KVConnectorHandshakeMetadata):
    """At start, each rank tells the scheduler the handle by which its blocks can be offered."""

    handle: str = field(repr=False)
    model: str
    node: str = field(default_factory=this_node)


@dataclass
class Load:
    request_id: str
    block_ids: list[int]
    priority: int


@dataclass
class HandoffLoad(Load):
    ticket: Any = field(repr=False)  # None if the API caller sent a malformed one
    start: int
    prompt: bytes


@dataclass
class StoreLoad(Load):
    keys: list[bytes] = field(repr=False)


@dataclass
class Batch(KVConnectorMetadata):
    """One step's work. Every rank gets the same."""

    loads: list[HandoffLoad | StoreLoad] = field(default_factory=list)
    # Requests whose offers have ended. vLLM frees blocks only on the ranks' word, so they repeat these.
    returned: list[str] = field(default_factory=list)
