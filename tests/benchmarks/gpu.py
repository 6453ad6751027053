"""kvd on a GPU beside the plain copies of the same bytes, and what its transfers cost a decode loop.

With `--device cpu` the same steps run on host memory, which checks this program and says nothing of a GPU.
"""

import ctypes
import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event

import click
import torch

from kvd import Client
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon
from kvd.cli.show import table
from kvd.memory.devices import context_bytes
from kvd.protocol.sizes import format_size
from tests.benchmarks.report import console, ms

WARM_UP = 4  # by then the store, which holds two requests, reuses memory that is present and pinned
OF_PINNED = {"large": 0.9, "fine": 0.8}
OVER_PIECES = 2
MOST_SLOWING = 0.05


class Bench:
    def __init__(self, client, case, device):
        self.case, self.device, self.on_gpu = case, torch.device(device), device != "cpu"
        self.sender, self.receiver = (client.allocate(case.layout, model="m", device=device) for _ in "ab")
        # As [block, page] of integers, which unlike floats always equal themselves.
        self.sent, self.received = (
            [layer.view(torch.int64).flatten(1) for layer in cache.layers]
            for cache in (self.sender, self.receiver)
        )
        for layer in self.sent:
            layer.random_()
        self.flat, self.other_flat = (torch.ones(case.nbytes, dtype=torch.int8, device=device) for _ in "ab")
        self.pinned = torch.ones(case.nbytes, dtype=torch.int8, pin_memory=self.on_gpu)

    def settle(self):
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def request(self):
        source, target = (random.sample(range(self.case.layout.blocks), self.case.blocks) for _ in "ab")
        return [os.urandom(32) for _ in source], source, target

    def ways(self, keys, source, target):
        """Each is prepared outside its timing, and says whether it fills the target's blocks."""

        def save():
            assert self.sender.save(keys, source).result() == len(keys)

        def then_settle(work):
            return lambda: (work(), self.settle())

        def by_layers():
            for sent, received in zip(self.sent, self.received, strict=True):
                received[to_ids] = sent[from_ids]

        yield "save", save, False
        yield "load", lambda: self.receiver.load(keys, target).result(), True
        ticket = self.sender.offer(source)
        yield "pull", lambda: self.receiver.pull(ticket, target).result(), True
        self.sender.finished(ticket).result()
        yield "to pinned", then_settle(lambda: self.pinned.copy_(self.flat, non_blocking=True)), False
        yield "from pinned", then_settle(lambda: self.flat.copy_(self.pinned, non_blocking=True)), False
        yield "one contiguous copy", then_settle(lambda: self.other_flat.copy_(self.flat)), False
        yield "one async copy per piece", then_settle(self.by_pieces(source, target)), True
        from_ids, to_ids = (torch.tensor(ids, device=self.device) for ids in (source, target))
        yield "torch indexing per layer", then_settle(by_layers), True

    def by_pieces(self, source, target):
        nbytes = self.sent[0][0].nbytes
        pieces = [
            (received.data_ptr() + to * nbytes, sent.data_ptr() + start * nbytes, nbytes)
            for sent, received in zip(self.sent, self.received, strict=True)
            for start, to in zip(source, target, strict=True)
        ]
        if not self.on_gpu:
            return lambda: [ctypes.memmove(*piece) for piece in pieces]
        from cuda.bindings.driver import CUdeviceptr, CUstream, cuMemcpyDtoDAsync

        stream = CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        pointers = [(CUdeviceptr(to), CUdeviceptr(start)) for to, start, _ in pieces]
        return lambda: [cuMemcpyDtoDAsync(to, start, nbytes, stream) for to, start in pointers]

    def median_seconds(self, rounds):
        times = {}
        for _ in range(WARM_UP + rounds):
            keys, source, target = self.request()
            for name, work, fills in self.ways(keys, source, target):
                for layer in self.received if fills else ():
                    layer[target] = 0
                self.settle()
                start = time.perf_counter()
                work()
                times.setdefault(name, []).append(time.perf_counter() - start)
                for sent, received in zip(self.sent, self.received, strict=True) if fills else ():
                    assert torch.equal(sent[source], received[target]), f"wrong bytes from {name}"
        return {name: statistics.median(found[WARM_UP:]) for name, found in times.items()}

    def transfer_until(self, stop, kind):
        """Back to back, from a stream of its own, so that none waits for the decode loop. Returns bytes."""
        moved = 0
        with torch.cuda.stream(torch.cuda.Stream(self.device) if self.on_gpu else None):
            keys, source, target = self.request()
            self.sender.save(keys, source).result()
            while not stop.is_set():
                if kind == "save":
                    self.sender.save([os.urandom(32) for _ in keys], source).result()
                elif kind == "load":
                    self.receiver.load(keys, target).result()
                else:
                    self.receiver.pull(self.sender.offer(source), target).result()
                moved += self.case.nbytes
        return moved

    def slowing(self, seconds):
        """For each kind of transfer: the mean step alone and beside it, and the transfers' speed."""
        width, dtype = (8192, torch.bfloat16) if self.on_gpu else (512, torch.float32)
        weights = [torch.randn(width, width, dtype=dtype, device=self.device) / width**0.5 for _ in range(32)]
        batch = torch.randn(16, width, dtype=dtype, device=self.device)

        def mean_step():
            steps, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                hidden = batch
                for weight in weights:
                    hidden = hidden @ weight
                hidden[0, 0].item()  # as sampling does
                steps += 1
            return elapsed / steps

        mean_step()
        for kind in ("save", "load", "pull"):
            alone, stop = mean_step(), Event()
            with ThreadPoolExecutor(1) as thread:
                start, moving = time.perf_counter(), thread.submit(self.transfer_until, stop, kind)
                try:
                    beside = mean_step()
                finally:
                    stop.set()
                wait([moving])
            yield kind, alone, beside, moving.result() / (time.perf_counter() - start)


