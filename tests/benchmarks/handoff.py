"""kvd beside NIXL and Mooncake in one run. Each peer's figure is its best over direction and placement."""

import itertools
import os

import click

from kvd.cli.benchmark import median_seconds, time_kvd, two_nodes
from kvd.cli.cases import CASES
from kvd.cli.scratch import Worker
from kvd.cli.show import table
from kvd.protocol.sizes import format_size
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


def best_of(case, side, setups, rounds):
    times = []
    for operation, (cores, *options) in itertools.product(("read", "write"), setups):
        times.append(time_peer(case, side, operation, cores, options, rounds))
        console.print(f"  {case.name} {side.__name__} {operation} {cores=} {options=}: {ms(times[-1])}")
    return min(times)


def nixl_setups(tcp):
    return [(PINNED, tcp, 0), (FREE, tcp, 0), (FREE, tcp, 2)]


@click.command()
@click.option("--case", "names", type=click.Choice(list(CASES)), multiple=True)
@click.option("--rounds", default=15)
def main(names, rounds):
    one_node = table("one node", "size", "kvd", "NIXL", "ratio", "daemon's own memory")
    tcp = table("loopback TCP", "size", "kvd", "NIXL", "Mooncake", "ratio", "daemons' own memory")
    # Smallest first, so that memory that grew with the transfer would show.
    with two_nodes() as (first, second):
        for case in sorted((CASES[name] for name in names or CASES), key=lambda case: case.nbytes):
            kvd = time_kvd(case, first, first, rounds)
            nixl = best_of(case, NixlSide, nixl_setups(tcp=False), rounds)
            memory = format_size(private_memory(first))
            one_node.add_row(
                case.name, format_size(case.nbytes), ms(kvd), ms(nixl), f"{nixl / kvd:.2f}x", memory
            )

            kvd = time_kvd(case, first, second, rounds)
            nixl = best_of(case, NixlSide, nixl_setups(tcp=True), rounds)
            mooncake = best_of(case, MooncakeSide, [(PINNED,), (FREE,)], rounds)
            ratio = f"{min(nixl, mooncake) / kvd:.2f}x"
            memory = " and ".join(format_size(private_memory(daemon)) for daemon in (first, second))
            tcp.add_row(case.name, format_size(case.nbytes), ms(kvd), ms(nixl), ms(mooncake), ratio, memory)
    console.print(one_node, tcp, f"Medians of {rounds} rounds. Every byte of every round was checked.")


if __name__ == "__main__":
    main()
