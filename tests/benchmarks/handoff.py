"""kvd beside NIXL and Mooncake in one run. Each peer's figure is its best over direction and placement."""

import itertools
import os
from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import click

from kvd.cli.benchmark import median_seconds, time_kvd, two_nodes
from kvd.cli.cases import CASES
from kvd.cli.scratch import Worker
from kvd.cli.show import table
from kvd.peer.transports import UCX_DEFAULTS
from kvd.protocol.sizes import format_size
from tests.benchmarks import chart, ciphers, long_link
from tests.benchmarks.peers import MooncakeSide, NixlSide
from tests.benchmarks.report import console, ms, private_memory

PINNED, FREE = sorted(os.sched_getaffinity(0))[:2], (None, None)


def time_peer(case, side, operation, cores, options, rounds):
    with (
        Worker(side, case, cores[0], True, *options) as active,
        Worker(side, case, cores[1], False, *options) as passive,
    ):
        active.call("meet", passive.call("card"))
        if operation == "write":
            return median_seconds(
                case, active, passive, lambda s, t: active.call("timed", "write", s, t), rounds
            )
        return median_seconds(case, passive, active, lambda s, t: active.call("timed", "read", t, s), rounds)


def best_by_operation(case, side, setups, rounds):
    best = {}
    for operation, (cores, *options) in itertools.product(("read", "write"), setups):
        seconds = time_peer(case, side, operation, cores, options, rounds)
        console.print(f"  {case.name} {side.__name__} {operation} {cores=} {options=}: {ms(seconds)}")
        best[operation] = min(seconds, best.get(operation, seconds))
    return best


def best_of(*arguments):
    return min(best_by_operation(*arguments).values())


def nixl_setups(tcp, *more):
    return [(PINNED, tcp, 0, *more), (FREE, tcp, 0, *more), (FREE, tcp, 2, *more)]


def on_one_node(cases, rounds, panels):
    shown = table("one node", "size", "kvd", "NIXL", "ratio", "daemon's own memory")
    with two_nodes() as (daemon, _):
        for case in cases:
            kvd = time_kvd(case, daemon, daemon, rounds)
            nixl = best_of(case, NixlSide, nixl_setups(False), rounds)
            panels["One node"][case] = {"kvd": kvd, "NIXL": nixl}
            memory = format_size(private_memory(daemon))
            shown.add_row(
                case.name, format_size(case.nbytes), ms(kvd), ms(nixl), f"{nixl / kvd:.2f}x", memory
            )
    return shown


def over_tcp(cases, rounds, panels):
    shown = table(
        "loopback TCP", "NIXL", "Mooncake", "kvd", "ratio", "in the clear", "ratio", "daemons' memory"
    )
    with ExitStack() as stack:
        pairs = [stack.enter_context(two_nodes(encrypt=encrypt)) for encrypt in (True, False)]
        for case in cases:
            ours = [time_kvd(case, *pair, rounds) for pair in pairs]
            theirs = (
                best_of(case, NixlSide, nixl_setups(True), rounds),
                best_of(case, MooncakeSide, [(PINNED,), (FREE,)], rounds),
            )
            systems = "kvd", "kvd, encrypted", "NIXL", "Mooncake"
            panels["Loopback TCP"][case] = dict(zip(systems, (*ours[::-1], *theirs), strict=True))
            compared = (cell for seconds in ours for cell in (ms(seconds), f"{min(theirs) / seconds:.2f}x"))
            memory = " and ".join(format_size(private_memory(daemon)) for daemon in pairs[0])
            shown.add_row(case.name, *map(ms, theirs), *compared, memory)
    return shown


def through_nixl(cases, rounds, _):
    """kvd may only READ. NIXL alone gets the settings that kvd gives UCX; `over_tcp` has it without."""
    shown = table("through NIXL, TCP", "kvd", "NIXL's READ", "kvd takes", "NIXL's WRITE", "kvd takes")
    with patch.dict(os.environ, UCX_NET_DEVICES="lo", UCX_TLS="tcp"):
        for case in cases:
            with two_nodes(transport="nixl", encrypt=False) as pair:
                kvd = time_kvd(case, *pair, rounds)
            alone = best_by_operation(case, NixlSide, nixl_setups(True, UCX_DEFAULTS), rounds)
            compared = (cell for seconds in alone.values() for cell in (ms(seconds), f"{kvd / seconds:.2f}x"))
            shown.add_row(case.name, ms(kvd), *compared)
    return shown


PARTS = {
    "node": on_one_node,
    "tcp": over_tcp,
    "nixl": through_nixl,
    "ciphers": lambda cases, rounds, _: ciphers.compare(cases, rounds),
    "delay": lambda _cases, rounds, _: long_link.compare(rounds),
}


@click.command()
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True)
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="delay needs root.")
@click.option("--rounds", default=15)
@click.option("--chart", "chart_path", type=click.Path(dir_okay=False), help="Draw the parts node and tcp.")
def main(names, parts, rounds, chart_path):
    if chart_path and parts and not {"node", "tcp"} & set(parts):
        raise click.UsageError("--chart needs the part node or tcp")
    # Smallest first, so that memory that grew with the transfer would show.
    cases = sorted((CASES[name] for name in names or CASES), key=lambda case: case.nbytes)
    panels = defaultdict(dict)
    tables = [PARTS[part](cases, rounds, panels) for part in parts or PARTS]
    console.print(*tables, f"Medians of {rounds} rounds. Every byte of every hand-off was checked.")
    if chart_path:
        chart.draw(panels, chart_path)


if __name__ == "__main__":
    main()
