"""kvd: a per-node daemon that owns the KV cache of vLLM engines and moves it for them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvd.protocol.errors import (
    AbortedError,
    AsleepError,
    CapacityError,
    DaemonDeadError,
    HandshakeError,
    InvalidRequestError,
    KvdError,
    TicketError,
    TransferError,
)
from kvd.protocol.layout import Layout

if TYPE_CHECKING:
    from kvd.client.aio import AsyncCache, AsyncClient
    from kvd.client.group import AsyncGroup, Group
    from kvd.client.sync import Cache, Client

__all__ = [
    "AbortedError",
    "AsleepError",
    "AsyncCache",
    "AsyncClient",
    "AsyncGroup",
    "Cache",
    "CapacityError",
    "Client",
    "DaemonDeadError",
    "Group",
    "HandshakeError",
    "InvalidRequestError",
    "KvdError",
    "Layout",
    "TicketError",
    "TransferError",
]

# Imported on first use, so that the health probe starts quickly.
_LAZY = {
    "AsyncCache": "aio",
    "AsyncClient": "aio",
    "Cache": "sync",
    "Client": "sync",
    "AsyncGroup": "group",
    "Group": "group",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'kvd' has no attribute {name!r}")
    return getattr(import_module(f"kvd.client.{_LAZY[name]}"), name)
