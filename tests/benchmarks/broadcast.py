"""A 1 MiB dict from one process to three, by kvd and by torch.distributed's gloo.

A round's time runs from the source's call until the last rank has the dict. The others wait in theirs.
"""

import itertools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click
import msgspec
import psutil
import torch
import torch.distributed as dist

from kvd import Client
from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from tests.benchmarks.report import console, ms

RANKS = 4
PAUSE = 0.003  # before and after a round, so that no barrier or check takes a core from it
SHAPES = {
    "hidden_states": ((120, 4096), torch.bfloat16),
    "input_ids": ((4096,), torch.int32),
    "positions": ((2048,), torch.int64),
    "block_table": ((64, 128), torch.int32),
}
NBYTES = 1 << 20


def views(flat):
    sizes = [torch.Size(shape).numel() * dtype.itemsize for shape, dtype in SHAPES.values()]
    parts = zip(SHAPES.items(), flat.split(sizes), strict=True)
    return {name: part.view(dtype).view(shape) for (name, (shape, dtype)), part in parts}


def gloo_ways(rank, flat):
    """Each takes the source's dict and returns the rank's."""
    known = views(flat)

    def one_buffer(_):
        """Its floor: no plain values, and all know the shapes and keep the tensors in one buffer."""
        dist.broadcast(flat, 0)
        return known

    def whole_dict(values):
        """Shapes and plain values in a first message of fixed size, then all tensors at once."""
        header = bytearray(1024)
        if not rank:
            shapes = [(name, str(values[name].dtype), list(values[name].shape)) for name in SHAPES]
            data = msgspec.json.encode([values["step"], shapes])
            header[:] = data.ljust(len(header))
        dist.broadcast(torch.frombuffer(header, dtype=torch.uint8), 0)
        step, _ = msgspec.json.decode(header)
        return one_buffer(None) | {"step": step}

    return {"gloo, header and one buffer": whole_dict, "gloo, one buffer alone": one_buffer}


def run_rank(rank, runtime_dir, ticket, rounds):
    """By way and placement, when each round began (at rank 0) or ended."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{runtime_dir}/gloo", rank=rank, world_size=RANKS)
    flat, cores = torch.zeros(NBYTES, dtype=torch.uint8), sorted(os.sched_getaffinity(0))
    patterns = [
        torch.randint(256, [NBYTES], dtype=torch.uint8, generator=torch.manual_seed(n)) for n in range(3)
    ]
    times = {}
    with Client(runtime_dir) as client, client.join(ticket, rank) as group:
        ways = {
            "kvd, copy=False": partial(group.broadcast, copy=False),
            "kvd": group.broadcast,
            **gloo_ways(rank, flat),
        }
        # In turns, so that all meet the same noise.
        for _, placement, (name, way) in itertools.product(range(4), ("free", "pinned"), ways.items()):
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, cores if placement == "free" else [cores[rank % len(cores)]])
            for step in range(rounds // 4):
                pattern = patterns[step % len(patterns)]
                values = None if rank else views(flat.copy_(pattern)) | {"step": step}
                dist.barrier()
                time.sleep(0 if rank else PAUSE)
                began = time.monotonic()
                got = way(values)
                times.setdefault((name, placement), []).append(time.monotonic() if rank else began)
                time.sleep(PAUSE)
                dist.barrier()
                for key, sent in views(pattern).items():
                    assert torch.equal(got[key].view(torch.uint8), sent.view(torch.uint8))
    dist.destroy_process_group()
    return times


@click.command()
@click.option("--rounds", type=click.IntRange(4), default=200)
def main(rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ticket = Client.new_group(RANKS)
    with ScratchDaemon() as daemon, ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool:
        ranks = [pool.submit(run_rank, rank, daemon.runtime_dir, ticket, rounds) for rank in range(RANKS)]
        times = [rank.result() for rank in ranks]
    medians = {
        key: statistics.median(
            max(ends) - began for began, *ends in zip(*(each[key] for each in times), strict=True)
        )
        for key in times[0]
    }
    best = {name: min(medians[name, "free"], medians[name, "pinned"]) for name, _ in medians}
    shown = table("1 MiB to three ranks", "free", "pinned", "best, to the first's")
    for name, seconds in best.items():
        shown.add_row(
            name,
            ms(medians[name, "free"]),
            ms(medians[name, "pinned"]),
            f"{seconds / best['kvd, copy=False']:.2f}x",
        )
    console.print(shown, f"Medians of {rounds} rounds. Every byte of every round was checked.")


if __name__ == "__main__":
    main()
