"""`kvd top`: the daemon's status, with rates over the last interval."""

import time

from rich.console import Group, RenderableType
from rich.live import Live

from kvd.cli import show
from kvd.client.probe import get_status
from kvd.protocol.errors import DaemonDeadError
from kvd.protocol.paths import Sockets
from kvd.protocol.sizes import format_size
from kvd.protocol.status import Counters, Histogram, Status

_TIMEOUT_SECONDS = 2


def run_top(sockets: Sockets, interval: float) -> None:
    """Until Ctrl-C. Into a pipe or a file, one view."""
    console = show.console()
    before = get_status(sockets, _TIMEOUT_SECONDS)
    if not console.is_terminal:
        time.sleep(interval)
        console.print(_view(before, get_status(sockets, _TIMEOUT_SECONDS)))
        return
    with Live(_view(before, before), console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(interval)
            try:
                now = get_status(sockets, _TIMEOUT_SECONDS)
            except DaemonDeadError as error:
                live.update(f"{error}; still trying")
            else:
                live.update(_view(before, now))
                before = now


def _view(before: Status, now: Status) -> Group:
    if before.boot != now.boot:  # the counters have begun again
        before = now
    summary = show.summary(now, now.loop_lag.since(before.loop_lag))
    return Group(*summary, _rates(before, now), *show.store(now), *show.caches(now))


def _rates(before: Status, now: Status) -> RenderableType:
    seconds = now.uptime - before.uptime or 1
    rates = show.table("operation", "under way", "done/s", "failed/s", "moved/s", "p50", "p99")
    for name, counted in now.operations.items():
        earlier = before.operations.get(name, Counters())
        latency = now.latencies.get(name, Histogram()).since(before.latencies.get(name, Histogram()))
        rates.add_row(
            name,
            f"{counted.under_way:,}",
            f"{(counted.completed - earlier.completed) / seconds:,.1f}",
            f"{(counted.failed - earlier.failed) / seconds:,.1f}",
            format_size((counted.bytes - earlier.bytes) / seconds),
            show.within(latency, 0.5),
            show.within(latency, 0.99),
        )
    return rates
