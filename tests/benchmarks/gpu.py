"""kvd on a GPU beside the plain copies of the same bytes, and what its transfers cost a decode loop.

With `--device cpu` the same steps run on host memory, which checks this program and says nothing of a GPU.
"""

import ctypes
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import Event

import click
import torch

from kvd import Client
from kvd.cli.cases import CASES
from kvd.cli.scratch import ScratchDaemon, loopback_peer
from kvd.cli.show import table
from kvd.memory.devices import context_bytes
from kvd.peer.keys import write_key_file
from kvd.protocol.sizes import format_size
from tests.benchmarks.report import console, ms

WARM_UP = 4  # by then the store, which holds two requests, reuses memory that is present and pinned
OF_PINNED = {"large": 0.9, "fine": 0.8}
OVER_PIECES = 2
MOST_SLOWING = 0.05
MATRICES = {"2B": 32, "8B": 120}  # of 8,192 squared, for a model of that many parameters
PACE = 5e9  # bytes a second: the KV of 38,000 tokens of Llama-3-8B


def pages(cache):
    """Each layer as [block, page] of integers, which unlike floats always equal themselves."""
    return [layer.view(torch.int64).flatten(1) for layer in cache.layers]


class Bench:
    def __init__(self, client, far_client, case, device):
        self.case, self.device, self.on_gpu = case, torch.device(device), device != "cpu"
        self.sender, self.receiver, self.on_host, self.far = (
            owner.allocate(case.layout, model="m", device=where)
            for owner, where in ((client, device), (client, device), (client, "cpu"), (far_client, device))
        )
        for layer in pages(self.sender):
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
        """Each is prepared outside its timing, and names the cache whose blocks it fills."""
        layers = list(zip(pages(self.sender), pages(self.receiver), strict=True))
        from_ids, to_ids = (torch.tensor(ids, device=self.device) for ids in (source, target))

        def save():
            assert self.sender.save(keys, source).result() == len(keys)

        def pull(cache, ticket):
            cache.pull(ticket, target).result()

        def then_settle(work):
            return lambda: (work(), self.settle())

        def by_layers():
            for sent, received in layers:
                received[to_ids] = sent[from_ids]

        yield "save", save, None
        yield "load", lambda: self.receiver.load(keys, target).result(), self.receiver
        for name, cache in (("pull", self.receiver), ("to a host cache", self.on_host), ("by TCP", self.far)):
            yield name, partial(pull, cache, ticket := self.sender.offer(source)), cache
            self.sender.finished(ticket).result()
        yield "to pinned", then_settle(lambda: self.pinned.copy_(self.flat, non_blocking=True)), None
        yield "from pinned", then_settle(lambda: self.flat.copy_(self.pinned, non_blocking=True)), None
        yield "one contiguous copy", then_settle(lambda: self.other_flat.copy_(self.flat)), None
        yield "one async copy per piece", then_settle(self.by_pieces(layers, source, target)), self.receiver
        yield "torch indexing per layer", then_settle(by_layers), self.receiver

    def by_pieces(self, layers, source, target):
        nbytes = layers[0][0][0].nbytes
        pieces = [
            (received.data_ptr() + to * nbytes, sent.data_ptr() + start * nbytes, nbytes)
            for sent, received in layers
            for start, to in zip(source, target, strict=True)
        ]
        if not self.on_gpu:
            return lambda: [ctypes.memmove(*piece) for piece in pieces]
        from cuda.bindings.driver import CUdeviceptr, CUstream, cuMemcpyDtoDAsync

        stream = CUstream(torch.cuda.current_stream(self.device).cuda_stream)
        pointers = [(CUdeviceptr(to), CUdeviceptr(start)) for to, start, _ in pieces]
        return lambda: [cuMemcpyDtoDAsync(to, start, nbytes, stream) for to, start in pointers]

    def seconds(self, rounds):
        """For each way, the time of every round."""
        times = {}
        for _ in range(WARM_UP + rounds):
            keys, source, target = self.request()
            for name, work, filled in self.ways(keys, source, target):
                layers = list(zip(pages(self.sender), pages(filled), strict=True)) if filled else []
                for _, received in layers:
                    received[target] = 0
                self.settle()
                start = time.perf_counter()
                work()
                times.setdefault(name, []).append(time.perf_counter() - start)
                for sent, received in layers:
                    arrived = received[target].to(self.device)
                    assert torch.equal(sent[source], arrived), f"wrong bytes from {name}"
        return times

    def transfer_until(self, stop, kind, pace):
        """From a stream of its own, so that none waits for the decode loop. Returns bytes a second."""
        with torch.cuda.stream(torch.cuda.Stream(self.device) if self.on_gpu else None):
            keys, source, target = self.request()
            self.sender.save(keys, source).result()
            moved, start = 0, time.perf_counter()
            while not stop.wait(max(0, start + moved / pace - time.perf_counter())):
                if kind == "save":
                    self.sender.save([os.urandom(32) for _ in keys], source).result()
                elif kind == "load":
                    self.receiver.load(keys, target).result()
                else:
                    self.receiver.pull(self.sender.offer(source), target).result()
                moved += self.case.nbytes
        return moved / (time.perf_counter() - start)

    def beside(self, work, kind, pace):
        """What `work` returns while transfers run, and their speed."""
        with ThreadPoolExecutor(1) as thread:
            speed = thread.submit(self.transfer_until, stop := Event(), kind, pace)
            try:
                result = work()
            finally:
                stop.set()
        return result, speed.result()