@click.command()
@click.option("--device", default="cuda:0")
@click.option("--rounds", default=15)
@click.option("--seconds", default=3.0, help="How long each decode loop runs.")
def main(device, rounds, seconds):
    """Exits with 1 if a GPU misses a target."""
    on_gpu, missed = device != "cpu", []
    copies = table("case", "kvd", "time", "beside", "time", "kvd's speed", "target")
    decode = table("beside", "moving", "step alone", "step", "slowing", "target")

    def verdict(met, target):
        missed.append(on_gpu and not met)
        return f"{target}: {'met' if met else 'MISSED'}" if on_gpu else ""

    if on_gpu:
        torch.cuda.set_device(device)
        context = format_size(context_bytes(device))
        console.print(f"{torch.cuda.get_device_name(device)}; the daemon's context takes {context}")
    for name, least in OF_PINNED.items():
        case = CASES[name]
        with ScratchDaemon(store={"memory": 2 * case.nbytes}) as daemon, Client(daemon.runtime_dir) as client:
            bench = Bench(client, case, device)
            times = bench.median_seconds(rounds)
            for ours, theirs, target in (
                ("save", "to pinned", least),
                ("load", "from pinned", least),
                ("pull", "one async copy per piece", OVER_PIECES if name == "large" else None),
                ("pull", "torch indexing per layer", None),
                ("pull", "one contiguous copy", None),
            ):
                ratio = times[theirs] / times[ours]
                shown = verdict(ratio >= target, f"{target}x") if target else ""
                copies.add_row(name, ours, ms(times[ours]), theirs, ms(times[theirs]), f"{ratio:.2f}x", shown)
            for kind, alone, beside, speed in bench.slowing(seconds) if name == "large" else ():
                slowing = beside / alone - 1
                shown = verdict(slowing < MOST_SLOWING, f"under {MOST_SLOWING:.0%}")
                decode.add_row(
                    kind, f"{speed / 1e9:.1f} GB/s", ms(alone), ms(beside), f"{slowing:.1%}", shown
                )
    console.print(copies, f"Medians of {rounds} rounds on {device}. Every byte was checked.", decode)
    raise SystemExit(any(missed))


if __name__ == "__main__":
    main()
