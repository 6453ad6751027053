"""Real vLLM: the first token of a long prompt, cold and from what a killed engine left in a store."""

import signal
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from kvd.cli.scratch import ScratchDaemon, loopback_peer
from kvd.cli.show import table
from kvd.peer.keys import write_key_file
from tests.benchmarks.report import console, ms
from tests.directory_server import DirectoryServer
from tests.support import eventually
from tests.with_namespaces.network import DaemonOn, DirectoryOn, Network
from tests.with_vllm.servers import Engine, random_prompt, same_answer

TOKENS, ROUNDS = 4016, 3  # half a block is left to compute


def first_tokens(daemon, prompts):
    with Engine(daemon, policy="fail").wait_until_up() as engine:
        engine.complete(random_prompt(300))
        times, answers = [], []
        for prompt in prompts:
            start = time.perf_counter()
            answers.append(engine.complete(prompt, max_tokens=1))
            times.append(time.perf_counter() - start)
            eventually(lambda: not daemon.status().requests and not daemon.status().store.unwritten)
        engine.kill()
    return statistics.median(times), answers


def start_nodes(started, in_namespaces):
    """Two daemons that share a directory. The first has a disk."""
    home = Path(started.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
    write_key_file(key_file := home / "cluster.key")
    network = in_namespaces and started.enter_context(Network())
    directory = started.enter_context(DirectoryOn(network.add()) if network else DirectoryServer())
    for store in ({"disk": "4GiB", "disk_dir": str(home)}, {}):
        tables = {"store": store, "cluster": {"directory": directory.url}}
        if network:
            yield started.enter_context(DaemonOn(network.add(), key_file, **tables))
        else:
            peer = loopback_peer(key_file) | {"encrypt": True}
            yield started.enter_context(ScratchDaemon(peer=peer, **tables))


@click.command()
@click.option("--namespaces", is_flag=True, help="Give each node a network namespace. Needs root.")
def main(namespaces):
    prompts, shown = [random_prompt(TOKENS) for _ in range(ROUNDS)], table("first token", "time", "sooner")
    with ExitStack() as started:
        first, second = start_nodes(started, namespaces)
        cold, expected = first_tokens(first, prompts)
        shown.add_row("engine A, cold", ms(cold), "")

        def measure(what, daemon, hits):
            warm, answers = first_tokens(daemon, prompts)
            assert all(map(same_answer, answers, expected))
            assert hits(daemon.status()) == ROUNDS * (TOKENS // 32)
            shown.add_row(what, ms(warm), f"{cold / warm:.0f}x")

        measure("a new engine, from ram", first, lambda status: status.store.tiers["ram"].hits)
        measure("another node, from the first's ram", second, lambda status: status.sharing.hits)
        second.stop()
        first.stop(signal.SIGKILL)
        measure("a new engine, from disk", first.start(), lambda status: status.store.tiers["disk"].hits)
    console.print(shown, f"SmolLM2-135M in float32, {TOKENS:,} tokens, medians of {ROUNDS} prompts.")


if __name__ == "__main__":
    main()