class DecodeLoop:
    """As an engine's step: a small copy in, a CUDA graph that reads all weights, and a small copy out."""

    def __init__(self, matrices, device):
        on_gpu = device != "cpu"
        width, dtype = (8192, torch.bfloat16) if on_gpu else (512, torch.float32)
        self.weights = [
            torch.randn(width, width, dtype=dtype, device=device) / width**0.5 for _ in range(matrices)
        ]
        self.batch = torch.randn(16, width, dtype=dtype, device=device)
        self.tokens = torch.randn(16, dtype=dtype, pin_memory=on_gpu)
        self.forward()
        if on_gpu:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.forward()
            self.forward = graph.replay

    def forward(self):
        self.hidden = self.batch
        for weight in self.weights:
            self.hidden = self.hidden @ weight

    def mean_step(self, seconds):
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            self.batch[0, :16].copy_(self.tokens, non_blocking=True)
            self.forward()
            self.hidden[0, 0].item()
            steps += 1
        return elapsed / steps


@contextmanager
def bench_of(case, device):
    with ExitStack() as stack:
        write_key_file(key_file := Path(stack.enter_context(tempfile.TemporaryDirectory()), "key"))
        daemons = (
            ScratchDaemon(store={"memory": 2 * case.nbytes}, peer=loopback_peer(key_file)) for _ in "ab"
        )
        clients = [stack.enter_context(Client(stack.enter_context(one).runtime_dir)) for one in daemons]
        yield Bench(*clients, case, device)


@click.command()
@click.option("--device", default="cuda:0")
@click.option("--rounds", default=9)
@click.option("--seconds", default=1.0, help="How long each decode loop runs.")
def main(device, rounds, seconds):
    """Exits with 1 if a GPU misses a target."""
    on_gpu, missed = device != "cpu", []
    copies = table("case", "kvd", "time", "beside", "time", "kvd's speed", "target")
    decode = table("model", "step alone", "beside", "moving", "slowing", "target")

    def verdict(met, target):
        missed.append(on_gpu and not met)
        return f"{target}: {'met' if met else 'MISSED'}" if on_gpu else ""

    def time_copies(bench, case):
        every = bench.seconds(rounds)
        times = {name: statistics.median(found[WARM_UP:]) for name, found in every.items()}
        times["save into new RAM"] = every["save"][1]  # the first also starts threads and streams
        for ours, theirs, target in (
            ("save", "to pinned", OF_PINNED[case]),
            ("load", "from pinned", OF_PINNED[case]),
            ("pull", "one async copy per piece", OVER_PIECES if case == "large" else None),
            ("pull", "torch indexing per layer", None),
            ("pull", "one contiguous copy", None),
            ("save into new RAM", "to pinned", None),
            ("to a host cache", "to pinned", None),
            ("by TCP", "to pinned", None),
        ):
            ratio = times[theirs] / times[ours]
            shown = verdict(ratio >= target, f"{target}x") if target else ""
            copies.add_row(case, ours, ms(times[ours]), theirs, ms(times[theirs]), f"{ratio:.2f}x", shown)

    def time_decoding(bench, model):
        mean_step = partial(DecodeLoop(MATRICES[model], device).mean_step, seconds)
        mean_step()
        for kind in ("save", "load", "pull"):
            alone = mean_step()
            for pace in (float("inf"), PACE):
                step, speed = bench.beside(mean_step, kind, pace)
                shown = verdict((slowing := step / alone - 1) < MOST_SLOWING, f"under {MOST_SLOWING:.0%}")
                decode.add_row(model, ms(alone), kind, f"{speed / 1e9:.1f} GB/s", f"{slowing:.1%}", shown)

    if on_gpu:
        torch.cuda.set_device(device)
        context = format_size(context_bytes(device))
        console.print(f"{torch.cuda.get_device_name(device)}; the daemon's context takes {context}")
    for case in OF_PINNED:
        with bench_of(CASES[case], device) as bench:
            time_copies(bench, case)
            for model in MATRICES if case == "large" else ():
                time_decoding(bench, model)
    console.print(copies, f"Medians of {rounds} rounds on {device}. Every byte was checked.", decode)
    raise SystemExit(any(missed))


if __name__ == "__main__":
    main()
