"""`kvd status` and `kvd explain` for people."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from kvd.protocol.inspection import Step, Story
from kvd.protocol.sizes import format_size
from kvd.protocol.status import BOUNDS, Histogram, Status


def console() -> Console:
    """One that takes no text for markup."""
    return Console(markup=False, emoji=False, highlight=False)


def table(first: str, *numbers: str) -> Table:
    columns = (Column(name, justify="right") for name in numbers)
    return Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD, pad_edge=False)


def printable(text: str) -> str:
    """A caller's text must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def within(histogram: Histogram, share: float) -> str:
    if (bound := histogram.bound(share)) is None:
        return "-"
    return f">{format_seconds(BOUNDS[-1])}" if math.isinf(bound) else f"<{format_seconds(bound)}"


def show_status(status: Status) -> None:
    parts = *summary(status, status.loop_lag), *caches(status), _operations(status), *store(status)
    console().print(*parts, sep="\n")


def summary(status: Status, loop_lag: Histogram) -> Iterator[str]:
    states = {
        "draining": status.draining,
        "recovering its store": status.store.recovering,
        "profiling": status.profiling,
    }
    doing = "".join(f", {state}" for state, holds in states.items() if holds)
    yield f"kvd {status.version}, pid {status.pid}, up {timedelta(seconds=int(status.uptime))}{doing}"
    yield f"clients: {status.clients}   open offers: {status.offers}   being read: {status.claims}"
    yield (
        f"waiting for a mover: {status.mover_queue}   for the disk: {status.store.unwritten}   "
        f"loop lag, p99: {within(loop_lag, 0.99)}"
    )
    if peer := status.peer:
        yield f"peer address: {peer.address}   linked to: {', '.join(peer.links) or 'none'}"
        keys = (f"{name}{' (in use)' * (name in peer.keys_in_use)}" for name in peer.keys)
        secrecy = "encrypted" if peer.encrypted else "in the clear"
        yield f"transport: {peer.transport}, {secrecy}   cluster keys: {', '.join(keys) or 'unknown'}"
    if directory := status.directory:
        state = f"down ({printable(directory.fault)})" if directory.fault else "up"
        yield f"directory: {directory.address}, {state}   hits: {directory.hits:,} of {directory.lookups:,}"
    if sharing := status.sharing:
        yield f"blocks found on peers: {sharing.hits:,}   avoided: {', '.join(sharing.avoided) or 'none'}"
    if crashed := [f"{actor} ({count})" for actor, count in status.crashes.items() if count]:
        yield f"actors that crashed (see the log): {', '.join(crashed)}"


def caches(status: Status) -> Iterator[Table]:
    if not status.caches:
        return
    shown = table("cache of", "rank", "device", "size", "blocks", "offered", "filling", "worker")
    for cache in status.caches:
        shown.add_row(
            printable(cache.model),
            f"{cache.rank}/{cache.ranks}",
            cache.device,
            format_size(cache.nbytes),
            *(f"{count:,}" for count in (cache.blocks, cache.offered_blocks, cache.filling_blocks)),
            "attached" if cache.attached else "gone",
        )
    yield shown


def _operations(status: Status) -> RenderableType:
    shown = table("operation", "under way", "completed", "failed", "moved", "p50", "p99")
    for name, counted in status.operations.items():
        if counted.submitted:
            latency = status.latencies.get(name, Histogram())
            counts = (f"{count:,}" for count in (counted.under_way, counted.completed, counted.failed))
            shown.add_row(
                name, *counts, format_size(counted.bytes), within(latency, 0.5), within(latency, 0.99)
            )
    return shown if shown.rows else "no transfers yet"


def store(status: Status) -> Iterator[RenderableType]:
    if not any(tier.capacity for tier in status.store.tiers.values()):
        yield "the store is off"
        return
    tiers = table("store", "used", "of", "blocks", "hit rate", "evicted", "dropped", "damaged")
    for name, tier in status.store.tiers.items():
        tiers.add_row(
            name,
            format_size(tier.bytes),
            format_size(tier.capacity),
            f"{tier.blocks:,}",
            f"{tier.hits / status.store.looked_up:.1%}" if status.store.looked_up else "-",
            *(f"{count:,}" for count in (tier.evicted, tier.dropped, tier.damaged)),
        )
    yield tiers
    quotas = table("quota of", "tier", "used", "of", "evicted")
    for name, tier in status.store.tiers.items():
        for quota in tier.quotas:
            sizes = format_size(quota.bytes), format_size(quota.limit)
            quotas.add_row(f"{quota.kind} {printable(quota.name)}", name, *sizes, f"{quota.evicted:,}")
    if quotas.rows:
        yield quotas
    if models := sorted({model for tier in status.store.tiers.values() for model in tier.models}):
        yield f"stored models: {', '.join(map(repr, models))}"


def story_lines(story: Story) -> Iterator[str]:
    requests: dict[tuple[str, str], list[Step]] = {}
    for step in story.steps:
        requests.setdefault((step.request_id, step.trace_id), []).append(step)
    if story.left_out:
        yield f"({story.left_out:,} earlier transfers match too: give more of the id)"
    for (request_id, trace_id), steps in requests.items():
        yield f"request {request_id!r}" + (f", trace {trace_id}" if trace_id else "")
        for step in steps:
            began = datetime.fromtimestamp(step.began).isoformat(" ", "milliseconds")
            yield f"  {began}  {step.operation:<6}  {_outcome(step)}"


def _outcome(step: Step) -> str:
    if step.seconds is None:
        return "under way"
    if step.error:
        return f"failed after {format_seconds(step.seconds)}: {printable(step.error)}"
    return f"done in {format_seconds(step.seconds)}, {format_size(step.bytes)}"
