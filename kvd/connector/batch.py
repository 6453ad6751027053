"""What passes between an engine's scheduler and its ranks. Lists have an entry for each section."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.v1.request import Request

from kvd.client.arguments import Labels
from kvd.protocol.ticket import TicketDict


class Section(NamedTuple):
    """Layers of one shape in one of vLLM's cache groups. On each rank that has any, they are one cache.

    Its blocks are called pages here, since a kernel may cut each of vLLM's blocks into several.
    """

    group: int
    page_tokens: int
    key_tokens: int  # that one key of the store covers


@dataclass
class RankHandle(KVConnectorHandshakeMetadata):
    """At start, each rank tells the scheduler the handles by which its blocks can be offered and saved."""

    caches: dict[int, tuple[Section, str]] = field(repr=False)  # by the section's number
    model: str
    daemon: str


@dataclass
class Load:
    request_id: str
    labels: Labels
    priority: int
    pages: list[list[int]]


@dataclass
class HandoffLoad(Load):
    tickets: list[TicketDict] | None = field(repr=False)  # None if the API caller sent malformed ones
    starts: list[int]
    prompt: bytes


@dataclass
class StoreLoad(Load):
    keys: list[list[bytes]] = field(repr=False)


@dataclass
class PushStart:
    labels: Labels
    tickets: list[TicketDict] = field(repr=False)
    totals: list[int]
    prompt: bytes


@dataclass
class Chunk:
    """The pages of a push that are complete after this step."""

    push: int
    pages: list[list[int]]
    start: PushStart | None  # with its first chunk


@dataclass
class Batch(KVConnectorMetadata):
    """One step's work. Every rank gets the same."""

    loads: list[HandoffLoad | StoreLoad]
    chunks: list[Chunk]
    called_off: list[int]  # pushes


@dataclass
class Report(KVConnectorWorkerMetadata):
    freed: Counter[int]  # for each push, the ranks that have stopped reading its blocks in this step

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.freed + other.freed)


def labels_of(request: Request) -> Labels:
    return Labels(
        request_id=request.request_id, traceparent=(request.trace_headers or {}).get("traceparent", "")
    )
