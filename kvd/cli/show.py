"""`kvd status` for people."""

from datetime import timedelta

from rich import box
from rich.console import Console
from rich.table import Column, Table

from kvd.protocol.status import Status


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} TiB"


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
                size(cache.nbytes),
                *(f"{count:,}" for count in (cache.blocks, cache.offered_blocks, cache.filling_blocks)),
                "attached" if cache.attached else "gone",
            )
        console.print(caches)
    operations = table("operation", "submitted", "completed", "failed", "moved")
    for name, counted in status.operations.items():
        counts = (f"{count:,}" for count in (counted.submitted, counted.completed, counted.failed))
        operations.add_row(name, *counts, size(counted.bytes))
    console.print(operations)
