"""`kvd status` for people."""

from datetime import timedelta

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvd.protocol.sizes import format_size
from kvd.protocol.status import Status


def table(first: str, *numbers: str) -> Table:
    columns = (Column(name, justify="right") for name in numbers)
    return Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def show_status(status: Status) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"kvd {status.version}, pid {status.pid}, up {timedelta(seconds=int(status.uptime))}")
    console.print(f"clients: {status.clients}   open offers: {status.offers}   being read: {status.claims}")
    if peer := status.peer:
        console.print(f"peer address: {peer.address}   linked to: {', '.join(peer.links) or 'none'}")
    if status.caches:
        caches = table("cache of", "rank", "device", "size", "blocks", "offered", "filling", "worker")
        for cache in status.caches:
            caches.add_row(
                repr(cache.model)[1:-1],  # a client's text must not steer the terminal
                f"{cache.rank}/{cache.ranks}",
                cache.device,
                format_size(cache.nbytes),
                *(f"{count:,}" for count in (cache.blocks, cache.offered_blocks, cache.filling_blocks)),
                "attached" if cache.attached else "gone",
            )
        console.print(caches)
    operations = table("operation", "submitted", "completed", "failed", "moved")
    for name, counted in status.operations.items():
        counts = (f"{count:,}" for count in (counted.submitted, counted.completed, counted.failed))
        operations.add_row(name, *counts, format_size(counted.bytes))
    console.print(operations)
    tiers = table("store", "used", "of", "blocks", "hit rate", "evicted", "dropped", "damaged")
    for name, tier in status.store.tiers.items():
        tiers.add_row(
            name,
            format_size(tier.bytes),
            format_size(tier.capacity),
            f"{tier.blocks:,}",
            f"{tier.hits / max(1, status.store.looked_up):.1%}",
            *(f"{count:,}" for count in (tier.evicted, tier.dropped, tier.damaged)),
        )
    console.print(tiers)
    if models := sorted({model for tier in status.store.tiers.values() for model in tier.models}):
        console.print(f"stored models: {', '.join(map(repr, models))}")
